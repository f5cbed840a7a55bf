"""Compares each GPU kernel with PyTorch directly, with verification switched off."""

import ctypes
import os
from dataclasses import replace

import pytest
import torch

import runner
from runner.codegen.kernels import generation
from runner.core.targets import backends, cuda
from tests import masks, sums
from tests.gpu import models
from tests.support import assert_close, build, each_gpu, thorough


def results_of(compiled, inputs, device):
    """Returns the model's results, and on the mock driver also those of Triton's interpreter."""
    results = [compiled(*inputs)]
    if device == "cuda" and "MOCK_CUDA_DEVICE" in os.environ:
        switch = ctypes.c_long.in_dll(cuda.driver(), "interprets")
        switch.value = 1
        try:
            results.append(compiled(*inputs))
        finally:
            switch.value = 0
    return results


@each_gpu
@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("make", [models.gemms, models.windows, models.attentions, models.misaligned])
def test_kernels(make, device):
    model, inputs = make()
    compiled = runner.compile(model, inputs, device=device, verify=False)
    assert compiled.recipe.name == "fused"
    if make is models.windows:
        inputs[-1][0, 2, 2, 3] = torch.nan
    for results in results_of(compiled, inputs, device):
        for ours, theirs in zip(results, model(*inputs), strict=True):
            assert_close(ours, theirs.detach())


@pytest.mark.cuda
@pytest.mark.usefixtures("poisoned")
def test_elementwise_kernels():
    test_kernels(models.between_kernels, "cuda")


@each_gpu
@pytest.mark.thorough
def test_one_build_serves_every_size(device):
    model = models.Block()
    compiled = runner.compile(
        model, torch.randn(2, 9, 7, 4), dynamic_shapes=[["b", "h", "w"]], device=device, verify=False
    )
    for x in (torch.randn(*size, 4) for size in [(1, 5, 5), (3, 6, 11), (1, 17, 18)]):
        assert_close(compiled(x), model(x).detach())


@each_gpu
@pytest.mark.usefixtures("poisoned")
def test_sizes_that_are_computed_leave_nothing_unwritten(device):
    model = models.Upsampler()
    compiled = build(model, (torch.randn(2, 3, 9, 12),), dynamic_shapes=[["b", None, "h", "w"]], device=device)
    for x in (torch.randn(batch, 3, *sides) for batch, *sides in [(1, 4, 4), (2, 7, 9)]):
        assert_close(compiled(x), model(x))


@each_gpu
@pytest.mark.usefixtures("poisoned")
def test_a_result_that_no_thread_writes_is_nan(device, monkeypatch):
    """Plants a fault, to show that the poison reaches a GPU: the kernel is made for one row too few."""
    generate = generation.generate

    def short(names, target):
        shorter = {replace(key, op=replace(key.op, rows=key.op.rows - 1)): name for key, name in names.items()}
        return dict(zip(names, generate(shorter, target).values(), strict=True))

    monkeypatch.setattr(generation, "generate", short)
    x = torch.randn(5, 8)
    assert build(torch.nn.LayerNorm(8), (x,), device=device)(x).isnan().all(1).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.thorough]),
        pytest.param("vulkan", marks=pytest.mark.vulkan),
    ],
)
@pytest.mark.parametrize("is_dynamic", [False, *thorough(True)])
def test_long_sums_are_accurate(is_dynamic, device):
    sums.check(8000, is_dynamic=is_dynamic, device=device)


@each_gpu
def test_garbage_under_a_mask_gives_what_pytorch_gives(device):
    masks.check(device=device)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        pytest.param({"device": "cuda", "dtype": "float16"}, 1e-3, marks=pytest.mark.cuda),
        pytest.param({"device": "cuda", "dtype": "bfloat16"}, 1e-2, marks=[pytest.mark.cuda, pytest.mark.thorough]),
        pytest.param({"target": "sm_80", "dtype": "float16"}, 1e-3, marks=[pytest.mark.cuda, pytest.mark.thorough]),
        pytest.param({"device": "cuda", "enable_tf32": True}, 3e-4, marks=pytest.mark.cuda),
        pytest.param({"device": "vulkan", "dtype": "float16"}, 3e-4, marks=pytest.mark.vulkan),
        pytest.param({"device": "vulkan", "dtype": "bfloat16"}, 3e-3, marks=[pytest.mark.vulkan, pytest.mark.thorough]),
    ],
)
def test_a_lower_precision_is_used_and_verified(settings, error):
    compiled = runner.compile(models.Block(), torch.randn(1, 5, 5, 4), **settings)
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)
    assert error / 30 < compiled.verification.relative_error < error


@pytest.mark.cuda
@pytest.mark.usefixtures("poisoned")
def test_float8_scales_each_row_and_keeps_a_nan_to_its_own():
    if not backends.find_gpu("cuda", None).target.is_hopper:
        pytest.skip("it needs sm_90")
    layer, x = torch.nn.Linear(96, 40, bias=False), torch.randn(7, 96) * torch.logspace(-6, 6, 7)[:, None]
    compiled = runner.compile(layer, x, device="cuda", dtype="float8")
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)
    x[2, 5] = torch.nan
    for result in results_of(compiled, [x], "cuda"):
        errors = (result - layer(x)).norm(dim=1) / layer(x).norm(dim=1)
        assert ((errors > 0.01) & (errors < 0.07)).tolist() == [row != 2 for row in range(7)]
        assert result[2].isnan().all()


@pytest.mark.cuda
@pytest.mark.thorough
@pytest.mark.parametrize("settings", [{}, {"target": "sm_80"}])
def test_the_largest_tiles(settings):
    model = models.channels_last(torch.nn.Conv2d(32, 520, 3, 1, 1), torch.nn.ReLU(), torch.nn.Conv2d(520, 500, 1))
    compiled = runner.compile(model, torch.randn(2, 59, 53, 32), device="cuda", dtype="float16", **settings)
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)


@pytest.mark.vulkan
def test_a_grid_may_be_longer_than_one_axis_allows():
    norm, x = torch.nn.LayerNorm(3), torch.randn(70_001, 3) * 9
    torch.testing.assert_close(runner.compile(norm, x, device="vulkan", verify=False)(x), norm(x), atol=1e-3, rtol=0)
