"""Implements `tankrun check`, which compares a model with the original and locates a fault."""

from __future__ import annotations

import argparse

from runner.api.checking import diagnose
from runner.cli.command import BUILDING, Command, Report, add_model
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.perf.report import text


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--original", metavar="MODEL", help="with --metric, the model that a bundle was built from")


def _run(args: argparse.Namespace, options: Options) -> Report:
    diagnosis = diagnose(args.MODEL, Arguments(), options, original=args.original)
    return Report(text.diagnosis(diagnosis), diagnosis.to_json(), status=int(diagnosis.verified is False))


COMMAND = Command(
    summary="compare a model with the original, and locate the first wrong op",
    example="tankrun check --model net.py --input-shape 1,3,224,224 --reproducer-dir faults",
    groups=BUILDING,
    add_arguments=_add_arguments,
    run=_run,
)
