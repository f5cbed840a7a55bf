"""tankrun bench"""

from __future__ import annotations

import argparse

from runner import api
from runner.cli.command import BUILDING, Command, Report, add_model
from runner.options import BENCH, Options
from runner.report import text
from runner.sources import naming
from runner.sources.source import Arguments


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "*")
    parser.add_argument("--against", metavar="PEERS", help="eager (the default) and onnxruntime, with commas between")


def _run(args: argparse.Namespace, options: Options) -> Report:
    results = []
    for model in args.MODEL or [None]:
        default = "" if naming.is_bundle(model) else "eager"
        results.append(api.measure(model, Arguments(), default if args.against is None else args.against, options))
    data = results[0].to_json() if len(results) == 1 else {"benchmarks": [result.to_json() for result in results]}
    is_wrong = any(result.verified is False for result in results)
    return Report("\n\n".join(map(text.benchmark, results)), data, status=int(is_wrong))


COMMAND = Command(
    summary="time models beside the original",
    example="tankrun bench sentence-transformers/all-MiniLM-L6-v2 --input-shape 8,64 --threads 4",
    groups=(*BUILDING, BENCH),
    add_arguments=_add_arguments,
    run=_run,
)
