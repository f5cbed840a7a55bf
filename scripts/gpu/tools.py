"""Runs the GPU tests, and the commands other than compile and bench."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import runner
from gpu.context import Context
from runner.api.autotuning import tune_model
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.dispatches import dumps

_TUNING_S = 45
_SHOWN = 8
_TANKRUN = (sys.executable, "-c", "import sys; from runner.cli.main import main; sys.exit(main())")


def doctor(context: Context) -> None:
    result = subprocess.run([*_TANKRUN, "doctor"], stdout=subprocess.PIPE, text=True, check=False)
    context.report("\n" + result.stdout.rstrip(), ok=result.returncode == 0)


def profile(context: Context, name: str, device: str, dtype: str) -> None:
    model, inputs = _built(context, name, device, dtype)
    with context.alone():
        result = runner.profile(model, inputs, device=device, dtype=dtype, num_iterations=context.calls)
    rows = sorted(result.dispatches, key=lambda row: -row.total_ms)
    lines = [f"{row.total_ms:9.3f} ms  {row.name[:70]}" for row in rows[:_SHOWN]]
    text = "\n".join([f"{len(rows)} dispatches take {sum(row.total_ms for row in rows):.3f} ms", *lines])
    context.report(text, ok=any(row.author == "tankrun" and row.total_ms > 0 for row in rows), profile=result.to_json())


def dump(context: Context, name: str, device: str, dtype: str) -> None:
    model, inputs = _built(context, name, device, dtype)
    with context.alone():
        runner.compile(model, inputs, device=device, dtype=dtype, dispatch_benchmarks="0,1,2")
        scripts = Path("temp_dispatch_benchmarks").glob("*/*.sh")
        repeated = [b"BM_" in subprocess.check_output([script]) for script in scripts]
    ranking = Path("temp_dispatch_benchmarks", dumps.RANKING).read_text().splitlines()
    context.report(", ".join(ranking), ok=repeated == [True] * 3)


def tune(context: Context, name: str, device: str, dtype: str) -> None:
    model, inputs = _built(context, name, device, dtype)
    options = options_from_keywords({"device": device, "dtype": dtype})
    with context.alone():
        tuned, result = tune_model(model, Arguments.of(inputs, None, None), options, _TUNING_S)
    trials = sum(count for site in result.sites for count in site.trials.values())
    text = f"{trials} trials in {result.spent_s:.0f} s; over the defaults, {result.speedup or 'nothing was faster'}"
    context.report(text, ok=bool(trials and tuned.verification.verified), tuning=result.to_json())


def tests(context: Context, device: str) -> None:
    import pytest

    class Reporter:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            name = report.nodeid.partition("::")[2]
            if report.failed:
                errors = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
                context.report("\n".join([name, *errors[:3]])[:500], ok=False, traceback=report.longreprtext)
            elif report.when == "call" or report.skipped:
                context.report(name + " was skipped" * report.skipped, ok=report.passed or None)

    # The host's own plugins, whichever they are, stay out.
    os.environ.update(REQUIRED=device, THOROUGH="" if context.small else "1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    marks = f"{device} and not hardware" if context.small else device
    workers = ["-p", "xdist.plugin", f"--numprocesses={context.cores}"] if context.cores > 1 else []
    status = pytest.main([str(Path(__file__).parents[2] / "tests/gpu"), "-m", marks, *workers], [Reporter()])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        context.report(f"pytest ended with {status!r}", ok=False)


def _built(context: Context, name: str, device: str, dtype: str) -> tuple[Any, Any]:
    """Builds a model into the tank, and returns the original and its input."""
    from gpu import models

    model = models.build(name, small=context.small)
    runner.compile(model, inputs := models.example(model), device=device, dtype=dtype)
    return model, inputs
