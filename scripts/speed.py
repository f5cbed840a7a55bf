"""The five headline models beside PyTorch eager: float32, batch 1, 128 tokens or 224 pixels, all cores.

    .venv/bin/python scripts/speed.py [MODEL ...] [--against eager,onnxruntime]

Exits 1 if a model is slower than eager or further than 1e-4 from it, or if the mean speed-up is under 1.1x.
"""

from __future__ import annotations

import argparse
import statistics
import sys

import runner
from runner.report.text import table

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "distilbert/distilgpt2",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--against", default="eager")
    args = parser.parse_args()
    peers = list(dict.fromkeys(["eager", *args.against.split(",")]))

    rows = [["model", "error", "tankrun ms", *(f"{peer} {what}" for peer in peers for what in ("ms", "speed-up"))]]
    ratios, errors = [], []
    for name in args.models:
        result = runner.benchmark(name, against=peers)
        ours, eager = result.engine(), result.engine("eager")
        assert ours.timing and ours.relative_error is not None and eager.speedup, eager.failure
        rows.append([name, f"{ours.relative_error:.1e}", f"{ours.timing.median_ms:.1f}"])
        for peer in map(result.engine, peers):
            rows[-1] += [f"{peer.timing.median_ms:.1f}", str(peer.speedup)] if peer.timing else ["failed", ""]
        ratios.append(eager.speedup.ratio)
        errors.append(ours.relative_error)

    mean = statistics.geometric_mean(ratios)
    print(f"{result.processor}, {result.threads} threads\n{table(rows)}\ngeometric mean over eager: {mean:.2f}x")
    return int(min(ratios) < 1 or mean < 1.1 or max(errors) >= 1e-4)


if __name__ == "__main__":
    sys.exit(main())
