"""Defines `runner.tune`, and the short search that --tuning-level adds to a build."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from runner.api.modes import refuse_other_modes
from runner.builder.catalogue.resolve import job_for
from runner.builder.job import Job
from runner.builder.prebuilt import Prebuilt
from runner.core.options.table import Options
from runner.errors import UsageError, warn
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CompiledModel
from tank import packages
from tank.flags import number

if TYPE_CHECKING:
    from runner.tuning.results import TuningResult

_SHORT_SEARCH_S = 30


@packages.explained(UsageError)
def tune(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float = 300,
    dynamic_shapes: Any = None,
    **options: Any,
) -> CompiledModel:
    """Compiles a model as `compile` does, with the fastest kernel configurations found in `budget` seconds.

    They are kept in the tank, and later builds use them for any model that has the same ops.
    """
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file):
        tuned, result = tune_model(model, arguments, settings, budget_of(budget))
    if result.why_no_trial:
        warn(result.why_no_trial)
    return CompiledModel(tuned)


def tune_model(
    model: Any, arguments: Arguments, options: Options, budget_s: float, *, is_dry_run: bool = False
) -> tuple[LoadedModel, TuningResult]:
    start = time.monotonic()
    from runner.tuning import tuner

    refuse_other_modes(options)
    if isinstance(model, CompiledModel) or Prebuilt.find(model, arguments, options):
        raise UsageError("A compiled model's kernel configs are fixed.\nTune the original, and save it again.")
    job = job_for(model, arguments, options)
    if job.options.generates:
        raise UsageError("A model that generates cannot be tuned.\nUse runner.compile or tankrun compile.")
    tuned, result = tuner.tune(job, budget_s, start, is_dry_run=is_dry_run)
    export_records(job, tuned)
    return tuned, result


def budget_of(given: object) -> float:
    try:
        seconds: float = number(allow_zero=False)(given)
    except ValueError as error:
        raise UsageError(f"The budget {error}.") from None
    return seconds


def tune_briefly(job: Job, model: LoadedModel) -> LoadedModel:
    """Runs a short search, unless the whole program has a record. Every search leaves one, if only of the default."""
    database, description = job.lookup.tuning, model.description
    if database.best(database.scope(description.target, description.work), description.sites[:1]):
        return model
    from runner.tuning import tuner

    tuned, result = tuner.tune(job, _SHORT_SEARCH_S, time.monotonic(), only_new_sites=True)
    if result.why_no_trial:
        warn(result.why_no_trial)
    return tuned


def export_records(job: Job, model: LoadedModel) -> None:
    if job.options.export_algo_file:
        database, description = job.lookup.tuning, model.description
        database.export(database.scope(description.target, description.work), description.sites)
