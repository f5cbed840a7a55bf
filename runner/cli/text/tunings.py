"""Formats the result of `tankrun tune` as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.core.schedules import config_of, describe_config
from runner.perf.report.text import table

if TYPE_CHECKING:
    from runner.tuning.results import TuningResult


def tuning(result: TuningResult) -> str:
    rows = [["site", "time", "configs", "tried before", "trials", "gain", "config"]]
    for site in result.sites:
        trials = ", ".join(f"{count} {kind}" for kind, count in site.trials.items()) or "none"
        outcome = [trials, f"{site.gain:.2f}x" if site.gain else "", describe_config(config_of(site.choice))]
        rows.append([site.name, f"{site.share:.1%}", str(site.schedules), str(site.tried_before), *outcome])
    if result.is_dry_run:
        rows = [row[:4] for row in rows]
    sites = table(rows) if result.sites else "It has nothing to tune."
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
