"""Implements `tankrun tune`, which searches for faster kernel configs."""

from __future__ import annotations

import argparse
import time
from typing import Any

from runner.api.autotuning import budget_of, tune_model
from runner.cli import console
from runner.cli.command import BUILDING, Command, Report, add_model, describe
from runner.core.options.table import CLUSTER, Options
from runner.errors import RunnerError, exit_status_of
from runner.frontend.arguments import Arguments
from tank.errors import TankError


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "*")
    parser.add_argument("--budget", default="300", metavar="SECONDS", help="for all of the models together (300)")
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="show what would be searched")


def _run(args: argparse.Namespace, options: Options) -> Report:
    from runner.cli.text import tunings

    models, deadline = args.MODEL or [None], time.monotonic() + budget_of(args.budget)
    shown, results, failures = [], [], list[dict[str, Any]]()
    for done, name in enumerate(models):
        share = max(0, deadline - time.monotonic()) / (len(models) - done)
        try:
            model, tuning = tune_model(name, Arguments(), options, share, is_dry_run=args.dry_run)
        except (RunnerError, TankError) as error:
            if len(models) == 1:
                raise
            console.say("error", f"{name}: {error}")
            failures.append({"model": name, "error": str(error), "exit_status": exit_status_of(error)})
        else:
            shown.append(tunings.tuning(tuning))
            results.append(describe(tuning.model, model, model.verification) | tuning.to_json())
    data = results[0] if len(models) == 1 else {"models": results, "failures": failures}
    return Report("\n\n".join(shown), data, max((item["exit_status"] for item in failures), default=0))


COMMAND = Command(
    summary="search for faster kernel configs, and keep them in the tank",
    example="tankrun tune minilm-l6 resnet-50 --budget 600",
    groups=(*BUILDING, CLUSTER),
    add_arguments=_add_arguments,
    run=_run,
    operands="[MODEL...]",
)
