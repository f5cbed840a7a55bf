"""Tunes a model: builds it with no records, searches, keeps what wins in the whole model, and builds it with that."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from runner.builder.driver import compile_model
from runner.builder.job import Job
from runner.builder.tuning_records import TuningRecord
from runner.core.options.table import Options
from runner.errors import UsageError, warn
from runner.runtime.artifact import WEIGHTS
from runner.runtime.loaded import LoadedModel
from runner.tuning import tasks
from runner.tuning.results import SiteResult, TuningResult
from runner.tuning.scheduler import Finalist, Scheduler
from runner.tuning.tasks import TuningTask
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import Executor, Local, TrialOutcome

# For the time of a build, where none has just been made.
_BUILD_S, _KERNEL_S, _BYTES_PER_S = 2.0, 0.15, 2e8


@dataclass(frozen=True)
class TuningRequest:
    budget_s: float
    is_dry_run: bool = False
    is_for_new_sites: bool = False
    """Whether those that have a record are left alone."""


def tune(job: Job, request: TuningRequest, start: float) -> tuple[LoadedModel, TuningResult]:
    """The budget counts from `start`, on the monotonic clock."""
    _refuse_unfit(job.options)
    default = compile_model(untuned := job.without_tuning())
    with job.lookup.store.staging() as folder:
        shop = TrialBuilder(job, default, folder)
        job.lookup.tuning.fetch(job.lookup.remotes, shop.scope, shop.default.sites.names)
        found, held = tasks.of(shop), job.lookup.tuning.best(shop.scope, shop.default.sites.names)
        tried = {spot.site: len(spot.journal.outcomes) for spot in found}
        final, least_budget_s, model = None, None, default
        if not request.is_dry_run:
            open_ones = [spot for spot in found if not (request.is_for_new_sites and spot.site in held)]
            with _executor(shop) as executor:
                campaign = Scheduler(shop, open_ones, executor, untuned.compile_s or _build_s(shop))
                setup_s = time.monotonic() - start
                finalists = campaign.search(start + request.budget_s)
            if (next_trial_s := campaign.next_trial_s) is not None:
                least_budget_s = setup_s + next_trial_s
            final = _settle(shop, campaign, finalists, open_ones, lambda: time.monotonic() - start < request.budget_s)
            if final and final.gain and (final.gain.high or 1) < 1:
                warn(
                    f"Other models' tuning records make {job.name} slower, so it is left untuned.\n"
                    "Build it with --disable_inductor_tuning_flags."
                )
            else:
                model = compile_model(job)
    held = job.lookup.tuning.best(shop.scope, shop.default.sites.names)
    return model, TuningResult(
        model=job.name,
        machine=shop.scope.machine,
        budget_s=request.budget_s,
        spent_s=time.monotonic() - start,
        sites=tuple(_described(spot, tried[spot.site], held.get(spot.site)) for spot in found),
        speedup=final.gain if final else None,
        is_tuned=bool(model.recipe.tuning),
        is_dry_run=request.is_dry_run,
        least_budget_s=least_budget_s,
    )


def _settle(
    shop: TrialBuilder,
    campaign: Scheduler,
    finalists: Sequence[Finalist],
    searched: Sequence[TuningTask],
    has_time: Callable[[], bool],
) -> TrialOutcome | None:
    """Keeps the finalists if the model is surely faster with them, or else the better half. Gives that final."""
    book, scope, sites = shop.job.lookup.tuning, shop.scope, shop.default.sites
    held = book.best(scope, sites.names)
    inherited = {item.site: item for item in book.tuned(scope, sites.names)}
    entrants = [item for item in finalists if item.spot.site not in held or item.gain > held[item.spot.site].gain]
    outcome = None
    while entrants:
        outcome = campaign.final([*(inherited | {item.spot.site: item.tuned for item in entrants}).values()], Local())
        if outcome.is_win:
            break
        entrants, outcome = entrants[: len(entrants) // 2 * has_time()], None
    for item in entrants:
        book.keep(scope.record(item.spot.op, item.choice, item.gain))
    # These records say that the default stands, so that a short search need not look at the sites again.
    # A search that had no time for any trial has shown nothing of the kind.
    tried = [spot.op for spot in searched if spot.journal.outcomes]
    for op in (sites.program, *tried) if tried or campaign.next_trial_s is None else ():
        book.keep(scope.record(op, (), 1.0))
    return outcome or (campaign.final([*inherited.values()], Local()) if inherited else None)


def _refuse_unfit(options: Options) -> None:
    if not options.verify:
        raise UsageError("Each candidate is checked against the original.\nLeave out --no-verify.")
    if options.disable_inductor_tuning_flags or options.quick_select:
        flag = "--quick-select" if options.quick_select else "--disable_inductor_tuning_flags"
        raise UsageError(f"Tuning and {flag} contradict each other.\nLeave that out.")


def _executor(shop: TrialBuilder) -> AbstractContextManager[Executor]:
    if not shop.job.options.scheduler:
        return contextlib.nullcontext(Local())
    from runner.tuning import cluster

    return cluster.for_trials(shop.job.options, shop.loaded.description, shop.scope)


def _build_s(shop: TrialBuilder) -> float:
    size = shop.loaded.artifact.path(WEIGHTS).stat().st_size
    return _BUILD_S + _KERNEL_S * len(shop.default.sites.kernels) + size / _BYTES_PER_S


def _described(spot: TuningTask, tried_before: int, record: TuningRecord | None) -> SiteResult:
    trials = collections.Counter[str](outcome.kind for _, outcome in spot.journal.own.trials)
    choice, gain = (record.choice, record.gain) if record and record.choice else ({}, None)
    return SiteResult(
        spot.name, spot.kind, spot.share, len(spot.search.choices), tried_before, {**trials}, choice, gain
    )
