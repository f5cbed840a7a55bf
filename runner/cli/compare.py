"""Implements `tankrun compare`, which looks for regressions between two saved benchmarks."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from runner.cli.command import Command, Report
from runner.core.options.table import Options
from runner.errors import UsageError, warn


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("BEFORE", help="what tankrun bench wrote with --json")
    parser.add_argument("AFTER", help="the same, from the newer run")
    parser.add_argument(
        "--threshold", default="5%", metavar="SHARE", help="the slowdown to allow: 5%% (the default) or 0.05"
    )
    parser.add_argument(
        "--relative-to",
        "--relative_to",
        metavar="PEER",
        help="compare our time divided by this peer's, which cancels the machine's drift",
    )


def _run(args: argparse.Namespace, options: Options) -> Report:
    from runner.perf.bench import regression, saved
    from runner.perf.report import timings

    threshold = _parse_threshold(args.threshold)
    before, after = (saved.read(Path(name).expanduser()) for name in (args.BEFORE, args.AFTER))
    result = regression.compare(before, after, threshold, args.relative_to)
    for warning in result.warnings:
        warn(warning)
    return Report(timings.comparison(result), result.to_json(), int(result.regressed))


def _parse_threshold(spelling: str) -> float:
    """Parses a percentage or a fraction. A bare 5 is refused, because it could mean 5% or 500%."""
    match = re.fullmatch(r"\s*([0-9]{1,4}(?:\.[0-9]*)?|\.[0-9]+)\s*(%?)\s*", spelling)
    if not match or (not match[2] and float(match[1]) >= 1):
        raise UsageError(
            f"--threshold must be a percentage, or a fraction below 1, not {spelling!r}.\nWrite 5% or 0.05."
        )
    return float(match[1]) / (100 if match[2] else 1)


COMMAND = Command(
    summary="exit 1 if a benchmark has become slower or wrong",
    example="tankrun compare main.json branch.json --threshold 3% --relative-to eager",
    groups=(),
    add_arguments=_add_arguments,
    run=_run,
    operands="BEFORE AFTER",
)
