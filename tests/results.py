"""Makes benchmarks from given times, for tests of the code that only reads them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from runner.perf.bench.machine import Machine, Noise
from runner.perf.bench.results import Benchmark, Engine, Speedup, Timing

MACHINE = Machine("Zen", 2, 8, "Linux", {"torch": "2.13.0"})


def steady(milliseconds, rounds=20):
    return (milliseconds / 1e3 * np.random.default_rng(0).lognormal(0, 0.002, (rounds, 5))).tolist()


def benchmark(ours=None, eager=None, **changes):
    ours = ours or steady(2.5)
    engines = [Engine("tankrun", Timing.of(ours), relative_error=1e-7, correct=True)]
    if eager:
        engines.append(Engine("eager", Timing.of(eager), Speedup.of(ours, eager), 0.0, correct=True))
    result = Benchmark(
        model="net", signature="(x)", dtype="float32", recipe="fused", cache="hit", verified=True, reason=None,
        processor="Zen", threads=2, engines=tuple(engines), device="cpu", inputs=("x: float32[1, 8]",), batch_size=1,
        dynamic=False, framework="torch", parameters=316, tags=(), datetime="2026-01-01T00:00:00+00:00",
        machine=MACHINE, noise=Noise(0.0, None, None), ablation=(),
    )  # fmt: skip
    return replace(result, **changes)


def saved(name, result):
    Path(name).write_text(json.dumps(result.to_json(), indent=2))
    return name
