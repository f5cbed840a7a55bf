"""Times one compiled model that many threads call, beside ONNX Runtime, and the memory of many processes that load it.

    .venv/bin/python scripts/serving.py

The model is MiniLM in float32, and each call takes one real sentence that is already tokenized. Exits 1 if the
throughput with as many callers as cores is under 1.15x ONNX Runtime's at its best thread setting.
"""

from __future__ import annotations

import functools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import text_peers
import transformers

import runner
from runner.core.interface.arrays import Array
from runner.core.targets import cpu
from runner.perf.bench import timer
from runner.perf.bench.results import OURS, Speedup, Timing
from runner.perf.report.text import table
from runner.runtime.cores import usable_cores

CORES, PROCESSES = usable_cores(), 4
LOAD_AND_WAIT = """
import sys, numpy as np, runner
model = runner.load(sys.argv[1], mmap=sys.argv[2])
ids = np.arange(1000, 1016)[None]
model(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
print(flush=True)
sys.stdin.read()
"""

Batch = dict[str, Array]


def throughput(engines: Mapping[str, text_peers.Encoder], queries: Sequence[Batch], callers: int) -> float:
    """Prints each engine's calls per second, and returns tankrun's speed-up over the fastest other."""
    with ThreadPoolExecutor(callers) as pool:

        def serve(engine: text_peers.Encoder) -> list[Array]:
            return list(pool.map(engine, queries))

        calls = {name: functools.partial(serve, engine) for name, engine in engines.items()}
        alone = [engines[OURS](query) for query in queries]
        for name, call in calls.items():
            for result, expected in zip(call(), alone, strict=True):
                np.testing.assert_allclose(result, expected, rtol=0, atol=0 if name == OURS else 1e-4, err_msg=name)
        rounds = timer.time_interleaved(calls, timer.TimingPlan(warmup=0, iterations=9))
    speedups = {name: Speedup.of(rounds[OURS], samples) for name, samples in rounds.items() if name != OURS}
    rates = {name: 1000 * len(queries) / Timing.of(samples).median_ms for name, samples in rounds.items()}
    rows = [(name, f"{rate:.0f}", str(speedups.get(name, ""))) for name, rate in rates.items()]
    print(table([(f"callers: {callers}", "calls/s", "tankrun's speed-up"), *rows]), end="\n\n", flush=True)
    return min(speedup.ratio for speedup in speedups.values())


def behind_a_batch(engine: text_peers.Encoder, query: Batch, batch: Batch) -> tuple[str, str]:
    """Returns the median and the longest time of a short query, while another thread keeps running a large batch."""
    times = []
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(lambda: [engine(batch) for _ in range(4)])
        while not busy.done():
            time.sleep(0.03)
            start = time.perf_counter()
            engine(query)
            times.append(1000 * (time.perf_counter() - start))
    return f"{np.median(times):.1f}", f"{max(times):.1f}"


def memory_mb(bundle: Path, mmap: bool) -> str:
    """Returns the proportional set size of several processes together, which counts a shared page once."""
    command = [sys.executable, "-c", LOAD_AND_WAIT, str(bundle), str(mmap)]
    children = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(PROCESSES)]
    assert all(child.stdout and child.stdout.readline() for child in children)
    reports = "".join(Path(f"/proc/{child.pid}/smaps_rollup").read_text() for child in children)
    for child in children:
        child.communicate()
    return str(sum(map(int, re.findall(r"^Pss: +(\d+)", reports, re.MULTILINE))) // 1024)


def main(folder: Path) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_peers.MINILM)
    tokenize: Callable[..., Any] = functools.partial(tokenizer, return_tensors="np", padding=True, truncation=True)
    queries = [dict(tokenize(sentence)) for sentence in text_peers.sentences(128)]
    model = runner.compile(transformers.AutoModel.from_pretrained(text_peers.MINILM), kwargs=queries[0], dynamic=True)
    engines: dict[str, text_peers.Encoder] = {OURS: lambda inputs: model(**inputs).last_hidden_state}
    fused = text_peers.onnx_files(folder)["fused"]
    for threads in sorted({1, max(1, CORES // 2), CORES}):
        engines[f"ONNX Runtime, {threads} threads a call"] = text_peers.onnx_runtime(fused, threads, spins=False)

    throughput(engines, queries, 1)
    speedup = throughput(engines, queries, CORES)
    batch = dict(tokenize([" ".join(text_peers.sentences(20))] * 32, max_length=128))
    query = dict(tokenize("How do I reverse a list in Python?"))
    rows = [(name, *behind_a_batch(engine, query, batch)) for name, engine in engines.items()]
    print(table([("a short query behind 32 x 128 tokens", "median ms", "longest ms"), *rows]), end="\n\n")
    model.save(bundle := folder / "model.tankrun")
    sizes = [(f"mmap={mmap}", memory_mb(bundle, mmap)) for mmap in (False, True)]
    print(table([(f"{PROCESSES} processes", "MB together"), *sizes]))
    return speedup >= 1.15


if __name__ == "__main__":
    print(f"{cpu.host_name()}, {CORES} cores")
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not main(Path(name)))
