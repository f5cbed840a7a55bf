"""Each lower precision on the CPU beside our own float32, and int8 beside ONNX Runtime's.

    .venv/bin/python scripts/precisions.py [MODEL...]

Exits 1 if 16 bits are slower than float32 or keep over 55% of its weights' bytes, or if int8 is under 1.4 times as
fast as float32, or slower or further from the original than ONNX Runtime's.
"""

from __future__ import annotations

import sys

import runner
from runner.measure import engines, timer
from runner.measure.records import Speedup
from runner.report.text import table
from runner.runtime.artifact import WEIGHTS
from runner.targets import cpu
from runner.verify.compare import compare

_DTYPES = ("float32", "bfloat16", "float16", "int8")


def measure(name: str, rows: list[list[str]]) -> bool:
    models = {dtype: runner.compile(name, dtype=dtype) for dtype in _DTYPES}
    inputs, is_met = models["float32"]._loaded.artifact.example(), True
    calls = {dtype: engines.public_call(model, inputs) for dtype, model in models.items()}
    rounds = timer.time_interleaved(calls, timer.Plan(5, 100, budget_s=40))
    sizes = {dtype: model._loaded.artifact.path(WEIGHTS).stat().st_size for dtype, model in models.items()}
    results = {dtype: model._loaded.run(inputs)[0] for dtype, model in models.items()}
    for dtype in _DTYPES[1:]:
        gain, share = Speedup.of(rounds[dtype], rounds["float32"]), sizes[dtype] / sizes["float32"]
        error = compare(dtype, results[dtype], results["float32"]).relative_error
        rows.append([name, dtype, str(gain), f"{share:.0%}", f"{error:.1e}", "", ""])
        is_met &= gain.ratio >= 1.4 if dtype == "int8" else (gain.ratio >= 1 or gain.is_even) and share <= 0.55
    ours, peer = runner.benchmark(name, dtype="int8", against=["onnxruntime"]).engines
    if not (peer.speedup and peer.relative_error and ours.relative_error):
        sys.exit(f"ONNX Runtime failed: {peer.failure}")
    rows[-1][-2:] = str(peer.speedup), f"{peer.relative_error:.1e}"
    return is_met and (peer.speedup.ratio >= 1 or peer.speedup.is_even) and ours.relative_error <= peer.relative_error


def main() -> int:
    rows = [["model", "dtype", "over float32", "weights", "error", "over ONNX Runtime's", "its error"]]
    outcomes = [measure(name, rows) for name in sys.argv[1:] or ("bert-base-uncased", "resnet-50")]
    print(f"{cpu.host_name()}\n{table(rows)}")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
