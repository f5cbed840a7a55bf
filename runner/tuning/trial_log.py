"""Stores each trial's outcome in the tank as soon as it is known, so that a later run resumes where this one ends."""

from __future__ import annotations

import contextlib
import uuid
from dataclasses import dataclass

import msgspec

from runner.builder.tuning_records import TuningScope
from runner.core.schedules import KernelConfig, describe_config, site_of
from runner.perf.bench.results import Speedup
from runner.tuning.results import TrialOutcome
from tank.store import Store

_KIND = "trials"


@dataclass(frozen=True)
class _RunLog:
    op: str
    trials: list[tuple[KernelConfig, TrialOutcome]]


class TrialLog:
    """Holds one site's trials. Each run has its own tank entry, so that runs never overwrite each other's trials."""

    def __init__(self, store: Store, scope: TuningScope, op: str) -> None:
        self._store, self._key, self._run_id = store, scope.key(_KIND, site_of(op)), uuid.uuid4().hex
        self.this_run = _RunLog(op, [])
        self._earlier: list[tuple[KernelConfig, TrialOutcome]] = []
        for manifest in sorted(store.variants(self._key), key=lambda manifest: manifest.provenance.created):
            with contextlib.suppress(msgspec.ValidationError):
                self._earlier += msgspec.convert(manifest.metadata, _RunLog).trials

    @property
    def outcomes(self) -> dict[KernelConfig, TrialOutcome]:
        """Returns each config's latest outcome. A trial that was lost with its worker is left out, to be run again."""
        trials = (*self._earlier, *self.this_run.trials)
        return {config: outcome for config, outcome in trials if outcome.kind != "lost"}

    @property
    def gains(self) -> dict[KernelConfig, float | None]:
        return {config: outcome.gain.ratio if outcome.gain else None for config, outcome in self.outcomes.items()}

    def add_duplicate(self, config: KernelConfig, canonical: KernelConfig) -> None:
        """Logs a config with the gain of `canonical`, which generates the same code. The default's gain is 1."""
        if outcome := self.outcomes.get(canonical) if canonical else TrialOutcome("timed", Speedup(1.0, None, None)):
            self.add(config, TrialOutcome("duplicate", outcome.gain, f"of {describe_config(canonical)}"))

    def add(self, config: KernelConfig, outcome: TrialOutcome) -> None:
        self.this_run.trials.append((config, outcome))
        self._store.put(self._key, {}, self.this_run, {"run": self._run_id})
