"""Translates the branches and loops whose conditions are known while tracing. Loops are unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import OnnxValue, Untranslatable

Subgraph: TypeAlias = Callable[..., list[OnnxValue]]

MAX_ITERATIONS = 256


@op("If", folds=False)
def branch(condition: bool, *, then_branch: Subgraph, else_branch: Subgraph) -> list[OnnxValue]:
    return then_branch() if condition else else_branch()


@op("Loop", folds=False)
def loop(limit: int | None, condition: bool | None, *carried: OnnxValue, body: Subgraph) -> list[OnnxValue | Tensor]:
    states = list(carried)
    rows: list[list[OnnxValue]] = []
    keep_going = OnnxValue.of_array(np.array(condition is None or condition))
    while (limit is None or len(rows) < limit) and (condition is None or keep_going.known.item()):
        _check_count(len(rows) + 1)
        keep_going, *results = body(OnnxValue.of_array(np.array(len(rows))), keep_going, *states)
        states = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*states, *(torch.stack(column) for column in _columns(rows))]


@op("Scan", folds=False)
def scan(
    *inputs: OnnxValue,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> list[OnnxValue | Tensor]:
    if opset < 9:
        raise Untranslatable("its form before opset 9 has no translation")
    states, rows = list(inputs[:-num_scan_inputs]), []
    sequences = [
        value.tensor.unbind(_at(scan_input_axes, n))[:: -1 if _at(scan_input_directions, n) else 1]
        for n, value in enumerate(inputs[-num_scan_inputs:])
    ]
    _check_count(len(sequences[0]))
    for items in zip(*sequences, strict=True):
        results = body(*states, *map(OnnxValue.of_tensor, items))
        rows.append(results[len(states) :])
        states = results[: len(states)]
    stacked = [
        torch.stack(column[:: -1 if _at(scan_output_directions, n) else 1], _at(scan_output_axes, n))
        for n, column in enumerate(_columns(rows))
    ]
    return [*states, *stacked]


def _check_count(iterations: int) -> None:
    if iterations > MAX_ITERATIONS:
        raise Untranslatable(f"it runs more than {MAX_ITERATIONS} times, too many to unroll")


def _columns(rows: Sequence[Sequence[OnnxValue]]) -> list[list[Tensor]]:
    return [[value.tensor for value in column] for column in zip(*rows, strict=True)]


def _at(settings: Sequence[int], position: int) -> int:
    return settings[position] if settings else 0
