"""Defines `runner.tune`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from runner.api.generation.model import wrap
from runner.api.modes import refuse_other_modes
from runner.api.reports import write_report
from runner.api.requests import NO_REQUEST, SampleRequest
from runner.api.tuning_level import export_records
from runner.builder.catalogue.resolve import job_for
from runner.builder.prebuilt import Prebuilt
from runner.core.options.table import Options
from runner.errors import UsageError, warn
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CompiledModel
from tank import packages
from tank.flags import number

if TYPE_CHECKING:
    from runner.tuning.precision.tuner import Tuned
    from runner.tuning.results import TuningResult


@packages.explained(UsageError)
def tune(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float = 300,
    dynamic_shapes: Any = None,
    **options: Any,
) -> CompiledModel | Any:
    """Compiles a model as `compile` does, as fast as a search of `budget` seconds can make it.

    By default it searches for kernel configurations, which later builds use for any model that has the same ops.

    With `max_error`, it searches for each layer's precision instead, and the result's `tradeoff` says what it found.
    The samples are in `inputs`, which is a file or an iterable of calls. A SentenceTransformer, a CrossEncoder or a
    pipeline takes texts, and a model that generates takes prompts. `metric` is "l2", "cosine", "top1", "kl", or a
    function of the outputs and the original's outputs.
    """
    request = SampleRequest.taken_from(options) if options.get("max_error") is not None else NO_REQUEST
    if resolve.generates_in_pipeline(model):
        options = {"task": "generate", **options}
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file):
        if settings.max_error:
            return _within_the_limit(model, arguments, settings, request, budget_of(budget))
        tuned, result = tune_model(model, arguments, settings, budget_of(budget))
    if result.why_no_trial:
        warn(result.why_no_trial)
    return CompiledModel(tuned)


def _within_the_limit(
    model: Any, arguments: Arguments, options: Options, request: SampleRequest, budget_s: float
) -> Any:
    if resolve.holds_models(model, arguments, replace(options, batch_size=None)):
        from runner.api.dropin import tuning

        result, tuned = tuning.tuned_copy(model, arguments, options, request, budget_s)
    else:
        tuned = tune_precisions(model, arguments, options, request, budget_s)
        result = wrap(tuned.model)
    if tuned.tradeoff.why_unchanged:
        warn(tuned.tradeoff.conclusion)
    write_report([], options, [tuned.tradeoff])
    result.tradeoff = tuned.tradeoff
    return result


def tune_precisions(
    model: Any, arguments: Arguments, options: Options, request: SampleRequest, budget_s: float
) -> Tuned:
    start = time.monotonic()
    _refuse_compiled(model, arguments, options)
    from runner.api import limits

    return limits.tune(model, arguments, options, request, budget_s, start)


def _refuse_compiled(model: Any, arguments: Arguments, options: Options) -> None:
    refuse_other_modes(options)
    if isinstance(model, CompiledModel) or Prebuilt.find(model, arguments, options):
        raise UsageError("A compiled model's kernel configs are fixed.\nTune the original, and save it again.")


def tune_model(
    model: Any, arguments: Arguments, options: Options, budget_s: float, *, is_dry_run: bool = False
) -> tuple[LoadedModel, TuningResult]:
    start = time.monotonic()
    from runner.tuning import tuner

    _refuse_compiled(model, arguments, options)
    if options.metric or options.export_quant_file or options.report:
        raise UsageError("--metric, --export-quant-file and --report go with an error limit.\nAdd --max-error.")
    job = job_for(model, arguments, options)
    if job.options.generates:
        raise UsageError(
            "A model that generates cannot be tuned for its kernel configs.\nUse runner.compile, or give --max-error."
        )
    tuned, result = tuner.tune(job, budget_s, start, is_dry_run=is_dry_run)
    export_records(job, tuned)
    return tuned, result


def budget_of(given: object) -> float:
    try:
        seconds: float = number(allow_zero=False)(given)
    except ValueError as error:
        raise UsageError(f"The budget {error}.") from None
    return seconds
