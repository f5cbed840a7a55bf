"""Defines `runner.benchmark` and `runner.profile`, and the HTML report of their results.

Every command imports this module, so the code that measures is imported only when it is used.
"""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.api.models import compile_or_load
from runner.api.modes import AHEAD_OF_TIME, torch_program
from runner.api.reports import write_report
from runner.api.result import CompileResult
from runner.core.interface import output_files
from runner.core.options.table import Options
from runner.errors import RunnerError, UsageError, warn
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from tank import packages

if TYPE_CHECKING:
    from runner.perf.bench.results import Benchmark
    from runner.perf.dispatches.results import Profile
    from runner.perf.report.page import Section


@packages.explained(UsageError)
def benchmark(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    against: Sequence[str] = ("eager",),
    dynamic_shapes: Any = None,
    **options: Any,
) -> Benchmark:
    """Compiles a model as `compile` does, and times it beside its peers.

    `against` takes `eager`, `inductor`, `onnxruntime`, `openvino`, and `iree`, which is IREE without our kernels.
    """
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file):
        section = benchmark_model(model, arguments, against, settings)
        write_report([section], settings)
    assert section.benchmark
    return section.benchmark


@packages.explained(UsageError)
def profile(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Profile:
    """Compiles a model as `compile` does, and ranks its dispatches by their time in a call with these inputs."""
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file):
        section = profile_model(model, arguments, settings)
        write_report([section], settings)
    assert section.profile
    return section.profile


def benchmark_model(model: Any, arguments: Arguments, against: str | Sequence[str], options: Options) -> Section:
    """Benchmarks a model, and profiles it too if there is to be a report."""
    from runner.perf.bench import peers
    from runner.perf.report.page import Section

    names = peers.chosen(against, options)
    _check_report(options)
    result = compile_or_load(model, arguments, replace(options, compile_export_mode=AHEAD_OF_TIME))
    if options.compile_export_mode != AHEAD_OF_TIME:
        torch_program(result.job)
    timings = benchmark_of(result := replace(result, options=options), names)
    try:
        return Section(timings, _profile_of(result) if options.report else None)
    except RunnerError as error:
        warn(f"The report has no profile of {result.name}. {error}")
        return Section(timings, None)


def benchmark_of(result: CompileResult, against: Sequence[str], *, with_ours: bool = True) -> Benchmark:
    from runner.perf.bench import driver
    from runner.perf.bench.engines import Workload

    job = result.job
    tags, build_s = (job.tags, job.build_s) if job else ((), None)
    request = driver.BenchmarkRequest(result.name, result.verification, build_s, against, tags, with_ours)
    with tempfile.TemporaryDirectory() as folder:
        original = job.trace_original() if job else None
        return driver.run(request, Workload(result.model, original, result.inputs, result.options, Path(folder)))


def profile_model(model: Any, arguments: Arguments, options: Options) -> Section:
    from runner.perf.report.page import Section

    _check_report(options)
    return Section(None, _profile_of(compile_or_load(model, arguments, options)))


def _profile_of(result: CompileResult) -> Profile:
    from runner.perf.dispatches.profile import run

    return run(result.name, result.model, result.inputs, result.verification, result.options)


def _check_report(options: Options) -> None:
    """Raises now, and not after the timing, if the report could not be written."""
    if options.report:
        output_files.checked(options.report, "--report")
        importlib.import_module("jinja2")
