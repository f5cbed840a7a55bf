"""What the tuner finds, and how quickly. Each part starts with an empty tank.

    .venv/bin/python scripts/tuning.py [gains] [search] [--budget SECONDS]

`gains` tunes five workloads that the heuristics were not written against, each within the budget. It times each anew
beside its untuned build, and has a second tank pull the result. `search` times every schedule of each one's hottest
kernel, and then searches them from the slowest in a quarter of the trials. Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

import runner
import tank
from runner.builder.catalogue.resolve import job_for
from runner.builder.driver import compile_model
from runner.codegen import iree_compile
from runner.core.schedules import KernelConfig, Knobs, describe_config
from runner.core.targets import cpu
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import engines, timer
from runner.perf.bench.results import Speedup
from runner.perf.report.text import table
from runner.runtime.model import unwrap
from runner.tuning import tasks
from runner.tuning.search import Search
from runner.tuning.tasks import TuningTask
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import Local

_HEAT_S, _RUN_OFF_S = 0.25, 2.0
_IN_A_RUN_OFF = 2

Workload = tuple[nn.Module, torch.Tensor]


def perceptron() -> Workload:
    layers = (nn.Linear(845, 1100), nn.ReLU(), nn.Linear(1100, 500), nn.ReLU(), nn.Linear(500, 90))
    return nn.Sequential(*layers), torch.randn(700, 845)


def few_rows() -> Workload:
    return nn.Sequential(nn.Linear(2560, 6912), nn.SiLU(), nn.Linear(6912, 2560)), torch.randn(18, 2560)


def upscaler() -> Workload:
    layers = (nn.Conv2d(3, 56, 5, 1, 2), nn.ReLU(), nn.Conv2d(56, 24, 3, 1, 1), nn.ReLU(), nn.Conv2d(24, 12, 3, 1, 1))
    return nn.Sequential(*layers, nn.PixelShuffle(2)), torch.randn(1, 3, 135, 240)


def convnext() -> Workload:
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[80, 160], depths=[2, 2])
    return transformers.ConvNextModel(config), torch.randn(1, 3, 288, 288)


def long_encoder() -> Workload:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 2}
    return transformers.ElectraModel(transformers.ElectraConfig(**sizes)), torch.randint(30_000, (1, 500))


WORKLOADS = (perceptron, few_rows, upscaler, convnext, long_encoder)


def gains(folder: Path, budget_s: float) -> bool:
    rows, ratios, is_met = [["workload", "tuned over default", "sites", "seconds", "second tank"]], [], True
    for make in WORKLOADS:
        torch.manual_seed(0)
        (model, x), first, start = make(), folder / make.__name__, time.monotonic()
        tuned = runner.tune(model.eval(), x, budget=budget_s, cache_dir=first)
        spent_s = time.monotonic() - start
        default = runner.compile(model, x, cache_dir=first, disable_inductor_tuning_flags=True)
        calls = {
            "tuned": engines.public_call(unwrap(tuned), [x.numpy()]),
            "usual": engines.public_call(unwrap(default), [x.numpy()]),
        }
        gain = Speedup.of(*timer.time_interleaved(calls, timer.TimingPlan(5, 400, budget_s=20)).values())
        pulled, compiles = on_a_second_machine(model, x, first)
        shared = f"{compiles} compiles" + ", and other schedules" * (pulled.recipe != tuned.recipe)
        rows.append([make.__name__, str(gain), str(len(tuned.recipe.tuning)), f"{spent_s:.0f}", shared])
        print(*rows[-1], *(f"\n  {describe_config(own.choice)}" for own in tuned.recipe.tuning), file=sys.stderr)
        ratios.append(gain.ratio)
        is_met &= (gain.ratio >= 1 or gain.is_even) and spent_s <= 1.1 * budget_s and shared == "0 compiles"
    print(f"{table(rows)}\ngeometric mean: {statistics.geometric_mean(ratios):.3f}x (target 1.05)\n", flush=True)
    return is_met and statistics.geometric_mean(ratios) >= 1.05


def on_a_second_machine(model: nn.Module, x: torch.Tensor, first: Path) -> tuple[runner.CompiledModel, int]:
    key, remote = str(first / "signer"), str(first / "remote")
    tank.Tank(first).keygen(key)
    tank.Tank(first, signing_key=key).push(remote)
    with mock.patch.object(iree_compile, "compile_module", wraps=iree_compile.compile_module) as compiles:
        pulled = runner.compile(model, x, cache_dir=first / "second", tank_url=remote, trust_remote=True)
    return pulled, compiles.call_count


def search(folder: Path, budget_s: float) -> bool:
    rows, is_met = [["workload", "kernel", "share", "schedules", "slowest", "best", "trials", "found"]], True
    for make in WORKLOADS:
        torch.manual_seed(0)
        model, x = make()
        job = job_for(model.eval(), Arguments((x,)), options_from_keywords({"cache_dir": folder}))
        hottest = next(
            spot for spot in tasks.of(TrialBuilder(job, compile_model(job), folder)) if spot.kind == "kernel"
        )
        cells, is_near = sweep(hottest)
        rows.append([make.__name__, hottest.name, f"{hottest.share:.0%}", *cells])
        print(*rows[-1], file=sys.stderr)
        is_met &= is_near
    print(table(rows), flush=True)
    return is_met


def sweep(spot: TuningTask) -> tuple[list[str], bool]:
    """Figures over the default, and whether a search from the slowest schedule comes within 3% of the best."""
    distinct = [choice for choice in spot.search.choices if spot.twin_of(choice) == choice]
    swept = timed(spot, distinct, _HEAT_S)
    ranked = sorted(swept, key=lambda choice: -swept[choice])
    trials = len(distinct) // 4 - _IN_A_RUN_OFF
    leaders = searched(spot, ranked[-1], swept[ranked[-1]], trials)[:_IN_A_RUN_OFF] or ranked[-1:]
    # The best of many timings is too good to be true. So one run-off chooses each side's, and another compares them.
    best, found = (
        max(timed(spot, side, _RUN_OFF_S).items(), key=lambda pair: pair[1])[0] for side in (ranked[:6], leaders)
    )
    final = timed(spot, [*{best, found}], 3 * _RUN_OFF_S)
    print(f"best: {describe_config(best)}\nfound: {describe_config(found)}", file=sys.stderr)
    slowest, top, own = (f"{gain:.2f}x" for gain in (swept[ranked[-1]], final[best], final[found]))
    return [str(len(distinct)), slowest, top, str(len(distinct) // 4), own], final[found] >= 0.97 * max(1, final[best])


def searched(spot: TuningTask, start: KernelConfig, start_gain: float, trials: int) -> list[KernelConfig]:
    """The leaders of a search that takes `start` for the default, and knows nothing of the real one's time."""
    own, poor, known = spot.search.knobs, Knobs(), dict[KernelConfig, float | None]()
    for name, setting in own.settings(start).items():
        poor(name, setting, own.offered[name])  # type: ignore[type-var]
    poor.cost = own.cost
    searcher = Search(poor)
    real = functools.cache(lambda choice: spot.twin_of(own.choice(poor.settings(choice))))
    times = {start: start_gain}
    while len(times) <= trials and (proposals := searcher.proposals(known, 1)):
        if real(choice := proposals[0][0]) not in times:
            times |= timed(spot, [real(choice)], _HEAT_S)
        known[choice] = times[real(choice)] / start_gain
    return list(dict.fromkeys(map(real, searcher.leaders(known))))


def timed(spot: TuningTask, choices: Sequence[KernelConfig], seconds: float) -> dict[KernelConfig, float]:
    found = {}
    for position, outcome in Local().run([spot.trial(choice, seconds) for choice in choices]):
        if not outcome.gain:
            sys.exit(f"{describe_config(choices[position])}: {outcome.kind}, {outcome.detail}")
        found[choices[position]] = outcome.gain.ratio
    return found


def main() -> int:
    parts: dict[str, Callable[[Path, float], Any]] = {part.__name__: part for part in (gains, search)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--budget", type=float, default=300)
    args, outcomes = parser.parse_args(), []
    print(cpu.host_name())
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(parts[name](Path(folder), args.budget))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
