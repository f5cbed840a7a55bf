"""Implements `tankrun compile`, which builds, verifies and stores a model."""

from __future__ import annotations

import argparse

from runner.api.models import compile_or_load
from runner.cli.command import BUILDING, Command, Report, add_model, describe
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.perf.report import text
from runner.runtime.model import CompiledModel


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="DIR", help="also write a self-contained bundle")


def _run(args: argparse.Namespace, options: Options) -> Report:
    result = compile_or_load(args.MODEL, Arguments(), options)
    model = result.model
    rows = text.compiled(result.name, model, model.verification)
    if args.output:
        CompiledModel(model).save(args.output)
        rows.append(("bundle", args.output))
    return Report(text.table(rows), describe(result.name, model, model.verification) | {"bundle": args.output})


COMMAND = Command(
    summary="build a model, verify it and store it",
    example="tankrun compile microsoft/resnet-50 --input-shape 8,3,224,224 -o resnet.tankrun",
    groups=BUILDING,
    add_arguments=_add_arguments,
    run=_run,
)
