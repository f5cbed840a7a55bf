"""Tunes a model. It builds the baseline, searches, stores the configs that win end to end, and builds with them."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence

from runner.builder.driver import compile_model
from runner.builder.job import Job
from runner.builder.tuning_records import TuningRecord
from runner.core.options.table import Options
from runner.core.schedules import SiteConfig
from runner.errors import UsageError, warn
from runner.runtime.artifact import WEIGHTS
from runner.runtime.loaded import LoadedModel
from runner.tuning import tasks
from runner.tuning.cluster import runner_for
from runner.tuning.results import SiteResult, TrialOutcome, TuningResult
from runner.tuning.scheduler import Scheduler, Winner
from runner.tuning.trial_builder import TrialBuilder

# These estimate the time of a build when the baseline came from the tank, so that no build was timed.
_BUILD_S, _KERNEL_S, _BYTES_PER_S = 2.0, 0.15, 2e8


def tune(
    job: Job, budget_s: float, start: float, *, is_dry_run: bool = False, only_new_sites: bool = False
) -> tuple[LoadedModel, TuningResult]:
    """Returns the tuned model and a report of the search. The budget counts from `start`, a `time.monotonic()`."""
    _check_options(job.options)
    database, deadline = job.lookup.tuning, start + budget_s
    model = compile_model(untuned := job.without_tuning())
    with job.lookup.store.staging() as folder:
        builder = TrialBuilder(job, model, folder)
        scope, sites = builder.scope, builder.default.sites.names
        database.fetch(job.lookup.remotes, scope, sites)
        all_tasks, records = tasks.extract(builder), database.best(scope, sites)
        tried_before = {task.site: len(task.log.outcomes) for task in all_tasks}
        end_to_end, least_budget_s = None, None
        if not is_dry_run:
            to_search = [task for task in all_tasks if not (only_new_sites and task.site in records)]
            with runner_for(job.options, model.description, scope) as runner:
                build_s = untuned.compile_s or estimate_build_s(model, len(builder.default.sites.kernels))
                scheduler = Scheduler(builder, to_search, runner, build_s)
                setup_s = time.monotonic() - start
                winners = scheduler.search(deadline)
            if (next_trial_s := scheduler.next_trial_s) is not None:
                least_budget_s = setup_s + next_trial_s
            end_to_end = _store_winners(builder, scheduler, winners, deadline)
            if end_to_end and end_to_end.gain and (end_to_end.gain.high or 1) < 1:
                warn(
                    f"Other models' tuning records make {job.name} slower, so it is left untuned.\n"
                    "Build it with --disable_inductor_tuning_flags."
                )
            else:
                model = compile_model(job)
    records = database.best(scope, sites)
    return model, TuningResult(
        model=job.name,
        machine=scope.machine,
        budget_s=budget_s,
        spent_s=time.monotonic() - start,
        sites=tuple(_site_result(task, tried_before[task.site], records.get(task.site)) for task in all_tasks),
        speedup=end_to_end.gain if end_to_end else None,
        is_tuned=bool(model.recipe.tuning),
        is_dry_run=is_dry_run,
        least_budget_s=least_budget_s,
    )


def _store_winners(
    builder: TrialBuilder, scheduler: Scheduler, winners: Sequence[Winner], deadline: float
) -> TrialOutcome | None:
    """Stores the winners if they make the whole model significantly faster, and otherwise retries the better half.

    It returns the end-to-end check of the records that now apply to the model, or None if they are all defaults.
    """
    database, scope, sites = builder.job.lookup.tuning, builder.scope, builder.default.sites
    records = database.best(scope, sites.names)
    inherited = {config.site: config for config in database.configs(scope, sites.names)}
    winners = [win for win in winners if win.task.site not in records or win.gain > records[win.task.site].gain]
    outcome = None
    while winners:
        configs = inherited | {win.task.site: SiteConfig(win.task.site, win.config) for win in winners}
        if (outcome := scheduler.check_end_to_end([*configs.values()])).is_win:
            break
        winners, outcome = winners[: len(winners) // 2] if time.monotonic() < deadline else [], None
    for win in winners:
        database.add(scope.record(win.task.op, win.config, win.gain))
    # A record of the default marks a site as searched, so that --tuning-level 1 skips it from now on.
    # A search that had no time for any trial has learned nothing, and leaves no such record.
    searched = [task.op for task in scheduler.tasks if task.log.outcomes]
    if searched or scheduler.next_trial_s is None:
        for op in (sites.program, *searched):
            database.add(scope.record(op, (), 1.0))
    return outcome or (scheduler.check_end_to_end([*inherited.values()]) if inherited else None)


def _check_options(options: Options) -> None:
    if not options.verify:
        raise UsageError("Each candidate is checked against the original.\nLeave out --no-verify.")
    if options.disable_inductor_tuning_flags or options.quick_select:
        flag = "--quick-select" if options.quick_select else "--disable_inductor_tuning_flags"
        raise UsageError(f"Tuning and {flag} contradict each other.\nLeave that out.")


def estimate_build_s(baseline: LoadedModel, kernels: int) -> float:
    return _BUILD_S + _KERNEL_S * kernels + baseline.artifact.path(WEIGHTS).stat().st_size / _BYTES_PER_S


def _site_result(task: tasks.TuningTask, tried_before: int, record: TuningRecord | None) -> SiteResult:
    trials = dict(collections.Counter[str](outcome.kind for _, outcome in task.log.this_run.trials))
    config, gain = (record.choice, record.gain) if record and record.choice else ({}, None)
    return SiteResult(task.name, task.kind, task.share, len(task.search.configs), tried_before, trials, config, gain)
