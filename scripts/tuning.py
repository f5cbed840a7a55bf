"""Measures how much the tuner gains, and how quickly its search converges. Each part starts with an empty tank.

    .venv/bin/python scripts/tuning.py [limits] [gains] [search] [--budget SECONDS] [--models NAMES] [--keep FOLDER]

`limits` tunes four real models for a relative error of 0.02, and times each beside our float32, beside OpenVINO, and
beside NNCF's int8. The part `nncf` runs NNCF's accuracy-aware search, which is slow. With --keep, the results of both
searches stay in a folder, and `limits` then times NNCF's too.

`gains` tunes the kernels of five workloads that the heuristics were not written for, times each against its untuned
build, and has a second tank pull the result. `search` times every config of each workload's hottest kernel, and then
searches from the slowest with a quarter as many trials. The exit status is 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import error_limits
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
from runner.tuning.trials import LocalRunner

_MEASURE_S, _REMEASURE_S = 0.25, 2.0
_REMEASURED_CONFIGS = 2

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
            "default": engines.public_call(unwrap(default), [x.numpy()]),
        }
        gain = Speedup.of(*timer.time_interleaved(calls, timer.TimingPlan(5, 400, budget_s=20)).values())
        pulled, compiles = on_a_second_machine(model, x, first)
        shared = f"{compiles} compiles" + ", and other configs" * (pulled.recipe != tuned.recipe)
        rows.append([make.__name__, str(gain), str(len(tuned.recipe.tuning)), f"{spent_s:.0f}", shared])
        print(*rows[-1], *(f"\n  {describe_config(site.choice)}" for site in tuned.recipe.tuning), file=sys.stderr)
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


def search(folder: Path) -> bool:
    rows, is_met = [["workload", "kernel", "share", "configs", "slowest", "best", "trials", "found"]], True
    for make in WORKLOADS:
        torch.manual_seed(0)
        model, x = make()
        job = job_for(model.eval(), Arguments((x,)), options_from_keywords({"cache_dir": folder}))
        builder = TrialBuilder(job, compile_model(job), folder)
        hottest = next(task for task in tasks.extract(builder) if task.kind == "kernel")
        cells, is_near = sweep(hottest)
        rows.append([make.__name__, hottest.name, f"{hottest.share:.0%}", *cells])
        print(*rows[-1], file=sys.stderr)
        is_met &= is_near
    print(table(rows), flush=True)
    return is_met


def sweep(task: TuningTask) -> tuple[list[str], bool]:
    """Returns the task's table cells, and whether a search from the slowest config comes within 3% of the best."""
    distinct = [config for config in task.search.configs if task.canonical(config) == config]
    swept = measure(task, distinct, _MEASURE_S)
    ranked = sorted(swept, key=lambda config: -swept[config])
    trials = len(distinct) // 4 - _REMEASURED_CONFIGS
    top = search_from(task, ranked[-1], swept[ranked[-1]], trials)[:_REMEASURED_CONFIGS] or ranked[-1:]
    # The best of many noisy timings is optimistic. A second timing picks each side's best, and a third compares them.
    best, found = (
        max(measure(task, side, _REMEASURE_S).items(), key=lambda pair: pair[1])[0] for side in (ranked[:6], top)
    )
    final = measure(task, [*{best, found}], 3 * _REMEASURE_S)
    print(f"best: {describe_config(best)}\nfound: {describe_config(found)}", file=sys.stderr)
    slowest, best_gain, found_gain = (f"{gain:.2f}x" for gain in (swept[ranked[-1]], final[best], final[found]))
    cells = [str(len(distinct)), slowest, best_gain, str(len(distinct) // 4), found_gain]
    return cells, final[found] >= 0.97 * max(1, final[best])


def search_from(task: TuningTask, start: KernelConfig, start_gain: float, trials: int) -> list[KernelConfig]:
    """Returns the best configs of a search that treats `start` as the default, and is not told the real one's time."""
    knobs, slow_knobs, known = task.search.knobs, Knobs(), dict[KernelConfig, float | None]()
    for name, setting in knobs.settings(start).items():
        slow_knobs(name, setting, knobs.offered[name])  # type: ignore[type-var]
    slow_knobs.cost = knobs.cost
    searcher, measured = Search(slow_knobs), {start: start_gain}
    real = functools.cache(lambda config: task.canonical(knobs.config(slow_knobs.settings(config))))
    while len(measured) <= trials and (proposals := searcher.proposals(known, 1)):
        if real(config := proposals[0][0]) not in measured:
            measured |= measure(task, [real(config)], _MEASURE_S)
        known[config] = measured[real(config)] / start_gain
    return list(dict.fromkeys(map(real, searcher.ranking(known))))


def measure(task: TuningTask, configs: Sequence[KernelConfig], seconds: float) -> dict[KernelConfig, float]:
    speedups = {}
    for position, outcome in LocalRunner().run([task.trial(config, seconds) for config in configs]):
        if not outcome.gain:
            sys.exit(f"{describe_config(configs[position])}: {outcome.kind}, {outcome.detail}")
        speedups[configs[position]] = outcome.gain.ratio
    return speedups


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["limits", "gains", "search"])
    parser.add_argument("--budget", type=float, default=300, help="for each workload of `gains`")
    parser.add_argument("--models", type=lambda text: text.split(","), default=error_limits.MODELS)
    parser.add_argument("--keep", type=Path)
    args, outcomes = parser.parse_args(), []
    parts = {
        "limits": lambda folder: error_limits.limits(args.keep or folder, args.models),
        "nncf": lambda folder: error_limits.accuracy_aware_models(args.keep or folder, args.models),
        "gains": lambda folder: gains(folder, args.budget),
        "search": search,
    }
    print(cpu.host_name())
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(parts[name](Path(folder)))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
