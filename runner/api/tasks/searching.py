"""Tuning a model, when asked to and before a build that wants it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from runner.api.tasks.modes import refuse_other_modes
from runner.builder.catalogue.resolve import job_for
from runner.builder.job import Job
from runner.core.options.table import Options
from runner.errors import UsageError, warn
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.runtime.model import CompiledModel
from tank.flags import number

if TYPE_CHECKING:
    from runner.tuning.results import TuningResult

_SHORT_SEARCH_S = 30


def tune(
    model: Any, arguments: Arguments, options: Options, budget_s: float, *, is_dry_run: bool = False
) -> tuple[CompiledModel, TuningResult]:
    start = time.monotonic()
    from runner.tuning import tuner

    refuse_other_modes(options)
    if isinstance(model, CompiledModel) or resolve.is_bundle(model):
        raise UsageError("A compiled model's schedules are fixed.\nTune the original, and save it again.")
    job = job_for(model, arguments, options)
    tuned, result = tuner.tune(job, tuner.TuningRequest(budget_s, is_dry_run), start)
    export(job, tuned)
    return tuned, result


def budget_of(given: object) -> float:
    try:
        seconds: float = number(allow_zero=False)(given)
    except ValueError as error:
        raise UsageError(f"The budget {error}.") from None
    return seconds


def searched(job: Job, built: CompiledModel) -> CompiledModel:
    """A model that has been searched has a record for its whole program, if only of the default."""
    description = built._loaded.artifact.description
    if job.book.best(job.book.scope(description.target, description.work), description.sites[:1]):
        return built
    from runner.tuning import tuner

    tuned, result = tuner.tune(job, tuner.TuningRequest(_SHORT_SEARCH_S, is_for_new_sites=True), time.monotonic())
    if result.why_no_trial:
        warn(result.why_no_trial)
    return tuned


def export(job: Job, built: CompiledModel) -> None:
    if job.options.export_algo_file:
        description = built._loaded.artifact.description
        job.book.export(job.book.scope(description.target, description.work), description.sites)
