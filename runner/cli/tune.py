"""Implements `tankrun tune`, which searches for faster kernel configs, or for precisions within an error limit."""

from __future__ import annotations

import argparse
import time
from typing import TYPE_CHECKING, Any

from runner.api.autotuning import budget_of, tune_model, tune_precisions
from runner.api.reports import write_report
from runner.api.requests import SampleRequest
from runner.cli import console
from runner.cli.command import BUILDING, Command, Report, add_model, describe
from runner.core.options.table import CLUSTER, Options
from runner.core.schedules import config_of, describe_config
from runner.errors import RunnerError, UsageError, exit_status_of
from runner.frontend.arguments import Arguments
from runner.perf.report import text
from tank.errors import TankError

if TYPE_CHECKING:
    from runner.tuning.results import TuningResult


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "*")
    parser.add_argument("--budget", default="300", metavar="SECONDS", help="for all of the models together (300)")
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="show what would be searched")


def _run(args: argparse.Namespace, options: Options) -> Report:
    models, deadline = args.MODEL or [None], time.monotonic() + budget_of(args.budget)
    shown, results, tradeoffs, failures = [], [], [], list[dict[str, Any]]()
    if options.max_error and (args.dry_run or (options.export_quant_file and len(models) > 1)):
        flag = "--dry-run" if args.dry_run else "--export-quant-file with several models"
        raise UsageError(f"--max-error and {flag} contradict each other.\nGive only one of them.")
    for done, name in enumerate(models):
        share = max(0, deadline - time.monotonic()) / (len(models) - done)
        try:
            if options.max_error:
                tuned = tune_precisions(name, Arguments(), options, SampleRequest(), share)
                tradeoffs.append(tuned.tradeoff)
                model, result, lines = tuned.model, tuned.tradeoff.to_json(), text.tradeoff(tuned.tradeoff)
            else:
                model, tuning = tune_model(name, Arguments(), options, share, is_dry_run=args.dry_run)
                result, lines = tuning.to_json(), as_text(tuning)
        except (RunnerError, TankError) as error:
            if len(models) == 1:
                raise
            console.say("error", f"{name}: {error}")
            failures.append({"model": name, "error": str(error), "exit_status": exit_status_of(error)})
        else:
            shown.append(lines)
            results.append(describe(result["model"], model, model.verification) | result)
    write_report([], options, tradeoffs)
    data = results[0] if len(models) == 1 else {"models": results, "failures": failures}
    return Report("\n\n".join(shown), data, max((item["exit_status"] for item in failures), default=0))


def as_text(result: TuningResult) -> str:
    rows = [["site", "time", "configs", "tried before", "trials", "gain", "config"]]
    for site in result.sites:
        trials = ", ".join(f"{count} {kind}" for kind, count in site.trials.items()) or "none"
        outcome = [trials, f"{site.gain:.2f}x" if site.gain else "", describe_config(config_of(site.choice))]
        rows.append([site.name, f"{site.share:.1%}", str(site.schedules), str(site.tried_before), *outcome])
    if result.is_dry_run:
        rows = [row[:4] for row in rows]
    sites = text.table(rows) if result.sites else "It has nothing to tune."
    return f"{result.model} on {result.machine}\n{sites}\n{_conclusion(result)}"


def _conclusion(result: TuningResult) -> str:
    if result.is_dry_run:
        return f"Nothing was tried. Up to {result.budget_s:.0f} s would go to these, the hottest first."
    spent = f"It took {result.spent_s:.0f} s of {result.budget_s:.0f}."
    if result.is_tuned and result.speedup:
        verdict = f"The whole model, over its default configs: {result.speedup}. {spent}"
    elif result.why_no_trial:
        verdict = f"The default configs stay. {spent}"
    else:
        verdict = f"No config made the whole model measurably faster, so the default configs stay. {spent}"
    more = "The budget ended the search, and another run goes on from here." if result.least_budget_s else ""
    return f"{verdict}\n{result.why_no_trial or more}".strip()


COMMAND = Command(
    summary="search for faster kernel configs, or with --max-error for faster precisions",
    example="tankrun tune minilm-l6 resnet-50 --budget 600",
    groups=(*BUILDING, CLUSTER),
    add_arguments=_add_arguments,
    run=_run,
    operands="[MODEL...]",
    also=("report", "tokenizer", "chat"),
)
