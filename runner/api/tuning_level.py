"""Serves --tuning-level and --export-algo-file, which add a short search and its records to an ordinary build."""

from __future__ import annotations

import time

from runner.builder.job import Job
from runner.errors import warn
from runner.runtime.loaded import LoadedModel

_SHORT_SEARCH_S = 30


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
