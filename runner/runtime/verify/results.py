"""Defines the results of verifying a model and of diagnosing a fault."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from runner.errors import VerificationError
from runner.runtime.verify.metrics import Distance
from tank.results import Result

EXAMPLE = "example"
RANDOM_CASE = "second draw"
SAMPLED_TEXT = "sampled text"
STRUCTURED = NEARLY_CONSTANT, LARGE, SMALL = "nearly constant draw", "draw of large values", "draw of small values"
"""These test cases are unlike any normal input, so their errors say nothing about what a user will see."""
INCONCLUSIVE = "nothing, since PyTorch is unreliable there"

_MAX_LISTED = 4
# A larger error is a real fault, so we do not suggest a tolerance that would let it pass.
_MAX_ADVISED_RTOL = 0.05


@dataclass(frozen=True)
class Check:
    """Compares one output on one test case. An error or a tolerance is None where it does not apply, as for integers.

    Attributes:
        output: This is the name of the output.
        draw: It names the test case, such as "example", or "second draw" for the random one.
        against: It says where the expected value came from: the original, a float64 run or an 8-bit simulation.
        problem: It says how the output is wrong, and is None if the check passed.
        relative_error: This is the L2 norm of the error, divided by that of the expected value.
        worst_error: This is the largest absolute error of any element.
        rtol: The check fails if `relative_error` is larger than this.
        atol: The check fails if `worst_error` is larger than this.
        quantization_error: For an output that was compared with a simulation, this is its relative error against the
            original.
    """

    output: str
    draw: str = EXAMPLE
    against: str = "the original"
    problem: str | None = None
    relative_error: float | None = None
    worst_error: float | None = None
    rtol: float | None = None
    atol: float | None = None
    quantization_error: float | None = None

    @property
    def passed(self) -> bool:
        return self.problem is None

    @property
    def case_name(self) -> str:
        """Returns the name of the test case as messages show it."""
        return self.draw.replace("draw", "test case", 1)

    def overridden(self, rtol: float | None, atol: float | None) -> tuple[float | None, float | None]:
        """Returns this check's tolerances, or the user's. If the user gives only `rtol`, then `atol` becomes None."""
        return (self.rtol, self.atol) if (rtol, atol) == (None, None) else (self.rtol if rtol is None else rtol, atol)

    def __str__(self) -> str:
        return f"`{self.output}` on the {self.case_name}, against {self.against}: {self.problem or 'agrees'}"


@dataclass(frozen=True)
class Verification(Result):
    """Says whether a compiled model agrees with the original.

    Attributes:
        verified: It is True if every check passed, False after a failure, and None if nothing was compared.
        reason: Unless `verified` is True, it describes the first failure or says why nothing was compared.
        device: It names the hardware that the compiled model ran on.
        checks: There is one `Check` for each output on each test case, except where the comparison was inconclusive.
        kl_divergence: For a model that generates, this is the mean KL divergence of its next-token distribution from
            the float32 original's, in nats, on text that the original sampled.
    """

    verified: bool | None
    reason: str | None = None
    device: str | None = None
    checks: tuple[Check, ...] = ()
    kl_divergence: float | None = None

    @classmethod
    def of(cls, checks: Iterable[Check], device: str) -> Verification:
        checks = tuple(check for check in checks if check.against != INCONCLUSIVE)
        failure = next((check for check in checks if not check.passed), None)
        return cls(failure is None, str(failure) if failure else None, device, checks)

    @property
    def usual_checks(self) -> list[Check]:
        """Returns the checks on the example and on the test cases that resemble it."""
        return [check for check in self.checks if check.draw not in STRUCTURED]

    @property
    def relative_error(self) -> float | None:
        """Returns the largest relative error of any output, on the example and the test cases that resemble it."""
        errors = [check.relative_error for check in self.usual_checks if check.relative_error is not None]
        return max(errors, default=None)

    @property
    def quantization_error(self) -> float | None:
        """Returns an 8-bit model's largest relative error against the original, and None for any other model."""
        errors = [check.quantization_error for check in self.checks if check.quantization_error is not None]
        return max(errors, default=None)

    def or_raise(self) -> Verification:
        """Raises `VerificationError` if `verified` is False, and otherwise returns this verification."""
        if self.verified is False:
            case = next((check.draw for check in self.checks if not check.passed), EXAMPLE)
            raise VerificationError(f"The compiled model is wrong in {self.reason}.{self._tolerance_hint()}", case)
        return self

    def _tolerance_hint(self) -> str:
        failures = [check for check in self.checks if not check.passed]
        if any(check.relative_error is None for check in failures):
            return ""
        # On a structured test case, the tolerance for the worst element always follows from rtol.
        worst = (
            (check.rtol or 0) * (check.worst_error or 0) / check.atol
            for check in self.checks
            if check.draw in STRUCTURED and check.atol
        )
        rtol = max([*worst, *(check.relative_error or 0 for check in self.checks)])
        if rtol > _MAX_ADVISED_RTOL:
            return ""
        flags = f"--rtol {_rounded_up(rtol)}"
        if not all(check.passed for check in self.usual_checks):
            flags += f" --atol {_rounded_up(max(check.worst_error or 0 for check in self.usual_checks))}"
        return f"\nIt would pass with {flags}."


