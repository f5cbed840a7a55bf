"""Implements `tankrun profile`, which ranks a model's dispatches or summarises a saved profile."""

from __future__ import annotations

import argparse
from pathlib import Path

from runner.api.measuring import profile_model
from runner.api.reports import write_report
from runner.cli.command import BUILDING, Command, Report, add_model
from runner.core.options.table import TIMING, Options
from runner.errors import warn
from runner.frontend.arguments import Arguments


def _run(args: argparse.Namespace, options: Options) -> Report:
    from runner.perf.profiler import analysis
    from runner.perf.report import timings

    if args.MODEL and (folders := analysis.windows_in(Path(args.MODEL).expanduser())):
        if options.report:
            warn("--report has no effect on a saved window.")
        summaries = [analysis.summary_of(folder, options) for folder in folders]
        data = summaries[0].to_json() if len(folders) == 1 else {"windows": [item.to_json() for item in summaries]}
        return Report("\n\n".join(map(analysis.as_text, summaries)), data)
    section = profile_model(args.MODEL, Arguments(), options)
    write_report([section], options)
    assert section.profile
    return Report(timings.profile(section.profile), section.profile.to_json(), int(section.profile.verified is False))


COMMAND = Command(
    summary="rank a model's dispatches, or summarise what a Profiler saved",
    example="tankrun profile resnet-18 --report out.html --trace-file trace.json",
    groups=(*BUILDING, TIMING),
    add_arguments=add_model,
    run=_run,
    also=("max_new_tokens",),
    operands="[MODEL or PATH]",
)
