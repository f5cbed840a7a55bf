"""The search for one model, within its time: heats for each site, and a final in the whole model."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from runner.errors import BuildError
from runner.schedules import Choice, Tuned
from runner.tuning.spots import Spot
from runner.tuning.trials import Executor, Outcome
from runner.tuning.workshop import Workshop

_log = logging.getLogger("tankrun")

_HEAT_S, _RUN_OFF_S, _FINAL_S = 0.25, 1.0, 4.0
_CALLS_IN_A_HEAT = 40
_IN_A_RUN_OFF = 2
_LEAST_HOPE = 0.002
"""A site's search ends when no trial is expected to save this share of its time."""
_LEAST_GAIN = 1.01
_TRIAL_S = 1.0
_REPORT_S = 10


@dataclass(frozen=True)
class Finalist:
    spot: Spot
    choice: Choice
    gain: float

    @property
    def tuned(self) -> Tuned:
        return Tuned(self.spot.site, self.choice)

    @property
    def saving(self) -> float:
        return self.spot.saving(self.gain)


class Campaign:
    def __init__(self, shop: Workshop, spots: Sequence[Spot], executor: Executor, build_s: float) -> None:
        """`build_s` is about how long the whole model takes to build."""
        self._shop, self._spots, self._executor, self._build_s = shop, spots, executor, build_s
        self._costs = {spot.site: _TRIAL_S + (0 if spot.kind == "kernel" else build_s) for spot in spots}
        self._reported = 0.0

    def search(self, deadline: float) -> list[Finalist]:
        """It leaves the time for a final and a build before the deadline. Gives the greatest savers first."""
        while trials := self._next(deadline - self._reserve()):
            start = time.monotonic()
            self._run(trials, is_run_off=False)
            self._costs[trials[0][0].site] = (time.monotonic() - start) / len(trials)
            self._report()
        finalists: list[Finalist] = []
        for spot in sorted(self._spots, key=lambda spot: -self._saving_so_far(spot)):
            entrants = [(spot, choice) for choice in self._leaders(spot)]
            # The best of many timings is too good to be true, so a new one decides.
            if entrants and (not finalists or time.monotonic() < deadline - self._final_s):
                outcomes = self._run(entrants, is_run_off=True)
                wins = [(o.gain.ratio, c) for (_, c), o in zip(entrants, outcomes, strict=True) if o.is_win and o.gain]
                finalists += [Finalist(spot, choice, gain) for gain, choice in sorted(wins, key=lambda w: -w[0])[:1]]
        return sorted(finalists, key=lambda finalist: -finalist.saving)

    def final(self, tuning: Sequence[Tuned], executor: Executor) -> Outcome:
        _log.info("Timing the whole model with %d tuned sites", len(tuning))
        ((_, outcome),) = executor.run([self._shop.whole(tuning, self._race_s)])
        return outcome

    def _next(self, deadline: float) -> list[tuple[Spot, Choice]]:
        """From the site where a second of search is expected to save the most."""
        best, trials = 0.0, []
        for spot in self._spots:
            count = min(self._executor.width, int((deadline - time.monotonic()) / self._costs[spot.site]))
            proposals = [pair for pair in spot.search.proposals(spot.journal.gains, count) if pair[1] >= _LEAST_HOPE]
            if proposals and (worth := proposals[0][1] * spot.share / self._costs[spot.site]) > best:
                best, trials = worth, [(spot, choice) for choice, _ in proposals]
        return trials

    def _run(self, entrants: Sequence[tuple[Spot, Choice]], *, is_run_off: bool) -> list[Outcome]:
        outcomes, (spot, _) = {}, entrants[0]
        seconds = _RUN_OFF_S if is_run_off else _HEAT_S
        if spot.kind != "kernel":
            seconds = self._race_s if is_run_off else min(_FINAL_S, max(_HEAT_S, _CALLS_IN_A_HEAT * self._shop.call_s))
        trials, positions = [], []
        for position, (_, choice) in enumerate(entrants):
            try:
                trials.append(spot.trial(choice, seconds))
                positions.append(position)
            except BuildError as error:
                outcomes[position] = Outcome("compile error", None, error.headline)
                spot.journal.note(choice, outcomes[position])
        for number, outcome in self._executor.run(trials):
            outcomes[positions[number]] = outcome
            spot.journal.note(entrants[positions[number]][1], outcome)
        return [outcomes[position] for position in range(len(entrants))]

    def _leaders(self, spot: Spot) -> list[Choice]:
        gains = spot.journal.gains
        faster = [choice for choice in spot.search.leaders(gains) if (gains[choice] or 0) >= _LEAST_GAIN]
        return faster[: _IN_A_RUN_OFF if spot.kind == "kernel" else 1]

    def _saving_so_far(self, spot: Spot) -> float:
        return next((spot.saving(spot.journal.gains[choice] or 1) for choice in self._leaders(spot)), 0.0)

    @property
    def _race_s(self) -> float:
        return min(_FINAL_S, max(_RUN_OFF_S, 200 * self._shop.call_s))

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
