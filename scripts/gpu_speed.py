"""Speed on a GPU, beside its peers in one run. The models have random weights, so it needs no network.

    python scripts/gpu_speed.py [cuda] [matmul] [vulkan] [--models NAME,...] [--batch-sizes 1,32]

Each line is printed as it is measured. Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import runner

_MODELS = {"cuda": "bert-base-uncased,resnet-50", "vulkan": "minilm-l6,bert-base-uncased,resnet-50,vit-base"}
_SIDE = 4096


@dataclass(frozen=True)
class Figure:
    name: str
    shown: str
    is_met: bool | None
    """None where there is no target, or nothing to hold it to."""


def over(result: runner.Benchmark, peer: str, target: float | None) -> Figure:
    ours, theirs = result.engine(), result.engine(peer)
    name = f"{result.model}, batch {result.batch_size}, {result.dtype}, {result.recipe}, over {theirs.label}"
    if not (ours.timing and theirs.timing and theirs.speedup):
        return Figure(name, f"failed: {theirs.failure}", None)
    shown = f"{ours.timing.median_ms:.3f} and {theirs.timing.median_ms:.3f} ms, {theirs.speedup}"
    is_met = None if target is None else theirs.speedup.ratio >= target and not theirs.device
    return Figure(name, shown + ", and the peer is wrong" * (theirs.correct is False), is_met)


def cuda(args: argparse.Namespace) -> Iterator[Figure]:
    for name in (args.models or _MODELS["cuda"]).split(","):
        for size in map(int, args.batch_sizes.split(",")):
            settings: dict[str, Any] = {"device": "cuda", "dtype": "float16", "batch_size": size}
            result = runner.benchmark(name, against=("eager", "inductor"), random_weights=True, **settings)
            yield over(result, "eager", 2 if size == 1 else None)
            yield over(result, "inductor", 0.8)
            ours, eager = (result.engine(engine).device_memory_mb for engine in ("tankrun", "eager"))
            if ours is not None and eager:
                yield Figure("  device memory, and eager's", f"{ours:.0f} and {eager:.0f} MB", ours <= 1.2 * eager)


def matmul(args: argparse.Namespace) -> Iterator[Figure]:
    layer, x = torch.nn.Linear(_SIDE, _SIDE, bias=False).half(), torch.randn(_SIDE, _SIDE).half()
    yield over(runner.benchmark(layer, x, device="cuda"), "eager", 0.85)


def vulkan(args: argparse.Namespace) -> Iterator[Figure]:
    for name in (args.models or _MODELS["vulkan"]).split(","):
        yield over(runner.benchmark(name, against=("iree",), device="vulkan", random_weights=True), "iree", 2)


def main() -> int:
    parts = {part.__name__: part for part in (cuda, matmul, vulkan)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--models")
    parser.add_argument("--batch-sizes", default="1,32")
    args, status = parser.parse_args(), 0
    for name in args.parts:
        try:
            for figure in parts[name](args):
                print(f"{figure.name}: {figure.shown}{'  MISSED' * (figure.is_met is False)}", flush=True)
                status |= figure.is_met is False
        except runner.RunnerError as error:
            print(f"{name}: {error}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
