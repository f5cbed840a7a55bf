"""Tests running, loading and saving a build by the name or id that `tank ls` shows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import runner
import tank
from runner.frontend.hub import HubSource
from tests.support import assert_close, tankrun

X = torch.randn(3, 8)


class Ranker(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 1)


def move_to_another_machine(monkeypatch, name):
    with pytest.warns(tank.TankWarning, match="unsigned"):
        tank.Tank().push("remote")
    monkeypatch.setenv("TANKRUN_CACHE", str(Path("second").absolute()))
    assert not tank.Tank(trust_remote=True).pull("remote", name).failures


def test_a_pulled_entry_runs_loads_and_is_saved(monkeypatch, capfd):
    model = Ranker()
    runner.compile(model, (X,))
    runner.compile(torch.neg, (X,))
    move_to_another_machine(monkeypatch, "Ranker")
    (entry,) = tank.Tank().ls().entries
    assert [item.id for item in tank.Tank("third", trust_remote=True).pull("remote", entry.id).entries] == [entry.id]
    assert "The tank has no entry" in tankrun(capfd, "run", "0" * len(entry.id), "--offline")[1]["error"]
    np.save("x.npy", -X.numpy())
    for name in ("Ranker", entry.id):
        assert_close(runner.load(name)(X), model(X))
        assert tankrun(capfd, "run", name, "--offline", "--inputs", "x.npy", "--save-outputs", "y.npy")[0] == 0
        assert_close(torch.from_numpy(np.load("y.npy")), model(-X))
    assert tankrun(capfd, "compile", "Ranker", "-o", "bundle")[0] == 0 and runner.check("Ranker").verified
    assert_close(runner.load("bundle")(X), model(X))
    assert tankrun(capfd, "bench", "Ranker", "--num_iterations", 2, "--no-csv")[1]["verified"]
    with pytest.warns(runner.RunnerWarning, match="--dtype has no effect on an entry"):
        runner.compile("Ranker", dtype="float16")
    with pytest.raises(tank.TankError, match="Did you mean 'Ranker'"):
        runner.load("Rankr")

    runner.compile(Ranker(), (X,))
    with pytest.raises(runner.RunnerError, match=f"(?s)2 builds of Ranker.*{entry.id}"):
        runner.load("Ranker")
    assert_close(runner.load(entry.id)(X), model(X))


def test_a_hub_id_means_a_pulled_build_only_with_the_flags_that_made_it(monkeypatch, tiny_bert, capfd):
    with monkeypatch.context() as downloaded:
        downloaded.setattr("runner.frontend.hub.downloaded_commit", lambda name: "abc")
        downloaded.setattr(HubSource, "load", lambda source: tiny_bert[0])
        runner.compile("nobody/bert", random_weights=True)
    move_to_another_machine(monkeypatch, "nobody/bert")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "empty")
    assert tankrun(capfd, "run", "nobody/bert", "--offline", "--random-weights")[1]["verified"]
    assert "Cannot load the model" in tankrun(capfd, "run", "nobody/bert", "--offline")[1]["error"]


def test_a_mislaid_file_is_not_replaced_by_its_old_build(capfd):
    Path("net.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(8, 1)\n")
    assert tankrun(capfd, "compile", "net.py", "--class-name", "net", "--input-shape", "3,8")[0] == 0
    Path("net.py").unlink()
    assert "There is no file" in tankrun(capfd, "run", "net.py")[1]["error"]
