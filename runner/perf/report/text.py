"""Formats results as plain text, so that no name is taken for markup and a cached run imports nothing more."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.interface.signature import TensorSpec
from runner.runtime.loaded import LoadedModel
from runner.runtime.verify.results import Check, Diagnosis, Verification
from tank.errors import printable

if TYPE_CHECKING:
    from runner.perf.bench.tradeoff import Tradeoff

_PREVIEW = 6


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns rows in columns. A row's last cell may be long without widening its column."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max((len(row[n]) for row in rows if n < len(row) - 1), default=0) for n in range(max(map(len, rows)))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def compiled(name: str, model: LoadedModel, verification: Verification) -> list[tuple[str, str]]:
    decomposed = ", ".join(model.recipe.decomposed)
    return [
        ("model", name),
        ("inputs", ", ".join(map(str, model.signature.inputs))),
        ("outputs", ", ".join(map(str, model.signature.outputs))),
        ("recipe", f"{model.recipe.name}, decomposing {decomposed}" if decomposed else model.recipe.name),
        ("cache", model.cache),
        ("verified", verdict_of(verification.verified, verification.reason, verification.relative_error)),
        *_quantization(verification),
    ]


def _quantization(verification: Verification) -> list[tuple[str, str]]:
    error, divergence = verification.quantization_error, verification.kl_divergence
    if divergence is not None:
        return [("KL divergence", f"{divergence:.2g} from float32")]
    return [] if error is None else [("quantized", f"relative error {error:.1e} against the original")]


def outputs(arrays: Mapping[str, Array]) -> str:
    def preview(array: Array) -> str:
        values = array.reshape(-1)[:_PREVIEW]
        shown = np.array2string(values.astype(np.float32) if values.dtype.kind == "V" else values, precision=4)
        return f"{shown[:-1]} ...]" if array.size > _PREVIEW else shown

    return table([(str(TensorSpec.of(name, array)), preview(array)) for name, array in arrays.items()])


def diagnosis(result: Diagnosis) -> str:
    verdict = "NO" if result.fault else verdict_of(result.verified, result.reason, result.relative_error)
    if result.distance:
        return table([("recipe", result.recipe), ("verified", verdict), ("error", str(result.distance))])
    parts = [table([("recipe", result.recipe), ("verified", verdict), *_quantization(result)])]
    if result.checks:
        columns = ("output", "inputs", "against", "relative error", "worst error", "verdict")
        parts.append(table([columns, *map(_check, result.checks)]))
    parts += [f"{fault}\nA build gets round this by decomposing {fault.decomposed}." for fault in result.avoided]
    return "\n\n".join([*parts, str(result.fault)] if result.fault else parts)


CANDIDATE_COLUMNS = ("layers", "speed-up", "error", "outcome")


def candidate_rows(result: Tradeoff) -> list[tuple[str, ...]]:
    """Returns the cells for each candidate. A speed-up that is only a sum of the layers' times is marked."""
    return [
        (own.precisions, f"{'' if own.is_timed else 'about '}{own.speedup:.2f}x", f"{own.error:.2g}", own.outcome)
        for own in result.candidates
    ]


def tradeoff(result: Tradeoff) -> str:
    head = printable(f"{result.model} on {result.machine}, within {result.max_error:g} by {result.metric}")
    parts = [f"{head}\n{table([CANDIDATE_COLUMNS, *candidate_rows(result)])}"]
    if result.wide_layers:
        parts.append(
            table([("wider", "why", "layers"), *((x.data_type, x.reason, x.name) for x in result.wide_layers)])
        )
    return "\n\n".join([*parts, printable(result.conclusion)])


def _check(check: Check) -> tuple[str, ...]:
    pairs = ((check.relative_error, check.rtol), (check.worst_error, check.atol))
    errors = ("" if error is None else f"{error:.1e} of {bound:.1e}" for error, bound in pairs)
    problem = check.problem if check.relative_error is None else (check.problem or "").rpartition(": ")[2]
    return check.output, check.case_name, check.against, *errors, f"WRONG: {problem}" if problem else "agrees"


def verdict_of(verified: bool | None, reason: str | None, relative_error: float | None) -> str:
    if verified is None:
        return f"no: {reason}"
    if not verified:
        return f"INCORRECT in {reason}"
    return "yes" if relative_error is None else f"yes, relative error {relative_error:.1e}"
