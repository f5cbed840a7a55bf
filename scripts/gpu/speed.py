"""Times models beside their peers. The jobs build side by side, and each is timed while the others wait."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any
from unittest import mock

import scaling
import torch

import runner
from gpu import models
from gpu.context import Context
from runner.perf.bench import driver, timer
from runner.perf.bench.results import Speedup, Timing
from runner.runtime import cores

Targets = Mapping[str, float | None]
"""Each peer maps to the speed-up over it that we aim for, if there is one."""


def cuda(context: Context, name: str, batch: int) -> None:
    model = models.build(name, small=context.small)
    inputs = models.example(model, min(batch, 2) if context.small else batch)
    _on_cuda(context, {"eager": None, "inductor": 1.0}, model, args=inputs, dtype="float16")


def matmul(context: Context) -> None:
    side = 64 if context.small else 4096
    layer, x = torch.nn.Linear(side, side, bias=False).half(), torch.randn(side, side).half()
    _on_cuda(context, {"eager": 0.9}, layer, args=x)


def flux(context: Context, dtype: str) -> None:
    import diffusers
    import diffusion

    tiny = {"num_attention_heads": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32} if context.small else {}
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1 if context.small else 2, **tiny)
    model = model.eval().to(getattr(torch, dtype))
    _on_cuda(context, {"eager": 1.2}, model, kwargs=diffusion.example(model, 32 if context.small else 512))


def vulkan(context: Context, name: str) -> None:
    model = models.build(name, small=context.small)
    _benchmark(context, {"iree": 2.0}, model, args=models.example(model), device="vulkan")


def cpu(context: Context, name: str, dtype: str) -> None:
    peers = {"float32": ("eager", "inductor", "onnxruntime"), "bfloat16": ("eager",), "int8": ("onnxruntime",)}
    model = models.build(name, small=context.small)
    _benchmark(context, dict.fromkeys(peers[dtype]), model, args=models.example(model), dtype=dtype)


def cpu_scaling(context: Context, name: str) -> None:
    model, most = models.build(name, small=context.small), cores.usable_cores()
    inputs, counts = models.example(model), sorted({most, *(2**n for n in range(most.bit_length()))})
    calls = {str(count): scaling.call_of(model, inputs, threads=count) for count in counts}
    rounds = timer.time_interleaved(calls, timer.TimingPlan(3, context.calls, budget_s=15))
    gains = ", ".join(f"{count}: {Speedup.of(own, rounds['1']).ratio:.2f}x" for count, own in rounds.items())
    context.report(f"{Timing.of(rounds['1']).median_ms:.1f} ms on one thread; by threads, {gains}", ok=None)


def cpu_limits(context: Context) -> None:
    for figure in scaling.limits():
        context.report(str(figure), ok=None if context.small else figure.is_met)


def report(context: Context, result: runner.Benchmark, targets: Targets) -> None:
    """Reports a benchmark. A peer must run, and no target is met against one that is wrong or on another device."""
    ours = result.engine()
    assert ours.timing
    text = f"`{result.recipe}` on {result.processor}: {ours.timing.median_ms:.3f} ms, error {ours.relative_error:.1e}"
    context.report(text + _memory(ours.device_memory_mb), ok=bool(ours.correct), benchmark=result.to_json())
    for name, target in targets.items():
        peer = result.engine(name)
        if not (peer.timing and peer.speedup):
            context.report(f"the peer {name} failed: {peer.failure}", ok=False)
            continue
        text = f"{peer.speedup} over {peer.label}, at {peer.timing.median_ms:.3f} ms{_memory(peer.device_memory_mb)}"
        if peer.correct is False:
            text += f", but its error of {peer.relative_error or math.nan:.1e} is beyond our bound"
        if target and not context.small:
            is_fair = peer.correct is not False and not peer.device
            context.report(f"{text} (target {target}x)", ok=is_fair and peer.speedup.ratio >= target)
        else:
            context.report(text, ok=None)


def _on_cuda(context: Context, targets: Targets, model: Any, **settings: Any) -> None:
    """Benchmarks on cuda. The peers are prepared alone too, since cuDNN and Inductor choose kernels by timing."""
    measure = driver.run

    def measure_alone(*arguments: Any) -> runner.Benchmark:
        with context.alone():
            torch.set_num_threads(cores.usable_cores())
            return measure(*arguments)

    with mock.patch.object(driver, "run", measure_alone):
        _benchmark(context, targets, model, device="cuda", **settings)


def _benchmark(context: Context, targets: Targets, model: Any, **settings: Any) -> None:
    settings |= {"num_iterations": 2, "num_warmup_iterations": 1} if context.small else {}
    report(context, runner.benchmark(model, against=list(targets), **settings), targets)


def _memory(megabytes: float | None) -> str:
    return "" if megabytes is None else f", {megabytes:.0f} MB"
