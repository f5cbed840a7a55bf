"""Formats benchmarks, profiles and comparisons for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from runner.perf.bench.regression import ComparedCase, Comparison
from runner.perf.bench.results import OURS, Benchmark
from runner.perf.dispatches.results import Breakdown, Dispatch, Profile
from runner.perf.report import figures
from runner.perf.report.figures import number, percent
from runner.perf.report.text import table, verdict_of


def benchmark(result: Benchmark) -> str:
    error = next((engine.relative_error for engine in result.engines if engine.name == OURS), None)
    engines = table([figures.ENGINE_COLUMNS, *(cells for _, cells in figures.engine_rows(result))])
    parts = [_heading(result, error), engines]
    if generating := [engine for engine in result.engines if engine.first_token_ms is not None]:
        rows = [(engine.label, number(engine.first_token_ms), number(engine.tokens_per_s)) for engine in generating]
        parts.append(table([("engine", "ms to the first token", "tokens/s after it"), *rows]))
    if result.ablation:
        parts.append(ablation(result))
    return "\n\n".join([*parts, result.noise.warning] if result.noise.warning else parts)


def ablation(result: Benchmark) -> str:
    return table([figures.STEP_COLUMNS, *(cells for _, cells in figures.step_rows(result))])


def overview(results: Sequence[Benchmark]) -> str:
    rows: list[figures.Cells] = [("model", "shapes", "device", "batch", *figures.ENGINE_COLUMNS)]
    for result in results:
        case = (result.model, "dynamic" if result.dynamic else "static", result.device, str(result.batch_size))
        rows += [(*case, *cells) for _, cells in figures.engine_rows(result)]
    return table(rows)


def profile(result: Profile) -> str:
    return f"{_heading(result, None)}\n\n{breakdown(result)}"


def breakdown(result: Breakdown) -> str:
    columns = ("#", "ms", "share", "so far", "calls", "ms each", "MFLOP", "MB", "compute", "memory", "bound")
    rows = [(*columns, "category", "dispatch", "shapes", "module"), *map(_dispatch, result.dispatches)]
    return f"{table(rows)}\n\n{table(figures.totals(result))}"


def comparison(result: Comparison) -> str:
    change = f"change over {result.relative_to}" if result.relative_to else "change"
    return table([("case", "before ms", "after ms", change, "verdict"), *map(_case, result.cases)])


def _heading(result: Benchmark | Profile, error: float | None) -> str:
    verdict = verdict_of(result.verified, result.reason, error)
    return table([("model", result.model), *figures.facts(result), ("verified", verdict)])


def _dispatch(row: Dispatch) -> tuple[str, ...]:
    return (
        str(row.rank),
        number(row.total_ms),
        percent(row.share),
        percent(row.cumulative_share),
        str(row.calls),
        number(row.mean_ms),
        number(row.flops, 1e6),
        number(row.bytes, 1e6),
        percent(row.compute_share),
        percent(row.bandwidth_share),
        row.bound or "",
        row.category,
        figures.short_name(row.name),
        figures.shapes(row.shapes),
        figures.modules(row.modules, most=1),
    )


def _case(case: ComparedCase) -> tuple[str, ...]:
    change = case.change
    shown = f"{change.ratio - 1:+.1%}" if change else ""
    if change and change.low and change.high:
        shown += f" ({change.low - 1:+.1%} to {change.high - 1:+.1%})"
    verdict = case.verdict.upper() if case.verdict in ("slower", "wrong", "failed") else case.verdict
    verdict = f"{verdict}: {case.reason}" if case.reason else verdict
    return case.name, number(case.before_ms), number(case.after_ms), shown, verdict
