"""Measures what tankrun costs besides the model's arithmetic: start-up, build time, memory and a call's overhead.

    .venv/bin/python scripts/footprint.py

It needs Linux, since memory is read from /proc. Exits 1 if a figure is over its limit.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import family
import torch
import transformers

import runner
from runner.perf.bench import timer
from runner.perf.report.text import table

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
MB = 10**6

# This runs the command in a process where importing torch or touching the network is an error.
_ISOLATED = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo") or (event == "import" and arguments[0] == "torch"):
        raise SystemExit(f"{event}: {arguments[0]}")
sys.addaudithook(refuse)
from runner.cli.main import main
sys.exit(main())
"""


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    limit: float
    unit: str


def cached_run(cache: Path) -> Iterator[Figure]:
    tankrun("compile", MINILM, "--cache-dir", cache)
    command = [sys.executable, "-P", "-c", _ISOLATED, "run", MINILM, "--cache-dir", str(cache)]
    plan = timer.TimingPlan(warmup=1, iterations=10)
    rounds = timer.time_interleaved({"run": lambda: subprocess.run(command, check=True, capture_output=True)}, plan)
    yield Figure("tankrun run of a cached MiniLM, whole process", median(rounds["run"]), 1, "s")


def cold_build(cache: Path) -> Iterator[Figure]:
    model = transformers.AutoModelForMaskedLM.from_pretrained(BERT)  # The download is not part of the build.
    weights_mb = sum(weight.nbytes for weight in model.parameters()) / MB
    del model
    seconds, peak_mb = tankrun("compile", BERT, "--cache-dir", cache)
    yield Figure("cold build of BERT-base", seconds, 60, "s")
    yield Figure(f"its peak memory ({weights_mb:.0f} MB of weights)", peak_mb, 3 * weights_mb + 1000, "MB")
    tankrun("compile", BERT, "--cache-dir", cache, "-o", cache / "bert.tankrun")
    _, peak_mb = tankrun("run", cache / "bert.tankrun")
    yield Figure("peak memory of tankrun run on its bundle", peak_mb, 1.2 * weights_mb + 150, "MB")


def overhead(cache: Path) -> Iterator[Figure]:
    x = torch.ones(4)
    model, array = runner.compile(lambda x: x + 1, (x,), cache_dir=cache), x.numpy()
    calls = {"torch": lambda: model(x), "NumPy": lambda: model(array)}
    for kind, rounds in timer.time_interleaved(calls, timer.TimingPlan(warmup=1000, iterations=20_000)).items():
        yield Figure(f"a call of x + 1, {kind} in and out", median(rounds) * 1e6, 50, "us")


def median(rounds: timer.Rounds) -> float:
    return statistics.median(sample for samples in rounds for sample in samples)


def tankrun(*arguments: str | Path) -> tuple[float, float]:
    """Runs the command. Returns its seconds, and the most MB that it and its children held at once."""
    start = time.perf_counter()
    with subprocess.Popen([Path(sys.executable).with_name("tankrun"), *arguments], stdout=subprocess.DEVNULL) as child:
        peak = family.peak(child.pid, lambda: child.poll() is None)
    if child.returncode:
        sys.exit(f"tankrun {arguments[0]} failed")
    return time.perf_counter() - start, peak / MB


def main() -> int:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    with tempfile.TemporaryDirectory() as cache:
        figures = [figure for measure in (overhead, cached_run, cold_build) for figure in measure(Path(cache))]
    rows = [(item.name, f"{item.value:.4g} {item.unit}", f"{item.limit:.4g} {item.unit}") for item in figures]
    print(table([("", "measured", "limit"), *rows]))
    return int(any(item.value >= item.limit for item in figures))


if __name__ == "__main__":
    sys.exit(main())
