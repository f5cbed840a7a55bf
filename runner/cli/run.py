"""Implements `tankrun run`, which calls a model once and shows or saves its outputs."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from runner.api.models import compile_or_load
from runner.api.modes import AHEAD_OF_TIME, run_in_torch
from runner.cli.command import BUILDING, Command, Report, add_model, describe
from runner.core.interface import userfiles
from runner.core.interface.arrays import Array
from runner.core.options.table import OUTPUT, Options
from runner.frontend.arguments import Arguments
from runner.perf.report import text

_RunResult = tuple[dict[str, Array], list[tuple[str, str]], dict[str, Any]]
"""This holds the outputs by name, and the model's description as table rows and as JSON."""


def _run(args: argparse.Namespace, options: Options) -> Report:
    if options.save_outputs:
        userfiles.check_suffix(Path(options.save_outputs))
    is_ahead_of_time = options.compile_export_mode == AHEAD_OF_TIME
    named, rows, data = (_compiled if is_ahead_of_time else _in_torch)(args.MODEL, options)
    if options.save_outputs:
        userfiles.write(Path(options.save_outputs), named)
        rows.append(("saved", options.save_outputs))
    return Report(f"{text.table(rows)}\n\n{text.outputs(named)}", data | {"saved": options.save_outputs})


def _compiled(name: str | None, options: Options) -> _RunResult:
    result = compile_or_load(name, Arguments(), options)
    model, own_inputs = result.model, result.own_inputs()
    outputs = model.run(own_inputs or model.artifact.example())
    is_comparable = options.verify and not own_inputs and not model.signature.cut_points
    verification = model.check(outputs) if is_comparable else model.verification
    named = {spec.name: array for spec, array in zip(model.signature.outputs, outputs, strict=True)}
    return named, text.compiled(result.name, model, verification.or_raise()), describe(result.name, model, verification)


def _in_torch(model: str | None, options: Options) -> _RunResult:
    (name, named, verification), mode = run_in_torch(model, options), options.compile_export_mode
    verified, reason = verification.verified, verification.reason
    rows = [("model", name), ("mode", mode), ("verified", text.verdict_of(verified, reason, None))]
    return named, rows, {"model": name, "compile_export_mode": mode, "verified": verified, "reason": reason}


COMMAND = Command(
    summary="run a model once, verify it, and print or save its outputs",
    example="tankrun run resnet.tankrun --inputs images.npy --save-outputs logits.npy",
    groups=(*BUILDING, OUTPUT),
    add_arguments=add_model,
    run=_run,
)
