"""Times a compiled SentenceTransformer beside other back ends, and a compiled pipeline beside the original.

    .venv/bin/python scripts/dropin.py [encode] [pipeline]

Each sample is one pass over the same real sentences, with their tokenizing, in float32 on all cores. Exits 1 if
`encode` is under 1.3x the fastest other back end, or the pipeline is under 2.2x eager.
"""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import text_peers
import transformers
from sentence_transformers import SentenceTransformer

import runner
from runner.core.targets import cpu
from runner.perf.bench import timer
from runner.perf.bench.results import OURS, Speedup, Timing
from runner.perf.report.text import table
from runner.runtime.cores import usable_cores

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = text_peers.sentences(256)
PLAN = timer.TimingPlan(warmup=0, iterations=7)


def encoders(folder: Path) -> dict[str, Any]:
    model, files, threads = (
        SentenceTransformer(text_peers.MINILM, device="cpu"),
        text_peers.onnx_files(folder),
        usable_cores(),
    )
    engines = {
        "ONNX Runtime, as exported": text_peers.onnx_runtime(files["as exported"], threads),
        "ONNX Runtime, fused": text_peers.onnx_runtime(files["fused"], threads),
        "ONNX Runtime, fused, no spinning": text_peers.onnx_runtime(files["fused"], threads, spins=False),
        "OpenVINO": text_peers.openvino(files["as exported"], threads),
    }
    others = {name: text_peers.with_back_end(model, engine) for name, engine in engines.items()}
    return {OURS: runner.compile(model), **others}


def one_by_one(model: Any) -> list[Any]:
    return [model.encode(sentence) for sentence in SENTENCES]


def scores(pipeline: Any) -> list[float]:
    results = pipeline(SENTENCES, batch_size=32)
    return [item["score"] if item["label"] == "POSITIVE" else 1 - item["score"] for item in results]


def compare(title: str, task: Callable[[Any], Any], models: Mapping[str, Any], target: float) -> bool:
    """Prints the times, once every engine has given the same answer. Returns whether tankrun meets the target."""
    calls = {name: functools.partial(task, model) for name, model in models.items()}
    results = {name: call() for name, call in calls.items()}
    for name, result in results.items():
        np.testing.assert_allclose(result, results[OURS], atol=1e-4, err_msg=name)
    rounds = timer.time_interleaved(calls, PLAN)
    speedups = {name: Speedup.of(rounds[OURS], samples) for name, samples in rounds.items() if name != OURS}
    rates = {name: 1000 * len(SENTENCES) / Timing.of(samples).median_ms for name, samples in rounds.items()}
    rows = [(name, f"{rate:.0f}", str(speedups.get(name, ""))) for name, rate in rates.items()]
    print(table([(title, "sentences/s", "tankrun's speed-up"), *rows]), end="\n\n", flush=True)
    return min(speedup.ratio for speedup in speedups.values()) >= target


def run(parts: list[str]) -> Iterator[bool]:
    if "encode" in parts:
        with tempfile.TemporaryDirectory() as folder:
            models = encoders(Path(folder))
        yield compare("encode, one sentence a call", one_by_one, models, 1.3)
        yield compare("encode, batch 32", lambda model: model.encode(SENTENCES, batch_size=32), models, 1.3)
    if "pipeline" in parts:
        pipeline = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")
        yield compare("pipeline, batch 32, unsorted", scores, {OURS: runner.compile(pipeline), "eager": pipeline}, 2.2)


if __name__ == "__main__":
    print(f"{cpu.host_name()}, {usable_cores()} cores")
    sys.exit(not all([*run(sys.argv[1:] or ["encode", "pipeline"])]))
