"""Checks that many calls from several threads, and many loads, give identical answers and leak no memory.

    .venv/bin/python scripts/soak.py [--device DEVICE] [--calls 100000] [--loads 200]

The model is a small BERT with dynamic sizes. Memory is read after each tenth of the work. Exits 1 if an answer differs
by a bit, or if the last five tenths add more than 4 MB.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

import runner
from runner.perf.bench import memory

_THREADS, _TENTHS, _MOST_GROWTH = 4, 10, 4e6
_SIZES = ((1, 7), (2, 16), (3, 5), (1, 40))


def soak(name: str, tenth: Callable[[], int]) -> bool:
    """Tells whether answers and memory stay the same. `tenth` does a tenth of the work and counts wrong answers."""
    wrong, sizes = 0, []
    for _ in range(_TENTHS):
        wrong += tenth()
        sizes.append(memory.resident_after_gc() or 0)
    growth = sizes[-1] - sizes[_TENTHS // 2 - 1]
    print(f"{name}: {wrong} answers differ; MB after each tenth: {' '.join(f'{size / 1e6:.1f}' for size in sizes)}")
    return not wrong and growth <= _MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu-task")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--loads", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
    inputs = [torch.randint(config.vocab_size, size).numpy() for size in _SIZES]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_THREADS) as pool:
        settings, bundle = {"device": args.device, "cache_dir": folder}, Path(folder, "soak.tankrun")
        original = transformers.BertModel(config).eval()
        runner.compile(original, torch.from_numpy(inputs[1]), dynamic=True, **settings).save(bundle)
        shared = runner.load(bundle, **settings)
        expected = [shared(x)["last_hidden_state"].copy() for x in inputs]

        def differs(model: runner.CompiledModel, number: int) -> bool:
            case = number % len(inputs)
            return not np.array_equal(model(inputs[case])["last_hidden_state"], expected[case])

        def calls(thread: int) -> int:
            return sum(differs(shared, thread + n) for n in range(args.calls // _THREADS // _TENTHS))

        def loads() -> int:
            return sum(differs(runner.load(bundle, **settings), n) for n in range(args.loads // _TENTHS))

        is_sound = soak(f"{args.calls} calls from {_THREADS} threads", lambda: sum(pool.map(calls, range(_THREADS))))
        return int(not (soak(f"{args.loads} loads", loads) and is_sound))


if __name__ == "__main__":
    sys.exit(main())
