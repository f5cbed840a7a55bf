"""The search for one model, within its time: heats for each site, and a final in the whole model."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from runner.core.schedules import KernelConfig, SiteConfig
from runner.errors import BuildError
from runner.tuning.tasks import TuningTask
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import Executor, Trial, TrialOutcome

_log = logging.getLogger("tankrun")

_HEAT_S, _RUN_OFF_S, _FINAL_S = 0.25, 1.0, 4.0
_CALLS_IN_A_HEAT, _CALLS_IN_A_FINAL = 40, 200
_IN_A_RUN_OFF = 2
_LEAST_HOPE = 0.002
"""A site's search ends when no trial is expected to save this share of its time."""
_LEAST_GAIN = 1.01
_TRIAL_S = 1.0
_REPORT_S = 10


@dataclass(frozen=True)
class Finalist:
    spot: TuningTask
    choice: KernelConfig
    gain: float

    @property
    def tuned(self) -> SiteConfig:
        return SiteConfig(self.spot.site, self.choice)

    @property
    def saving(self) -> float:
        return self.spot.saving(self.gain)


class Scheduler:
    def __init__(self, shop: TrialBuilder, spots: Sequence[TuningTask], executor: Executor, build_s: float) -> None:
        """`build_s` is about how long the whole model takes to build."""
        self._shop, self._spots, self._executor, self._build_s = shop, spots, executor, build_s
        self._costs = {spot.site: _TRIAL_S + (0 if spot.kind == "kernel" else build_s) for spot in spots}
        self._reported = 0.0

    def search(self, deadline: float) -> list[Finalist]:
        """It leaves the time for a final and a build before the deadline. Gives the greatest savers first."""
        while heat := self._next(deadline - self._reserve()):
            (spot, choices), start = heat, time.monotonic()
            seconds = _HEAT_S if spot.kind == "kernel" else self._whole_s(_CALLS_IN_A_HEAT, _HEAT_S)
            if timed := self._run(spot, choices, seconds):
                self._costs[spot.site] = (time.monotonic() - start) / len(timed)
            self._report()
        finalists: list[Finalist] = []
        for spot in sorted(self._spots, key=lambda spot: -self._saving_so_far(spot)):
            # The best of many timings is too good to be true, so a new one decides.
            if not finalists or time.monotonic() < deadline - self._final_s:
                outcomes = self._run(spot, self._leaders(spot), _RUN_OFF_S if spot.kind == "kernel" else self._race_s)
                wins = [Finalist(spot, choice, o.gain.ratio) for choice, o in outcomes.items() if o.is_win and o.gain]
                finalists += sorted(wins, key=lambda win: -win.gain)[:1]
        return sorted(finalists, key=lambda finalist: -finalist.saving)

    @property
    def next_trial_s(self) -> float | None:
        """The time that the cheapest promising trial would need, with the timing of the whole model after it.

        It is None when no schedule is left that is worth a trial.
        """
        costs = [self._costs[spot.site] for spot in self._spots if self._promising(spot, 1)]
        return min(costs) + self._reserve() if costs else None

    def final(self, tuning: Sequence[SiteConfig], executor: Executor) -> TrialOutcome:
        _log.info("Timing the whole model with %d tuned sites", len(tuning))
        ((_, outcome),) = executor.run([self._shop.whole(tuning, self._race_s)])
        return outcome

    def _next(self, deadline: float) -> tuple[TuningTask, list[KernelConfig]] | None:
        """From the site where a second of search is expected to save the most."""
        best, heat = 0.0, None
        for spot in self._spots:
            count = min(self._executor.width, int((deadline - time.monotonic()) / self._costs[spot.site]))
            proposals = self._promising(spot, count)
            if proposals and (worth := proposals[0][1] * spot.share / self._costs[spot.site]) > best:
                best, heat = worth, (spot, [choice for choice, _ in proposals])
        return heat

    def _promising(self, spot: TuningTask, count: int) -> list[tuple[KernelConfig, float]]:
        return [pair for pair in spot.search.proposals(spot.journal.gains, count) if pair[1] >= _LEAST_HOPE]

    def _run(
        self, spot: TuningTask, choices: Sequence[KernelConfig], seconds: float
    ) -> dict[KernelConfig, TrialOutcome]:
        """Notes what comes of each, and gives that for those that needed a trial."""
        trials, twins, outcomes = dict[KernelConfig, Trial](), dict[KernelConfig, KernelConfig](), {}
        for choice in choices:
            try:
                if (twin := spot.twin_of(choice)) == choice:
                    trials[choice] = spot.trial(choice, seconds)
                else:
                    twins[choice] = twin
            except BuildError as error:
                spot.journal.note(choice, TrialOutcome("compile error", None, error.headline))
        for position, outcome in self._executor.run([*trials.values()]):
            outcomes[choice := [*trials][position]] = outcome
            spot.journal.note(choice, outcome)
        for choice, twin in twins.items():
            spot.journal.note_duplicate(choice, twin)
        return outcomes

    def _leaders(self, spot: TuningTask) -> list[KernelConfig]:
        gains, outcomes = spot.journal.gains, spot.journal.outcomes
        timed = (choice for choice in spot.search.leaders(gains) if outcomes[choice].kind == "timed")
        faster = [choice for choice in timed if (gains[choice] or 0) >= _LEAST_GAIN]
        return faster[: _IN_A_RUN_OFF if spot.kind == "kernel" else 1]

    def _whole_s(self, calls: int, least_s: float) -> float:
        return min(_FINAL_S, max(least_s, calls * self._shop.call_s))

    def _saving_so_far(self, spot: TuningTask) -> float:
        return next((spot.saving(spot.journal.gains[choice] or 1) for choice in self._leaders(spot)), 0.0)

    @property
    def _race_s(self) -> float:
        return self._whole_s(_CALLS_IN_A_FINAL, _RUN_OFF_S)

    @property
    def _final_s(self) -> float:
        return 2 * self._build_s + self._race_s

    def _reserve(self) -> float:
        run_offs = sum(len(self._leaders(spot)) * (self._costs[spot.site] + _RUN_OFF_S) for spot in self._spots)
        return run_offs + self._final_s

    def _report(self) -> None:
        if (now := time.monotonic()) > self._reported + _REPORT_S:
            trials, self._reported = sum(len(spot.journal.own.trials) for spot in self._spots), now
            saving = sum(map(self._saving_so_far, self._spots))
            _log.info("Tuning %s: %d trials, and about %.1f%% saved so far", self._shop.job.name, trials, 100 * saving)
