"""What a verification found."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from runner.errors import VerificationError
from runner.results import Result

EXAMPLE = "example"
SECOND_DRAW = "second draw"


@dataclass(frozen=True)
class Check:
    """One output, for one set of inputs. The bounds and errors are None where there are none to give."""

    output: str
    draw: str = EXAMPLE
    against: str = "the original"
    problem: str | None = None
    relative_error: float | None = None
    worst_error: float | None = None
    rtol: float | None = None
    atol: float | None = None

    @property
    def passed(self) -> bool:
        return self.problem is None

    def overridden(self, rtol: float | None, atol: float | None) -> tuple[float | None, float | None]:
        """These bounds, unless the user sets others."""
        return (self.rtol, self.atol) if (rtol, atol) == (None, None) else (self.rtol if rtol is None else rtol, atol)

    def __str__(self) -> str:
        return f"`{self.output}` on the {self.draw}, against {self.against}: {self.problem or 'agrees'}"


@dataclass(frozen=True)
class Verification(Result):
    verified: bool | None
    """None where nothing was compared, and then `reason` says why."""
    reason: str | None = None
    device: str | None = None
    checks: tuple[Check, ...] = ()

    @classmethod
    def of(cls, checks: Iterable[Check], device: str) -> Verification:
        checks = tuple(checks)
        failure = next((check for check in checks if not check.passed), None)
        return cls(failure is None, str(failure) if failure else None, device, checks)

    @property
    def relative_error(self) -> float | None:
        """The largest of any output."""
        return max((check.relative_error for check in self.checks if check.relative_error is not None), default=None)

    def or_raise(self) -> Verification:
        if self.verified is False:
            raise VerificationError(f"The compiled model is wrong in {self.reason}.{self._tolerance_hint()}")
        return self

    def _tolerance_hint(self) -> str:
        failures = [check for check in self.checks if not check.passed]
        if any(check.relative_error is None for check in failures):
            return ""
        rtol = max(check.relative_error or 0 for check in self.checks)
        atol = max(check.worst_error or 0 for check in self.checks)
        return f"\nIt would pass with --rtol {_rounded_up(rtol)} --atol {_rounded_up(atol)}."


def _rounded_up(value: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1) if 0 < value < math.inf else 1
    return f"{(value // unit + 1) * unit:.2g}"
