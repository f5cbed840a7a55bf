"""Defines the outcome of one trial, and the result of tuning a model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from runner.core.schedules import Setting
from runner.perf.bench.results import Speedup
from tank.results import Result


@dataclass(frozen=True)
class TrialOutcome:
    kind: Literal["timed", "duplicate", "compile error", "crash", "time-out", "wrong answer", "lost"]
    gain: Speedup | None = None
    detail: str | None = None
    kernel_ms: dict[str, float] = field(default_factory=dict)

    @property
    def is_win(self) -> bool:
        """Says whether the whole confidence interval of the speed-up is above 1. The baseline wins a tie."""
        return bool(self.gain and self.gain.low and self.gain.low > 1)


@dataclass(frozen=True)
class SiteResult:
    name: str
    kind: str
    share: float
    """The site takes this fraction of the untuned model's time."""
    schedules: int
    tried_before: int
    trials: dict[str, int]
    """This run's trials are counted here by their kind of outcome."""
    choice: dict[str, Setting]
    """The site's best config has these settings. Knobs that stay at their defaults are left out."""
    gain: float | None


@dataclass(frozen=True)
class TuningResult(Result):
    model: str
    machine: str
    budget_s: float
    spent_s: float
    sites: tuple[SiteResult, ...]
    speedup: Speedup | None
    """The tuned model was this much faster than the untuned one. It is None if no tuned config was kept."""
    is_tuned: bool
    is_dry_run: bool
    least_budget_s: float | None = None
    """If the budget ended the search, this estimates the smallest budget that has room for a trial."""

    @property
    def why_no_trial(self) -> str | None:
        """Returns an explanation if the budget was too small for even one trial, and otherwise None."""
        if self.least_budget_s is None or any(site.trials for site in self.sites):
            return None
        return (
            f"No config was tried, because {self.budget_s:.0f} s is too short. Building {self.model}, one trial and "
            f"the end-to-end check need about {self.least_budget_s:.0f} s here.\n"
            f"Tune it with a larger budget, such as --budget {max(300, 2 * self.least_budget_s):.0f}."
        )
