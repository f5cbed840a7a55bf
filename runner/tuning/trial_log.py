"""Every trial's outcome, in the tank as soon as it is known, so that a later run goes on where this one ends."""

from __future__ import annotations

import contextlib
import uuid
from dataclasses import dataclass

import msgspec

from runner.builder.tuning_records import TuningScope
from runner.core.schedules import KernelConfig, describe_config, site_of
from runner.perf.bench.results import Speedup
from runner.tuning.trials import TrialOutcome
from tank.store import Store

_KIND = "trials"


@dataclass(frozen=True)
class _Page:
    op: str
    trials: list[tuple[KernelConfig, TrialOutcome]]


class TrialLog:
    """Of one site. Each run has a page of its own, so that none overwrites another's, here or on a remote."""

    def __init__(self, store: Store, scope: TuningScope, op: str) -> None:
        self._store, self._key, self._run = store, scope.key(_KIND, site_of(op)), uuid.uuid4().hex
        self.own = _Page(op, [])
        self._earlier: list[tuple[KernelConfig, TrialOutcome]] = []
        for manifest in sorted(store.variants(self._key), key=lambda manifest: manifest.provenance.created):
            with contextlib.suppress(msgspec.ValidationError):
                self._earlier += msgspec.convert(manifest.metadata, _Page).trials

    @property
    def outcomes(self) -> dict[KernelConfig, TrialOutcome]:
        """The latest for each schedule. One that was lost with its worker is still to be tried."""
        return {choice: outcome for choice, outcome in (*self._earlier, *self.own.trials) if outcome.kind != "lost"}

    @property
    def gains(self) -> dict[KernelConfig, float | None]:
        return {choice: outcome.gain.ratio if outcome.gain else None for choice, outcome in self.outcomes.items()}

    def note_duplicate(self, choice: KernelConfig, twin: KernelConfig) -> None:
        """A schedule that comes to the same code as one that has been tried."""
        if outcome := self.outcomes.get(twin) if twin else TrialOutcome("timed", Speedup(1.0, None, None)):
            self.note(choice, TrialOutcome("duplicate", outcome.gain, f"of {describe_config(twin)}"))

    def note(self, choice: KernelConfig, outcome: TrialOutcome) -> None:
        self.own.trials.append((choice, outcome))
        self._store.put(self._key, {}, self.own, {"run": self._run})
