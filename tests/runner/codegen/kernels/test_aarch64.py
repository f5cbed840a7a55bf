"""Runs the NEON code itself, in IREE's aarch64 runtime under qemu-user. scripts/test-arm starts it."""

import os
import subprocess

import numpy as np
import pytest
import torch

import runner
from tests.gpu import models
from tests.support import assert_close

pytestmark = pytest.mark.skipif("IREE_AARCH64" not in os.environ, reason="scripts/test-arm runs it")


def winograd():
    return models.side_by_side((models.channels_last(torch.nn.Conv2d(64, 64, 3, padding=1)), (1, 28, 27, 64)))


@pytest.mark.parametrize("make", [models.gemms, models.windows, models.attentions, winograd])
def test_kernels(make):
    model, inputs = make()
    with torch.no_grad():
        expected = model(*inputs)
    compiled = runner.compile(model, inputs, target="aarch64")
    compiled.save("net")
    for n, tensor in enumerate(inputs):
        np.save(f"x{n}.npy", tensor)
    command = [
        *("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", f"{os.environ['IREE_AARCH64']}/iree-run-module"),
        *("--module=net/model.vmfb", "--parameters=model=net/weights.safetensors", "--function=main"),
        *("--device=local-task", "--task_topology_group_count=2", "--task_worker_local_memory=1048576"),
        *(f"--input=@x{n}.npy" for n in range(len(inputs))),
        *(f"--output=@y{n}.npy" for n in range(len(expected))),
    ]
    subprocess.run(command, check=True, timeout=300)
    assert compiled.recipe.name == "fused"
    for n, wanted in enumerate(expected):
        assert_close(torch.from_numpy(np.load(f"y{n}.npy")), wanted)
