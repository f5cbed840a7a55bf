"""Benchmarks, profiles, and the report of them."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner import outputs
from runner.errors import RunnerError, warn
from runner.options import Options
from runner.sources.source import Arguments
from runner.tasks.found import Found
from runner.tasks.modes import AHEAD, torch_program
from runner.tasks.obtaining import obtain

if TYPE_CHECKING:
    from runner.measure.records import Benchmark
    from runner.profiling.records import Profile
    from runner.report.page import Section


def measure(model: Any, arguments: Arguments, against: str | Sequence[str], options: Options) -> Section:
    from runner.measure import peers
    from runner.report.page import Section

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


def benchmark_of(found: Found, against: Sequence[str], *, with_ours: bool = True) -> Benchmark:
    from runner.measure import bench
    from runner.measure.engines import Workload

    job = found.job
    listing = getattr(job, "listing", None)
    tags, build_s = listing.listing.tags if listing else (), job.build_s if job else None
    request = bench.Request(found.name, found.verification, build_s, against, tags, with_ours)
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(found.model, job.original if job else None, found.inputs, found.options, Path(folder))
        return bench.run(request, work)


def profile(model: Any, arguments: Arguments, options: Options) -> Section:
    from runner.report.page import Section

    _check_report(options)
    return Section(None, profile_of(obtain(model, arguments, options)))


def profile_of(found: Found) -> Profile:
    from runner.profiling import profile

    return profile.run(found.name, found.model, found.inputs, found.verification, found.options)


def write_report(sections: Sequence[Section], options: Options) -> None:
    if options.report and sections:
        from runner.report import page

        outputs.write(outputs.checked(options.report, "--report"), page.render(sections), "--report")


def _check_report(options: Options) -> None:
    if options.report:
        outputs.checked(options.report, "--report")
