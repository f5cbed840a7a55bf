"""Benchmarks, profiles, and the report of them."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.api.tasks.found import CompileResult
from runner.api.tasks.modes import AHEAD, torch_program
from runner.api.tasks.obtaining import obtain
from runner.core.interface import output_files
from runner.core.options.table import Options
from runner.errors import RunnerError, warn
from runner.frontend.arguments import Arguments

if TYPE_CHECKING:
    from runner.perf.bench.results import Benchmark
    from runner.perf.dispatches.results import Profile
    from runner.perf.report.page import Section


def measure(model: Any, arguments: Arguments, against: str | Sequence[str], options: Options) -> Section:
    from runner.perf.bench import peers
    from runner.perf.report.page import Section

    names = peers.chosen(against, options)
    _check_report(options)
    found = replace(obtain(model, arguments, replace(options, compile_export_mode=AHEAD)), options=options)
    if options.compile_export_mode != AHEAD:
        torch_program(found.job)
    benchmark = benchmark_of(found, names)
    try:
        return Section(benchmark, profile_of(found) if options.report else None)
    except RunnerError as error:
        warn(f"The report has no profile of {found.name}. {error}")
        return Section(benchmark, None)


def benchmark_of(found: CompileResult, against: Sequence[str], *, with_ours: bool = True) -> Benchmark:
    from runner.perf.bench import driver
    from runner.perf.bench.engines import Workload

    job = found.job
    listing = getattr(job, "listing", None)
    tags, build_s = listing.listing.tags if listing else (), job.build_s if job else None
    request = driver.BenchmarkRequest(found.name, found.verification, build_s, against, tags, with_ours)
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(found.model, job.original if job else None, found.inputs, found.options, Path(folder))
        return driver.run(request, work)


def profile(model: Any, arguments: Arguments, options: Options) -> Section:
    from runner.perf.report.page import Section

    _check_report(options)
    return Section(None, profile_of(obtain(model, arguments, options)))


def profile_of(found: CompileResult) -> Profile:
    from runner.perf.dispatches import profile

    return profile.run(found.name, found.model, found.inputs, found.verification, found.options)


def write_report(sections: Sequence[Section], options: Options) -> None:
    if options.report and sections:
        from runner.perf.report import page

        output_files.write(output_files.checked(options.report, "--report"), page.render(sections), "--report")


def _check_report(options: Options) -> None:
    if options.report:
        output_files.checked(options.report, "--report")
