"""Formats the result of `tankrun generate` as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.perf.report import figures
from runner.perf.report.figures import number
from runner.perf.report.text import table, verdict_of

if TYPE_CHECKING:
    from runner.api.diffusion.results import Generation


def generation(result: Generation) -> str:
    facts = [
        ("model", f"{result.model}, a {result.pipeline}"),
        ("device", result.device),
        ("verified", verdict_of(result.verified, result.reason, None)),
        ("image", f"{result.output_file}, {result.width}x{result.height}"),
    ]
    if against := result.against:
        times = f"{number(against.median_ms)} and {number(against.eager_median_ms)} ms"
        facts.append((f"over eager on {against.device}", f"{against.speedup}, at {times}"))
        facts.append(("PSNR", "the images are equal" if against.psnr_db is None else f"{against.psnr_db:.1f} dB"))
    rows = [("stage", "ms", "calls", "dtype", "build s", "cache")]
    rows += [
        (item.name, number(item.total_ms), str(item.calls), item.dtype, number(item.build_s), item.cache or "")
        for item in result.stages
    ]
    rest = result.total_ms - sum(item.total_ms for item in result.stages)
    parts = [table(facts), table([*rows, ("the rest", number(rest), ""), ("in all", number(result.total_ms), "")])]
    for item in result.stages:
        if item.ablation:
            steps = (cells for _, cells in figures.step_rows(item.ablation))
            parts.append(f"{item.name}\n{table([figures.STEP_COLUMNS, *steps])}")
    return "\n\n".join(parts)
