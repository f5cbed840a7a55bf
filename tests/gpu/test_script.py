"""Tests scripts/test-gpu, which must not waste a GPU's time on faults of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from runner.core.targets import backends
from runner.perf.bench.results import Engine, Speedup, Timing

SCRIPTS = Path(__file__).parents[2] / "scripts"
JOBS = """
import os, signal, time
from pathlib import Path
from runner.perf.bench import timer

def crash(context): os.kill(os.getpid(), signal.SIGKILL)
def refuse(context): raise ValueError("no such thing")
def hang(context): time.sleep(600)

def timed(context, name):
    def call():
        Path(context.folder, name).touch()
        time.sleep(0.2)
        context.report(" ".join(path.name for path in Path(context.folder).glob("?")), ok=True)
        Path(context.folder, name).unlink()
    timer.time_interleaved({"": call}, timer.TimingPlan(0, 1))
"""


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


def results():
    return [json.loads(line) for line in Path("out/results.jsonl").read_text().splitlines()]


def script(*arguments):
    command = [SCRIPTS / "test-gpu", *arguments, "--small", "--limit=3000", "--output", Path("out").absolute()]
    return subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, check=False).returncode


@pytest.fixture
def run_part(monkeypatch):
    """Runs jobs from JOBS, in a copy of the package."""
    from gpu import scheduler

    Path("gpu").mkdir()
    for path in SCRIPTS.glob("gpu/*.py"):
        Path("gpu", path.name).symlink_to(path)
    Path("gpu/fake.py").write_text(JOBS)
    monkeypatch.setenv("PYTHONPATH", f"{Path.cwd()}:{SCRIPTS.parent}")

    def run(*jobs, workers, **limits):
        part = scheduler.Part("", [scheduler.Job(*f"fake.{job}".split()) for job in jobs], **limits)
        passed = scheduler.run("fake", part, Path("out"), workers, small=True)
        return passed, {result["job"]: result["text"] for result in results()}

    return run


def test_a_failure_costs_only_its_own_job_and_timings_never_overlap(run_part):
    assert run_part("crash", "refuse", "hang", "timed a", "timed b", workers=5, limit_s=500, ready_share=0.01) == (
        False,
        {
            "crash": "its process ended with SIGKILL; see log.txt",
            "refuse": "ValueError: no such thing",
            "hang": "_NotReady: it was not ready to be timed after 5 s",
            "timed a": "a",
            "timed b": "b",
        },
    )
    assert run_part("timed a", workers=1)[0]


def test_a_part_ends_when_its_time_is_up(run_part):
    passed, texts = run_part("hang", "timed a", workers=1, limit_s=2)
    assert not passed and "time ran out" in texts["hang"] and "before it could start" in texts["timed a"]


def test_no_part_may_take_eight_minutes():
    from gpu.parts import PARTS

    assert list(PARTS)[:3] == ["smoke", "answers", "speed"]
    assert all(part.limit_s < 470 for part in PARTS.values())


def test_a_peer_that_fails_is_wrong_or_is_faster_fails_the_part():
    from gpu import speed

    timing, reports = Timing.of([[0.001]]), []
    peers = {
        "slower": Engine("slower", timing, Speedup(1.5, None, None), correct=True),
        "faster": Engine("faster", timing, Speedup(0.5, None, None), correct=True),
        "wrong": Engine("wrong", timing, Speedup(1.5, None, None), correct=False),
        "elsewhere": Engine("elsewhere", timing, Speedup(1.5, None, None), correct=True, device="cpu"),
        "broken": Engine("broken", failure="no compiler"),
    }
    ours = Engine("tankrun", timing, relative_error=0, correct=True)
    result = SimpleNamespace(engine=lambda name=None: peers.get(name, ours), recipe="", processor="", to_json=dict)
    context = SimpleNamespace(small=False, report=lambda text, ok, **_: reports.append(ok))
    speed.report(context, result, dict.fromkeys(peers, 1.0))
    assert reports == [True, True, False, False, False, False]


def test_one_wrong_call_among_many_is_found():
    from gpu import answers, stock_vulkan

    right = [np.ones((1, 1, 10, 10), np.float32), np.full((1, 1, 10, 10), 2, np.float32)]
    calls = [right[n % 2].copy() for n in range(100)]
    calls[57][0, 0, 4, 4:6] = 0
    text, ok = answers.tally([(n % 2, [call]) for n, call in enumerate(calls)], [[own] for own in right], 1e-4)
    assert not ok and text.startswith("1 of 100 calls wrong, 1 varied")
    assert stock_vulkan.summary(calls, right) == (
        "1 of 100 calls wrong, in 1 ways; in the first, 2.0% of the elements, "
        "of which 100% are zero and 100% are away from the border"
    )


@pytest.mark.vulkan
def test_the_experiments_first_program_agrees_with_numpy_in_every_way_of_running_them():
    if not backends.find_gpu("vulkan", None).is_emulated:
        pytest.skip("stock IREE is known to be right only on llvmpipe")
    assert script("stock-vulkan", "--only", "padded-convs") == 0
    assert [" 0 of " in result["text"] for result in results()] == [True] * 5


@pytest.mark.vulkan
@pytest.mark.thorough
def test_the_smoke_test_passes_on_vulkan():
    assert script("smoke", "--only", "vulkan") == 0
    assert [result["ok"] for result in results()] == [True, True]
