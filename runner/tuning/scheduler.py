"""Divides a model's time budget among its tuning tasks.

It measures candidates briefly, and then measures each task's best ones again for longer. It leaves enough time for an
end-to-end check, which times the winners together in the whole model.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from runner.core.schedules import KernelConfig, SiteConfig
from runner.errors import BuildError
from runner.tuning.results import TrialOutcome
from runner.tuning.tasks import TuningTask
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import LocalRunner, Trial, TrialRunner

_log = logging.getLogger("tankrun")

_MEASURE_S, _REMEASURE_S, _MAX_MODEL_S = 0.25, 1.0, 4.0
_MEASURE_CALLS, _END_TO_END_CALLS = 40, 200
_REMEASURED_CONFIGS = 2
_MIN_IMPROVEMENT = 0.002
"""A task's search ends when no trial is expected to save this fraction of the task's time."""
_MIN_GAIN = 1.01
_TRIAL_S = 1.0
_REPORT_S = 10


@dataclass(frozen=True)
class Winner:
    task: TuningTask
    config: KernelConfig
    gain: float


class Scheduler:
    def __init__(self, builder: TrialBuilder, tasks: Sequence[TuningTask], runner: TrialRunner, build_s: float) -> None:
        """Plans the budget with `build_s`, which estimates how long the whole model takes to build."""
        self._builder, self.tasks, self._runner = builder, tasks, runner
        self._trial_s = {task.site: _TRIAL_S + (0 if task.kind == "kernel" else build_s) for task in tasks}
        self._model_measure_s = min(_MAX_MODEL_S, max(_MEASURE_S, _MEASURE_CALLS * builder.call_s))
        self._end_to_end_s = min(_MAX_MODEL_S, max(_REMEASURE_S, _END_TO_END_CALLS * builder.call_s))
        self._finish_s = 2 * build_s + self._end_to_end_s  # The end-to-end check and the tuned model each need a build.
        self._reported_at = 0.0

    def search(self, deadline: float) -> list[Winner]:
        """Returns the best config of each task that beat its default, ordered by the time saved, largest first."""
        while batch := self._next_batch(deadline - self._reserved_s()):
            (task, configs), start = batch, time.monotonic()
            if outcomes := self._measure(task, configs, _MEASURE_S if task.kind == "kernel" else self._model_measure_s):
                self._trial_s[task.site] = (time.monotonic() - start) / len(outcomes)
            self._report_progress()
        winners: list[Winner] = []
        for task in sorted(self.tasks, key=lambda task: -self._saving_so_far(task)):
            # The best of many noisy timings is optimistic, so a fresh measurement decides.
            if not winners or time.monotonic() < deadline - self._finish_s:
                seconds = _REMEASURE_S if task.kind == "kernel" else self._end_to_end_s
                outcomes = self._measure(task, self._top_configs(task), seconds)
                wins = [Winner(task, config, o.gain.ratio) for config, o in outcomes.items() if o.is_win and o.gain]
                winners += sorted(wins, key=lambda win: -win.gain)[:1]
        return sorted(winners, key=lambda winner: -winner.task.saving(winner.gain))

    @property
    def next_trial_s(self) -> float | None:
        """Returns the time needed to run one more trial and then finish, or None if no config is worth a trial."""
        costs = [self._trial_s[task.site] for task in self.tasks if self._promising(task, 1)]
        return min(costs) + self._reserved_s() if costs else None

    def check_end_to_end(self, configs: Sequence[SiteConfig]) -> TrialOutcome:
        """Times the whole model with these configs against the untuned model, on this machine."""
        _log.info("Timing the whole model with %d tuned sites", len(configs))
        ((_, outcome),) = LocalRunner().run([self._builder.model_trial(configs, self._end_to_end_s)])
        return outcome

    def _next_batch(self, deadline: float) -> tuple[TuningTask, list[KernelConfig]] | None:
        """Picks the task where a second of search is expected to save the most, and the configs to try for it."""
        best, batch = 0.0, None
        for task in self.tasks:
            count = min(self._runner.batch_size, int((deadline - time.monotonic()) / self._trial_s[task.site]))
            proposals = self._promising(task, count)
            if proposals and (priority := proposals[0][1] * task.share / self._trial_s[task.site]) > best:
                best, batch = priority, (task, [config for config, _ in proposals])
        return batch

    def _promising(self, task: TuningTask, count: int) -> list[tuple[KernelConfig, float]]:
        return [pair for pair in task.search.proposals(task.log.gains, count) if pair[1] >= _MIN_IMPROVEMENT]

    def _measure(
        self, task: TuningTask, configs: list[KernelConfig], seconds: float
    ) -> dict[KernelConfig, TrialOutcome]:
        """Logs an outcome for every config, and returns the outcomes of those that needed a trial."""
        trials, duplicates, outcomes = dict[KernelConfig, Trial](), dict[KernelConfig, KernelConfig](), {}
        for config in configs:
            try:
                if (canonical := task.canonical(config)) == config:
                    trials[config] = task.trial(config, seconds)
                else:
                    duplicates[config] = canonical
            except BuildError as error:
                task.log.add(config, TrialOutcome("compile error", None, error.headline))
        for position, outcome in self._runner.run([*trials.values()]):
            outcomes[config := [*trials][position]] = outcome
            task.log.add(config, outcome)
        for config, canonical in duplicates.items():
            task.log.add_duplicate(config, canonical)
        return outcomes

    def _top_configs(self, task: TuningTask) -> list[KernelConfig]:
        gains, outcomes = task.log.gains, task.log.outcomes
        timed = (config for config in task.search.ranking(gains) if outcomes[config].kind == "timed")
        faster = [config for config in timed if (gains[config] or 0) >= _MIN_GAIN]
        return faster[: _REMEASURED_CONFIGS if task.kind == "kernel" else 1]

    def _saving_so_far(self, task: TuningTask) -> float:
        return next((task.saving(task.log.gains[config] or 1) for config in self._top_configs(task)), 0.0)

    def _reserved_s(self) -> float:
        """Returns the time to set aside for measuring the top configs again, the end-to-end check and the build."""
        remeasuring = (len(self._top_configs(task)) * (self._trial_s[task.site] + _REMEASURE_S) for task in self.tasks)
        return sum(remeasuring) + self._finish_s

    def _report_progress(self) -> None:
        if (now := time.monotonic()) > self._reported_at + _REPORT_S:
            trials, self._reported_at = sum(len(task.log.this_run.trials) for task in self.tasks), now
            percent = 100 * sum(map(self._saving_so_far, self.tasks))
            _log.info("Tuning %s: %d trials, and about %.1f%% saved so far", self._builder.job.name, trials, percent)
