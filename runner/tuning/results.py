"""What a search did."""

from __future__ import annotations

from dataclasses import dataclass

from runner.core.schedules import Setting
from runner.perf.bench.results import Speedup
from tank.results import Result


@dataclass(frozen=True)
class SiteResult:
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
class TuningResult(Result):
    model: str
    machine: str
    budget_s: float
    spent_s: float
    sites: tuple[SiteResult, ...]
    speedup: Speedup | None
    """Of the whole model over its default schedules, in the last final. None if there was nothing to race."""
    is_tuned: bool
    is_dry_run: bool
    least_budget_s: float | None = None
    """If the budget ended the search, about the smallest one that has room for a trial. Otherwise None."""

    @property
    def why_no_trial(self) -> str | None:
        """Explains a search whose budget was too small for even one trial. It is None for any other."""
        if self.least_budget_s is None or any(site.trials for site in self.sites):
            return None
        return (
            f"No schedule was tried, because {self.budget_s:.0f} s is too short. Building {self.model}, one trial and "
            f"the last timing need about {self.least_budget_s:.0f} s here.\n"
            f"Tune it with a larger budget, such as --budget {max(300, 2 * self.least_budget_s):.0f}."
        )