@dataclass(frozen=True)
class OpOrigin:
    """Names an op and, where they are known, the submodule, file, line number and line of code that it came from."""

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
    """Explains why a recipe failed. It names no op if the model has no graph, or if no part of the graph fails alone.

    Attributes:
        kind: It is "compile" or "run" for an error at that stage, and "mismatch" for a wrong answer.
        recipe: This is the name of the recipe that failed.
        problem: It summarizes the error in one line.
        culprit: This is the first op to go wrong.
        ops: These are the fewest ops that fail together. The last one is the culprit.
        decomposed: If a build can avoid the fault by decomposing an op into simpler ones, this names that op.
        reproducer: This folder has the files that reproduce the fault with IREE's own tools.
    """

    kind: FaultKind
    recipe: str
    problem: str
    culprit: OpOrigin | None = None
    ops: tuple[OpOrigin, ...] = ()
    decomposed: str | None = None
    reproducer: str | None = None

    @property
    def whereabouts(self) -> list[str]:
        """Returns one line each for the culprit, the other ops that it needs in order to fail, and the reproducer."""
        lines = []
        if self.culprit:
            lines.append(f"The first {'wrong' if self.kind == 'mismatch' else 'failing'} op is {self.culprit}")
        if others := [op.name for op in self.ops[:-1]]:
            more = f" and {len(others) - _MAX_LISTED} more" if len(others) > _MAX_LISTED else ""
            lines.append(f"It fails only when compiled with {', '.join(others[-_MAX_LISTED:])}{more}.")
        return [*lines, f"Reproducer: {self.reproducer}"] if self.reproducer else lines

    def __str__(self) -> str:
        return "\n".join([f"The recipe `{self.recipe}` fails: {self.problem}.", *self.whereabouts])


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Verification):
    """Holds the result of `runner.check`. It is a `Verification` that also says where a failure comes from.

    Attributes:
        recipe: This is the name of the recipe that was checked.
        cache: It is "miss" if the model was compiled afresh, and "hit" if it came already compiled.
        fault: It explains the failure if `verified` is False, and is None otherwise.
        avoided: A build works around these faults by decomposing an op, so they do not affect `verified`.
        distance: If a metric was given, this is the build's distance from the original on the samples.
    """

    recipe: str
    cache: str
    fault: Fault | None = None
    avoided: tuple[Fault, ...] = ()
    distance: Distance | None = None


def _rounded_up(value: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1) if 0 < value < math.inf else 1
    return f"{(value // unit + 1) * unit:.2g}"
