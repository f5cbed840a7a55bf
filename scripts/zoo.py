"""Builds published ONNX models with dynamic sizes, checks each at three sizes, and times it beside the peers.

    .venv/bin/python scripts/zoo.py [MODEL...] [--jobs N]

The models are listed in scripts/zoo_models.py, and are downloaded on first use. Every engine loads the same file once
and takes all sizes. Exits 1 if a target is missed. A model that the tank already has shows a build of 0 s.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from zoo_models import MODELS

import runner
from runner.api.models import compile_or_load
from runner.core.targets import cpu
from runner.errors import AssumptionError
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import peers, timer
from runner.perf.bench.results import Speedup
from runner.perf.report.text import table
from runner.runtime import cores
from runner.runtime.verify.comparator import Comparator
from runner.runtime.verify.results import EXAMPLE

_PEERS = ("ONNX Runtime", "OpenVINO")
_TIMEOUT_S, _MAX_BUILD_S, _SHARE_RIGHT, _MEAN_SPEEDUP = 900, 120, 0.9, 1.2

Row = dict[str, Any]


def build(name: str) -> Row:
    """Builds a model for its first size, and compares it with ONNX Runtime at each. Both get the same noise."""
    model = MODELS[name]
    calls = [model.inputs(*size) for size in model.sizes]
    built = compile_or_load(str(model.fetch()), Arguments(tuple(calls[0])), options_from_keywords({"dynamic": True}))
    assert built.job
    row: Row = {"recipe": built.model.recipe.name, "build_s": built.job.build_s, "errors": []}
    names = [spec.name for spec in built.model.signature.outputs]
    for own in calls:
        inputs = [*own, *built.model.first_state.values()]
        try:
            built.model.run(inputs)
        except AssumptionError:  # A user's call would build this variant by itself.
            built = compile_or_load(str(model.fetch()), Arguments(tuple(own)), built.options)
        reference = built.job and built.job.capture()[0].reference
        assert reference
        comparator = Comparator(reference, EXAMPLE, inputs, None, None)
        checks = [check for check, _ in comparator.compare(names, built.model.run(comparator.inputs))]
        if failed := [check for check in checks if not check.passed]:
            raise runner.RunnerError(f"`{failed[0].output}` is wrong for {[array.shape for array in own]}")
        row["errors"].append(max(check.relative_error or 0 for check in checks))
    return row


def time_beside_peers(name: str) -> Row:
    model = MODELS[name]
    calls, path = [model.inputs(*size) for size in model.sizes], str(model.fetch())
    ours = runner.compile(path, tuple(calls[0]), dynamic=True)
    engines = {"ours": lambda inputs: ours(*inputs), **_load_peers(path)}
    row: Row = {"ms": [], **{peer: [] for peer in _PEERS}}
    for inputs in calls:
        working = {}
        for engine, run in engines.items():
            with contextlib.suppress(*([RuntimeError] * (engine == "OpenVINO"))):
                run(inputs)
                working[engine] = functools.partial(run, inputs)
        rounds = timer.time_interleaved(working, timer.TimingPlan(3, 400, budget_s=2))
        row["ms"].append(1e3 * float(np.median(np.hstack(rounds["ours"]))))
        for peer in working.keys() & _PEERS:
            row[peer].append(Speedup.of(rounds["ours"], rounds[peer]).ratio)
    return row


def _load_peers(path: str) -> dict[str, Callable[[list[Any]], object]]:
    """Loads the file in both peers, in float32. OpenVINO is left out if it cannot load it."""
    import onnxruntime

    settings, threads = onnxruntime.SessionOptions(), cores.usable_cores()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [item.name for item in session.get_inputs()]
    loaded = {"ONNX Runtime": lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))}
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    with contextlib.suppress(RuntimeError):
        request = peers.import_openvino().Core().compile_model(path, "CPU", hints).create_infer_request()
        loaded["OpenVINO"] = lambda inputs: request.infer(
            dict(zip(names, inputs, strict=True)), share_inputs=True, share_outputs=True
        )
    return loaded


STEPS = {"build": build, "time": time_beside_peers}


def in_child(step: str, name: str) -> Row:
    """Runs a step in a process of its own, so that a crash in any engine costs only that row."""
    command = [sys.executable, __file__, name, "--step", step]
    # The idle threads of one build would spin on the cores of another.
    variables = os.environ | ({"OMP_WAIT_POLICY": "passive"} if step == "build" else {})
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S, env=variables, check=False)
        reason = next(
            (line for line in reversed(done.stderr.splitlines()) if "Error" in line), f"status {done.returncode}"
        )
        row: Row = {"failure": reason} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        row = {"failure": f"the step `{step}` took over {_TIMEOUT_S} s"}
    print(name, json.dumps(row), file=sys.stderr, flush=True)
    return row


def cells(name: str, row: Row) -> list[str]:
    if "failure" in row:
        return [name, "", "", "", "", row["failure"][:100]]
    ratios = (", ".join(f"{ratio:.2f}" for ratio in row[peer]) or "fails" for peer in _PEERS)
    times = ", ".join(f"{ms:.3g}" for ms in row["ms"])
    return [name, f"{row['build_s'] or 0:.0f}", f"{max(row['errors']):.0e}", times, *ratios]


def misses(rows: dict[str, Row]) -> list[str]:
    right = {name: row for name, row in rows.items() if "failure" not in row}
    gains = {name: statistics.geometric_mean(row[_PEERS[0]]) for name, row in right.items()}
    mean = statistics.geometric_mean(gains.values()) if gains else 0
    print(f"{len(right)} of {len(rows)} are right. Their geometric mean is {mean:.2f}x {_PEERS[0]}.")
    return [
        *[f"fewer than {_SHARE_RIGHT:.0%} are right"] * (len(right) < _SHARE_RIGHT * len(rows)),
        *[f"the geometric mean is under {_MEAN_SPEEDUP}x"] * (mean < _MEAN_SPEEDUP),
        *(f"{name} is slower than {_PEERS[0]}" for name, gain in gains.items() if gain < 1),
        *(f"{name} has the recipe `{row['recipe']}`" for name, row in right.items() if row["recipe"] != "fused"),
        *(f"{name} builds too slowly" for name, row in right.items() if (row["build_s"] or 0) > _MAX_BUILD_S),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*MODELS], help=", ".join(MODELS))
    parser.add_argument("--jobs", type=int, default=1, help="builds that run at once; each is then slower")
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if args.step:
        with warnings.catch_warnings(action="ignore", category=runner.RunnerWarning):
            print(json.dumps(STEPS[args.step](*args.models)))
        return 0
    with ThreadPoolExecutor(args.jobs) as pool:
        rows = dict(zip(args.models, pool.map(functools.partial(in_child, "build"), args.models), strict=True))
    rows = {name: row if "failure" in row else row | in_child("time", name) for name, row in rows.items()}
    head = ["model", "build, s", "error", "ms", *(f"over {peer}" for peer in _PEERS)]
    print(f"{cpu.host_name()}\n{table([head, *(cells(*item) for item in rows.items())])}")
    print(*(missed := misses(rows)), sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
