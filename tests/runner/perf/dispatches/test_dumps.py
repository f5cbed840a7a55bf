import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.perf.dispatches import dumps
from tests.support import Lambda, mlp


def test_dumps_are_ranked_repeatable_and_spare_the_users_files(tmp_path):
    model, x, folder = Lambda(lambda m, x: m.mlp(x).atan(), mlp=mlp()), torch.randn(5, 8), tmp_path / "my dumps"
    runner.compile(model, (x,), dispatch_benchmarks="All", dispatch_benchmarks_dir=folder)
    ranking = re.findall(r"^(\w+): ([\d.]+)ms$", (folder / "ordered-dispatches.txt").read_text(), re.MULTILINE)
    names = sorted(name for name, _ in ranking)
    assert names == ["dispatch_0_linear_0", "dispatch_1_linear_1", "dispatch_2_main_dispatch_0"]
    assert ranking == sorted(ranking, key=lambda row: -float(row[1]))

    (folder / names[0] / "notes.txt").write_text("mine")
    assert runner.compile(model, (x,), dispatch_benchmarks="1", dispatch_benchmarks_dir=folder).cache == "hit"
    assert {path.name for path in (folder / names[0]).iterdir()} == {
        "notes.txt",
        f"{names[0]}.mlir",
        f"{names[0]}_benchmark.mlir",
    }
    name, per_second, milliseconds = (folder / names[1] / f"{names[1]}_data.txt").read_text().split()
    assert (name, float(per_second) * float(milliseconds)) == (names[1], pytest.approx(1000, rel=0.01))
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert b"BM_linear_1" in subprocess.check_output(
        [folder / name / f"{name}_benchmark.sh"], env={"PATH": search_path}
    )

    with pytest.raises(runner.RunnerError, match="selects 10, and the model's dispatches are 0 to 2"):
        runner.compile(model, (x,), dispatch_benchmarks=[10])
    (tmp_path / "ordered-dispatches.txt").write_text("mine")
    with pytest.raises(runner.RunnerError, match="not a file that tankrun wrote"):
        runner.compile(model, (x,), dispatch_benchmarks=0, dispatch_benchmarks_dir=".")
    assert (tmp_path / "ordered-dispatches.txt").read_text() == "mine"


def test_the_global_namespace_dumps_a_dynamic_model_at_its_examples_sizes():
    runner.parser.args.dispatch_benchmarks = "All"
    runner.compile(Lambda(lambda m, x: m.linear(x).atan(), linear=nn.Linear(8, 4)), (torch.randn(5, 8),), dynamic=True)
    folder = Path("temp_dispatch_benchmarks")
    assert len((folder / "ordered-dispatches.txt").read_text().splitlines()) == 2
    assert not (folder / "skipped-dispatches.txt").exists()


def test_a_dispatch_that_cannot_be_timed_is_listed_with_the_reason(monkeypatch):
    monkeypatch.setattr(dumps, "_TIMEOUT_S", 0.001)
    with pytest.warns(runner.RunnerWarning, match="1 of 1 dispatches were skipped"):
        runner.compile(torch.cos, (torch.randn(5),), dispatch_benchmarks="All", dispatch_benchmarks_dir=".")
    assert re.fullmatch(r"dispatch_0_\w+: its benchmark was still running .*\n", Path(dumps.SKIPPED).read_text())
