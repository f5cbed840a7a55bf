"""Checks that a model is right on a GPU and stays right over many calls, since one verification can miss a race."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import runner
from gpu import models
from gpu.context import Context
from runner.core.interface.arrays import Array, to_numpy
from runner.runtime.model import unwrap
from runner.runtime.verify.compare import compare
from runner.runtime.verify.results import Check

_THREADS = 4
# The calls cycle through these batch sizes and lengths, so that no call finds its answer left over from the last.
_SIZES: dict[str, list[tuple[int, int | None]]] = {"static": [(1, None)] * 3, "dynamic": [(2, None), (1, 7), (3, 37)]}


def check(context: Context, name: str, device: str, dtype: str, shapes: str) -> None:
    model, start = models.build(name, small=context.small), time.perf_counter()
    inputs = [models.example(model, *size) for size in _SIZES[shapes]]
    compiled = runner.compile(model, inputs[0], device=device, dtype=dtype, dynamic=shapes == "dynamic")
    built = f"`{compiled.recipe.name}`, built in {time.perf_counter() - start:.0f} s"
    if compiled.recipe.name != "fused" or not compiled.verification.verified:
        reasons = [rejection.reason for rejection in unwrap(compiled).description.rejected]
        context.report(f"{built}: {reasons or compiled.verification.reason}", ok=False)

    with torch.no_grad():
        expected = [_arrays(model(x)) for x in inputs]
    rtol = max(check.rtol or 0 for check in compiled.verification.checks)
    is_resident = device == "cuda" and torch.cuda.is_available()
    inputs = [x.cuda() for x in inputs] if is_resident else inputs

    def call_in_turn(numbers: range) -> list[list[Array]]:
        """Queues all the calls before it reads any result, so that they can overlap."""
        with torch.cuda.stream(torch.cuda.Stream()) if is_resident else contextlib.nullcontext():
            return list(map(_arrays, [compiled(inputs[n % len(inputs)]) for n in numbers]))

    for threads in (1, _THREADS):
        shares = [range(first, context.calls, threads) for first in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            results = [
                (n % len(inputs), outputs)
                for share, own in zip(shares, pool.map(call_in_turn, shares), strict=True)
                for n, outputs in zip(share, own, strict=True)
            ]
        text, ok = tally(results, expected, rtol)
        context.report(f"{built}; {text}" if threads == 1 else f"from {threads} threads, {text}", ok=ok)


def tally(results: Sequence[tuple[int, list[Array]]], expected: Sequence[list[Array]], rtol: float) -> tuple[str, bool]:
    """Returns a summary, and whether all results are within the bound. Each comes with the number of its input."""
    first: dict[int, tuple[list[Array], list[Check]]] = {}
    checks, varied = list[list[Check]](), 0
    for number, outputs in results:
        if number in first and all(map(np.array_equal, outputs, first[number][0])):
            checks.append(first[number][1])
            continue
        varied += number in first
        checks.append([compare("", *pair, rtol) for pair in zip(outputs, expected[number], strict=True)])
        first.setdefault(number, (outputs, checks[-1]))
    problems = [problem for own in checks if (problem := next((c.problem for c in own if c.problem), None))]
    worst = max(check.relative_error or 0 for own in checks for check in own)
    text = f"{len(problems)} of {len(results)} calls wrong, {varied} varied, error {worst:.1e} (bound {rtol:.1e})"
    return "; ".join([text, *problems[:1]]), not problems


def _arrays(result: Any) -> list[Array]:
    return [to_numpy(tensor) for tensor in result.values()]
