"""What a verification found."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from runner.errors import VerificationError
from tank.results import Result

EXAMPLE = "example"
RANDOM_CASE = "second draw"
STRUCTURED = NEARLY_CONSTANT, LARGE, SMALL = "nearly constant draw", "draw of large values", "draw of small values"
"""The draws that are unlike any usual input, so that their errors say nothing of what a user will see."""
INCONCLUSIVE = "nothing, since PyTorch is unreliable there"

_LISTED = 4
# A larger error is a fault, which no tolerance should be advised for.
_MOST_ADVISED_RTOL = 0.05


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
    quantization_error: float | None = None
    """The relative error against the original, where it was held to a simulation."""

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
        checks = tuple(check for check in checks if check.against != INCONCLUSIVE)
        failure = next((check for check in checks if not check.passed), None)
        return cls(failure is None, str(failure) if failure else None, device, checks)

    @property
    def usual_checks(self) -> list[Check]:
        """Those on the example and on inputs that are like it."""
        return [check for check in self.checks if check.draw not in STRUCTURED]

    @property
    def relative_error(self) -> float | None:
        """The largest of any output, on the example and on inputs that are like it."""
        errors = [check.relative_error for check in self.usual_checks if check.relative_error is not None]
        return max(errors, default=None)

    @property
    def quantization_error(self) -> float | None:
        errors = [check.quantization_error for check in self.checks if check.quantization_error is not None]
        return max(errors, default=None)

    def or_raise(self) -> Verification:
        if self.verified is False:
            draw = next((check.draw for check in self.checks if not check.passed), EXAMPLE)
            raise VerificationError(f"The compiled model is wrong in {self.reason}.{self._tolerance_hint()}", draw)
        return self

    def _tolerance_hint(self) -> str:
        failures = [check for check in self.checks if not check.passed]
        if any(check.relative_error is None for check in failures):
            return ""
        # On a structured draw, the bound on the worst element always follows from rtol.
        worst = (
            (check.rtol or 0) * (check.worst_error or 0) / check.atol
            for check in self.checks
            if check.draw in STRUCTURED and check.atol
        )
        rtol = max([*worst, *(check.relative_error or 0 for check in self.checks)])
        if rtol > _MOST_ADVISED_RTOL:
            return ""
        flags = f"--rtol {_rounded_up(rtol)}"
        if not all(check.passed for check in self.usual_checks):
            flags += f" --atol {_rounded_up(max(check.worst_error or 0 for check in self.usual_checks))}"
        return f"\nIt would pass with {flags}."


@dataclass(frozen=True)
class OpOrigin:
    """An op, and its place in the model as far as that is known."""

    op: str
    module: str | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None

    @property
    def name(self) -> str:
        return f"{self.op} in {self.module}" if self.module else self.op

    def __str__(self) -> str:
        place = f", at {self.file}:{self.line}" if self.file else ""
        return f"{self.name}{place}: {self.code}" if self.code else f"{self.name}{place}"


FaultKind = Literal["compile", "run", "mismatch"]


@dataclass(frozen=True)
class Fault:
    """Why a recipe failed. It has no ops where there is no graph to search, or no part of the graph fails."""

    kind: FaultKind
    recipe: str
    problem: str
    culprit: OpOrigin | None = None
    """The first op to go wrong."""
    ops: tuple[OpOrigin, ...] = ()
    """The fewest that fail together, ending with the culprit."""
    decomposed: str | None = None
    """The op that a build decomposes to get round the fault."""
    reproducer: str | None = None

    @property
    def whereabouts(self) -> list[str]:
        """A line each for the culprit, for the ops that it needs in order to fail, and for the reproducer."""
        lines = []
        if self.culprit:
            lines.append(f"The first {'wrong' if self.kind == 'mismatch' else 'failing'} op is {self.culprit}")
        if others := [op.name for op in self.ops[:-1]]:
            more = f" and {len(others) - _LISTED} more" if len(others) > _LISTED else ""
            lines.append(f"It fails only when compiled with {', '.join(others[-_LISTED:])}{more}.")
        return [*lines, f"Reproducer: {self.reproducer}"] if self.reproducer else lines

    def __str__(self) -> str:
        return "\n".join([f"The recipe `{self.recipe}` fails: {self.problem}.", *self.whereabouts])


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Verification):
    """What `check` found."""

    recipe: str
    cache: str
    fault: Fault | None = None
    avoided: tuple[Fault, ...] = ()
    """The faults that the recipe gets round by decomposing an op."""


def _rounded_up(value: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1) if 0 < value < math.inf else 1
    return f"{(value // unit + 1) * unit:.2g}"
