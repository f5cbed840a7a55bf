"""Each test runs pytest in a process of its own, as a user would."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
from _pytest.config import _prepareconfig

from runner.errors import BuildError, VerificationError
from runner.testing import cases, settings
from tests.support import tankrun

SUITE = Path(__file__).parents[2] / "benchmarks"

MODELS = """
import torch

def good():
    return torch.nn.Linear(3, 2)

class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x
"""

CATALOGUE = """
[model.Own-Good]
source = "./models.py"
class_name = "good"
inputs = ["4,3"]
expected_failures = { dynamic = "it is not so" }

[model.Own-Branching]
source = "./models.py"
class_name = "Branching"
inputs = ["4,3"]
expected_failures = { cpu = "it branches on a value" }
"""

TESTS = """
import pytest, torch
from runner.runtime.session import Session

def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2).eval()

def test_right(tankrun):
    tankrun.check(linear(), torch.ones(4, 3))

@pytest.mark.parametrize("name", ["$(touch x)/../y"])
def test_gone_wrong_since_its_build(tankrun, monkeypatch, name):
    tankrun.check(linear(), torch.ones(4, 3))
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: [y + 1 for y in run(*arguments)])
    tankrun.check(linear(), torch.ones(4, 3))

def test_wrong_at_other_sizes(tankrun, monkeypatch):
    tankrun.check(linear(), torch.ones(4, 3), dynamic=True)
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: [y + (len(y) != 4) for y in run(*arguments)])
    tankrun.check(linear(), torch.ones(4, 3), dynamic=True)
"""


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rA", "--tb=line", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    return result.returncode, result.stdout + result.stderr


def outcomes(out):
    return {name: word for word, name in re.findall(r"^(PASSED|FAILED|XFAIL|ERROR) \S*::(\S+)", out, re.MULTILINE)}


def table():
    return list(csv.DictReader(Path("bench_results.csv").read_text().splitlines()))


@pytest.fixture(autouse=True)
def own_tests(cache, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    Path("test_own.py").write_text(TESTS)


@pytest.mark.thorough
def test_the_suite_times_a_model_of_the_catalogue(capfd):
    flags = ("--random_weights", "--num_iterations", 3, "--bench_json", "run.json")
    status, out = run_pytest(SUITE, "--device", "cpu", "--benchmark", "all", "-k", "MiniLM-L6 and static", *flags)
    assert (status, outcomes(out)) == (0, {"test_model[MiniLM-L6-torch-static-cpu]": "PASSED"}), out
    assert [(row["engine"], row["correct"]) for row in table()] == [("tankrun", "true"), ("eager", "true")]
    assert re.search(r"minilm-l6 +static +cpu +1 +tankrun", out)
    assert tankrun(capfd, "compare", "run.json", "run.json")[1]["cases"][0]["verdict"] == "no change"


def test_expected_failures_are_strict_and_a_missing_device_skips():
    Path("models.py").write_text(MODELS)
    Path("own.toml").write_text(CATALOGUE)
    _, out = run_pytest(SUITE, "--catalogue=own.toml", "-k", "Own-", "--device", "cpu,vulkan:63")
    assert outcomes(out) == {
        "test_model[Own-Good-torch-static-cpu]": "PASSED",
        "test_model[Own-Good-torch-dynamic-cpu]": "FAILED",
        "test_model[Own-Branching-torch-static-cpu]": "XFAIL",
        "test_model[Own-Branching-torch-dynamic-cpu]": "XFAIL",
    }, out
    assert "XPASS(strict)" in out and re.search(r"SKIPPED \[4\].*(?i:vulkan)", out)


def test_a_wrong_answer_is_never_an_expected_failure():
    assert cases._EXPECTABLE.matches(BuildError("no kernel"))
    assert not cases._EXPECTABLE.matches(VerificationError("wrong"))


@pytest.mark.thorough
def test_a_wrong_answer_fails_and_leaves_a_reproducer():
    _, out = run_pytest("-p", "runner.testing", "--device", "cpu", "--save_fails", "test_own.py")
    assert list(outcomes(out).values()) == ["PASSED", "FAILED", "FAILED"], out
    assert out.count("VerificationError") >= 2
    names = sorted(path.name.rpartition("-")[0] for path in Path("reproducers").iterdir())
    assert names == ["test_gone_wrong_since_its_build-cpu-touch-x-..-y", "test_wrong_at_other_sizes-cpu"]


def test_xdists_workers_share_the_table_and_keep_their_dumps_apart():
    flags = ("--device", "cpu", "--batchsize", "1,2", "--save_repro", "--benchmark_dispatches", "0", "--benchmark")
    status, out = run_pytest("-p", "runner.testing", "-n", 2, "--num_iterations=3", *flags, "test_own.py::test_right")
    assert status == 0, out
    assert sorted(row["batch_size"] + row["engine"] for row in table()) == ["1eager", "1tankrun", "2eager", "2tankrun"]
    assert len(list(Path("temp_dispatch_benchmarks").glob("*/ordered-dispatches.txt"))) == 2
    assert len(list(Path("reproducers").iterdir())) == 2
    assert len(re.findall(r"static +cpu +[12] +(tankrun|eager)", out)) == 4


@pytest.mark.parametrize(("word", "engines"), [("native", ["tankrun"]), ("baseline", ["eager"])])
@pytest.mark.thorough
def test_benchmark_chooses_the_engines(word, engines):
    run_pytest("-p", "runner.testing", "--device=cpu", "--num_iterations=1", "--benchmark", word, "-k", "test_right")
    assert [row["engine"] for row in table()] == engines


def test_it_is_never_loaded_unasked():
    Path("conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--device')")
    assert "fixture 'tankrun' not found" in run_pytest("--device", "tpu", "-k", "test_right", "--tb=short")[1]


def read(*words):
    config = _prepareconfig(["-p", "runner.testing", *words])
    try:
        settings.pytest_configure(config)
        return config.stash[settings.SETTINGS]
    finally:
        config._ensure_unconfigure()


def test_sharks_options_become_tankruns_flags():
    words = "--tf32 --tank_url a --tank-url b --tank_prefix p --force_update_tank --local_tank_cache c --onnx_bench"
    parsed = read(*words.split(), "--dispatch_benchmarks_dir", "d")
    assert (parsed.benchmark, parsed.devices) == ("all", ("cpu", "cuda", "vulkan"))
    assert parsed.flags == {
        "enable_tf32": True,
        "tank_url": ("a", "b"),
        "amdshark_prefix": "p",
        "force_update_tank": True,
        "local_tank_cache": str(Path("c").absolute()),
        "onnx_bench": True,
        "dispatch_benchmarks_dir": str(Path("d").absolute()),
    }
    assert read("--no-update_tank").flags == {"update_tank": False}


@pytest.mark.parametrize("words", ["--device tpu", "--batchsize 0", "--benchmark=both", "--bench_json=."])
def test_a_bad_option_is_a_usage_error(words):
    with pytest.raises(pytest.UsageError, match=re.split("[ =]", words)[0]):
        read(*words.split())
