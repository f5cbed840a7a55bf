"""Runs the NEON code itself, in IREE's aarch64 runtime under qemu-user. scripts/test-arm starts it."""

import os
import subprocess

import numpy as np
import pytest
import torch

import runner
from tests.gpu import models
from tests.runner.codegen.kernels import test_blocks, test_integer
from tests.support import assert_close

pytestmark = pytest.mark.skipif("IREE_AARCH64" not in os.environ, reason="scripts/test-arm runs it")


def winograd():
    return models.side_by_side((models.channels_last(torch.nn.Conv2d(64, 64, 3, padding=1)), (1, 28, 27, 64)))


def under_qemu(compiled, inputs):
    assert compiled.recipe.name == "fused"
    compiled.save("net")
    for n, tensor in enumerate(inputs):
        np.save(f"x{n}.npy", tensor)
    outputs = [f"y{n}.npy" for n in range(len(compiled.signature.outputs) + len(compiled.signature.guards))]
    command = [
        *("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", f"{os.environ['IREE_AARCH64']}/iree-run-module"),
        *("--module=net/model.vmfb", "--parameters=model=net/weights.safetensors", "--function=main"),
        *("--device=local-task", "--task_topology_group_count=2", "--task_worker_local_memory=1048576"),
        *(f"--input=@x{n}.npy" for n in range(len(inputs))),
        *(f"--output=@{name}" for name in outputs),
    ]
    subprocess.run(command, check=True, timeout=300)
    return [torch.from_numpy(np.load(name)) for name in outputs[: len(compiled.signature.outputs)]]


@pytest.mark.parametrize("make", [models.gemms, models.windows, models.attentions, winograd])
def test_kernels(make):
    model, inputs = make()
    for ours, theirs in zip(
        under_qemu(runner.compile(model, inputs, target="aarch64"), inputs), model(*inputs), strict=True
    ):
        assert_close(ours, theirs.detach())


def test_int8_with_sdot():
    model, inputs = test_integer.layers()
    results = under_qemu(runner.compile(model, inputs, dtype="int8", target="cortex-a76"), inputs)
    for ours, theirs in zip(results, test_integer.simulated(model, inputs, target="cortex-a76"), strict=True):
        assert_close(ours, theirs)


def test_int4_with_sdot():
    inputs = test_blocks.inputs_for(model := test_blocks.layers(), 5)
    results = under_qemu(runner.compile(model, inputs, dtype="int4", target="cortex-a76"), inputs)
    simulated = test_blocks.unit_for(model, inputs, "int4").reference.simulated([x.numpy() for x in inputs])
    for ours, theirs in zip(results, map(torch.from_numpy, simulated), strict=True):
        assert (ours - theirs).abs().max() < 2e-3 * theirs.abs().max()
