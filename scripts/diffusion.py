"""Times a few full-width blocks of FLUX.1's transformer, with random weights, beside eager PyTorch.

    .venv/bin/python scripts/diffusion.py [--device cuda] [--pixels 512] [--blocks 1,2]

It is float32 on the CPU and bfloat16 on cuda. Exits 1 if it is under 1.0x eager on the CPU or 1.2x on cuda, or if
building it holds more than one more copy of its weights, beyond what eager's own call takes.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import diffusers
import family
import torch

import runner
from runner.perf.bench import memory
from runner.perf.report import timings

_PROMPT_TOKENS, _PIXELS_A_TOKEN = 256, 16


def example(model: diffusers.FluxTransformer2DModel, pixels: int) -> dict[str, torch.Tensor]:
    side, config = pixels // _PIXELS_A_TOKEN, model.config
    inputs = {
        "hidden_states": torch.randn(1, side * side, config.in_channels),
        "encoder_hidden_states": torch.randn(1, _PROMPT_TOKENS, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.75]),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, side, side))),
        "txt_ids": torch.zeros(_PROMPT_TOKENS, 3),
    }
    return {name: tensor.to(model.dtype) for name, tensor in inputs.items()}


def held_by(work: Callable[[], object]) -> int:
    """Returns the most bytes that the work adds to this process and its children."""
    before, _ = memory.resident_after_gc() or 0, memory.Peak()
    with ThreadPoolExecutor(1) as pool:
        done = threading.Event()
        peak = pool.submit(family.peak, os.getpid(), lambda: not done.is_set())
        try:
            work()
        finally:
            done.set()
    return peak.result() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--pixels", type=int, default=512)
    parser.add_argument("--blocks", default="1,2", help="with two streams, and with one; FLUX.1 has 19,38")
    parser.add_argument("--dtype", help="such as float8")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    double, single = map(int, args.blocks.split(","))
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(num_layers=double, num_single_layers=single).eval()
    model = model.bfloat16() if args.device == "cuda" else model
    inputs, weights = example(model, args.pixels), sum(weight.nbytes for weight in model.parameters())
    with tempfile.TemporaryDirectory() as cache:
        settings = {"kwargs": inputs, "device": args.device, "dtype": args.dtype, "cache_dir": cache}
        runner.compile(torch.nn.Linear(8, 8), torch.ones(8), cache_dir=cache)  # This imports what builds need.
        working = held_by(torch.no_grad()(lambda: model(**inputs)))
        held = held_by(lambda: runner.compile(model, **settings))
        result = runner.benchmark(model, num_warmup_iterations=1, num_iterations=args.rounds, **settings)
    print(timings.benchmark(result))
    print(f"\nweights {weights / 1e6:.0f} MB, eager's call {working / 1e6:.0f} MB, the build {held / 1e6:.0f} MB")
    speedup = result.engine("eager").speedup
    return int(not speedup or speedup.ratio < (1.2 if args.device == "cuda" else 1) or held > weights + working)


if __name__ == "__main__":
    sys.exit(main())
