import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runner
from tests.support import Lambda, mlp


def test_dumps_are_ranked_repeatable_and_spare_the_users_files(tmp_path):
    model, x, folder = Lambda(lambda m, x: m.mlp(x).cos(), mlp=mlp()), torch.randn(5, 8), tmp_path / "my dumps"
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
