"""Tests that weights are mapped where that is safe, and that a mapped model survives what happens to its files."""

import threading
from pathlib import Path

import torch

import runner
import tank
from runner.runtime.artifact import WEIGHTS
from tests.support import assert_close, mlp

X = torch.randn(6, 8)


def is_mapped(model):
    return str(model._loaded.artifact.path(WEIGHTS).absolute()) in Path("/proc/self/maps").read_text()


def test_the_tanks_weights_are_mapped_and_a_bundles_on_request():
    model = mlp()
    assert not is_mapped(runner.compile(model, (X,), mmap=False))
    compiled = runner.compile(model, (X,))
    compiled.save("bundle")
    assert is_mapped(compiled) and not is_mapped(runner.load("bundle"))
    mapped = runner.load("bundle", mmap=True)
    assert is_mapped(mapped)

    runner.compile(torch.nn.Linear(8, 1), (X,)).save("bundle")
    tank.Tank().gc(max_size=0)
    assert_close(mapped(X), model(X))
    assert_close(compiled(X), model(X))


def test_a_load_during_a_save_gets_one_whole_model():
    builds = [runner.compile(model, (X,)) for model in (mlp(), torch.nn.Linear(8, 4))]
    builds[0].save("bundle")
    saving = threading.Thread(target=lambda: [build.save("bundle") for build in builds * 25])
    saving.start()
    results = [runner.load("bundle", mmap=True)(X)]
    while saving.is_alive():
        results.append(runner.load("bundle", mmap=True)(X))
    assert all(any(torch.equal(result, build(X)) for build in builds) for result in results)
