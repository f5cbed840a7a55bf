"""What a search did."""

from __future__ import annotations

from dataclasses import dataclass

from runner.measure.records import Speedup
from runner.schedules import Setting
from tank.results import Result


@dataclass(frozen=True)
class Site:
    name: str
    kind: str
    share: float
    """Of the model's time, with the default schedules."""
    schedules: int
    tried_before: int
    trials: dict[str, int]
    """Those of this run, by outcome."""
    choice: dict[str, Setting]
    """What the model is built with, where that is not the default."""
    gain: float | None


@dataclass(frozen=True)
class Tuning(Result):
    model: str
    machine: str
    budget_s: float
    spent_s: float
    sites: tuple[Site, ...]
    speedup: Speedup | None
    """Of the whole model over its default schedules, in the last final. None if there was nothing to race."""
    is_tuned: bool
    is_dry_run: bool
