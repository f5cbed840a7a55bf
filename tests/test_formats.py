"""What earlier versions stored must still open. The fixtures are never made again: a new format adds its own.

Each holds `relu(x @ [[1, -1], [2, -2], [3, -3]] + [0.5, 20])` for baseline x86-64, under the name `fixture`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import runner
import tank
from runner.core.targets import cpu

X, EXPECTED = np.float32([[1, 2, 3], [4, 5, 6]]), [[14.5, 6], [32.5, 0]]
FORMATS = sorted(Path(__file__).with_name("fixtures").glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def stored(request):
    return shutil.copytree(request.param, "stored")


def test_there_is_a_fixture_of_the_current_format():
    assert FORMATS[-1].name == f"format-{tank.documents.FORMAT}"


@pytest.mark.skipif(cpu.HOST_ARCHITECTURE != "x86_64", reason="the bundle is for x86-64")
def test_the_bundle_runs(stored):
    assert runner.load("stored/bundle")(X).tolist() == EXPECTED


def test_the_tank_is_whole_and_serves_its_name_and_its_portable_program(stored):
    audit = tank.Tank("stored/tank").verify()
    assert (audit.entries, audit.damaged) == (5, {})
    assert runner.compile("fixture", cache_dir="stored/tank")(X).tolist() == EXPECTED
    path, *_ = tank.download_model("fixture", local_tank_cache="stored/tank")
    assert runner.compile(path)(X).tolist() == EXPECTED


def test_the_remotes_signatures_hold(stored):
    result = tank.Tank(trusted_key="stored/signer.pub").pull("stored/remote")
    assert (len(result.entries), result.failures) == (5, ())
    assert runner.compile("fixture")(X).tolist() == EXPECTED
