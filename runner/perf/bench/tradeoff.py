"""Holds the result of a search for the fastest build within an error limit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from runner.perf.bench.results import Speedup
from runner.runtime.verify.metrics import Distance
from tank.results import Result


@dataclass(frozen=True)
class Candidate:
    """Describes one choice of precisions that the search tried.

    Attributes:
        precisions: It says how many layers have each precision.
        speedup: This is how many times faster it is than the model at its own precision.
        is_timed: If it is False, the speed-up is the sum of the layers' measured times.
        error: This is the mean distance from the original.
        outcome: It is "simulated" if PyTorch gave the error on the search's samples. Otherwise the candidate was built
            and checked on the held-out samples, and was then "chosen", "over the limit" or "slower".
    """

    precisions: str
    speedup: float
    is_timed: bool
    error: float
    outcome: Literal["simulated", "chosen", "over the limit", "slower"]


@dataclass(frozen=True)
class WideLayer:
    """Describes layers that share an input, and that did not get the narrowest precision.

    Attributes:
        name: It has the layers' names in the quantization file.
        data_type: They have this precision.
        reason: It says why they are not narrower.
    """

    name: str
    data_type: str
    reason: str


@dataclass(frozen=True)
class Tradeoff(Result):
    """Says which build `runner.tune` found for an error limit, and what else it tried.

    Attributes:
        model, machine: They name the model, and the device that it was timed on.
        metric, max_error: They are what the user asked for.
        samples_digest: This is a hash of the samples, which are not stored.
        dtype: The build has this --dtype, along with any quantization file. It is None if the model stays as it is.
        error: This is the compiled model's distance on the held-out samples.
        speedup: This is its measured gain over the model at its own precision.
        candidates: These are the choices that were tried, with the fastest first.
        wide_layers: These layers did not get the narrowest precision.
        why_unchanged: If the model stays as it is, this says why.
        budget_s, spent_s: They are the seconds that the search had, and that it took.
        is_complete: It is False if the budget ended the search, which a later one then continues.
        is_from_tank: It is True if an earlier search had the answer, so that nothing was searched.
    """

    model: str
    machine: str
    metric: str
    max_error: float
    samples_digest: str
    dtype: str | None
    error: Distance | None
    speedup: Speedup | None
    candidates: tuple[Candidate, ...]
    wide_layers: tuple[WideLayer, ...]
    why_unchanged: str | None
    budget_s: float
    spent_s: float
    is_complete: bool = True
    is_from_tank: bool = False

    @property
    def conclusion(self) -> str:
        source = (
            "The tank had this result."
            if self.is_from_tank
            else f"It took {self.spent_s:.0f} s of {self.budget_s:.0f}."
        )
        if self.why_unchanged:
            return f"{self.model} keeps its own precision: {self.why_unchanged} {source}"
        return f"The chosen build is {self.speedup} as fast, and its held-out error is {self.error}. {source}"
