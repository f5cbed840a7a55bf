"""Implements `tankrun bench`, which times models beside the original and other engines."""

from __future__ import annotations

import argparse
import itertools
from dataclasses import replace
from typing import Any

from runner.api.measuring import benchmark_model
from runner.api.reports import write_report
from runner.builder.prebuilt import Prebuilt
from runner.cli import console
from runner.cli.command import BUILDING, Command, Report, add_model
from runner.core.interface import output_files
from runner.core.options.table import BENCH, TIMING, Options
from runner.errors import RunnerError, exit_status_of
from runner.frontend.arguments import Arguments
from tank.errors import TankError


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "*")
    parser.add_argument(
        "--against",
        action="append",
        metavar="PEERS",
        help="any of eager (the default), inductor, onnxruntime, openvino and iree, with commas between",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--csv", metavar="FILE", help="the table to add a row to for each engine (bench_results.csv)")
    where.add_argument("--no-csv", "--no_csv", action="store_true", help="write no such table")


def _csv_path(args: argparse.Namespace) -> str | None:
    from runner.perf.report import sheet

    return None if args.no_csv else sheet.NAME if args.csv is None else args.csv


def _in_own_folder(model: str | None, case: Options) -> Options:
    """Gives a case its own folder for dispatch dumps, so that they do not replace another case's."""
    words = " ".join(filter(None, [model, case.device, f"batch{case.batch_size}" * bool(case.batch_size)]))
    folder = output_files.folder_name(words, words)
    return replace(case, dispatch_benchmarks_dir=f"{case.dispatch_benchmarks_dir}/{folder}")


def _run(args: argparse.Namespace, options: Options) -> Report:
    from runner.perf.bench import peers
    from runner.perf.report import sheet, timings

    csv_path = None if (name := _csv_path(args)) is None else sheet.checked(name)
    peers.chosen(args.against or (), options)
    cases = list(itertools.product(args.MODEL or [None], args.cases))
    sections, failures = [], list[dict[str, Any]]()
    for model, case in cases:
        case_options = _in_own_folder(model, case) if len(cases) > 1 else case
        try:
            against = args.against or ("" if Prebuilt.find(model, Arguments(), case) else peers.ORIGINAL)
            sections.append(section := benchmark_model(model, Arguments(), against, case_options))
        except (RunnerError, TankError) as error:
            if len(cases) == 1:
                raise
            name = model or case.model or case.module
            console.say("error", f"{name}: {error}")
            which = {"model": name, "device": case.device, "batch_size": case.batch_size}
            failures.append({**which, "error": str(error), "exit_status": exit_status_of(error)})
        else:
            if csv_path and section.benchmark:
                sheet.append_or_divert(csv_path, section.benchmark)
    write_report(sections, options)

    results = [section.benchmark for section in sections if section.benchmark]
    data = {"benchmarks": [result.to_json() for result in results], "failures": failures}
    statuses = [int(result.verified is False) for result in results] + [item["exit_status"] for item in failures]
    shown = "\n\n".join(map(timings.benchmark, results))
    return Report(shown, results[0].to_json() if len(cases) == 1 else data, max(statuses))


COMMAND = Command(
    summary="time models beside the original and other engines",
    example="tankrun bench minilm-l6 resnet-18 --batch-size 1,8 --against eager,onnxruntime --report out.html",
    groups=(*BUILDING, TIMING, BENCH),
    add_arguments=_add_arguments,
    run=_run,
    operands="[MODEL...]",
    also=("max_new_tokens",),
    sweeps=("device", "batch_size"),
    writes=lambda args: {"--csv": _csv_path(args)},
)
