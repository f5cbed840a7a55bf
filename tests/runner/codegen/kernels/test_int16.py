"""Checks linear layers and 1x1 convolutions in 16-bit integers."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.core.targets.cpu import LEVELS, WITH_DOT_PRODUCTS
from tests.gpu.models import linear, side_by_side
from tests.runner.codegen.kernels.emulation import running
from tests.support import thorough

TARGETS = {target.name: target for target in (*WITH_DOT_PRODUCTS, *LEVELS.values())}


@pytest.mark.parametrize("name", ["cascadelake", "x86-64-v3", *thorough("alderlake", "x86-64", "aarch64")])
def test_no_sum_overflows_and_the_error_is_far_below_bfloat16s(name):
    model, inputs = side_by_side(linear(1, 1, 1), linear(13, 71, 33, nn.ReLU()), linear(7, 5000, 5))
    model.requires_grad_(False).parts[2][0].bias.zero_()
    model.parts[2][0].weight[0] = 1
    inputs[2][:4] = torch.tensor([[1.0], [-3e25], [2e-25], [0.0]])  # These rows reach the bound on a sum.
    inputs[1][3, 70], inputs[1][5, 0] = torch.inf, torch.nan
    with running(TARGETS[name]):
        results = runner.compile(model, inputs, dtype="int16", verify=False, threads=2)(*inputs)
    assert results[1].isnan().all(1).nonzero().tolist() == [[3], [5]]
    for actual, expected, x, part in zip(results, model(*inputs), inputs, model.parts, strict=True):
        largest_sums = x.double().norm(dim=1, keepdim=True) * part[0].weight.norm(dim=1)
        assert ((actual - expected).abs() <= 2e-4 * largest_sums)[x.isfinite().all(1)].all()


def test_a_transformer_is_verified_at_any_size(tiny_bert):
    model, folder = tiny_bert
    compiled = runner.compile(folder, dtype="int16", dynamic=True)
    assert compiled.verification.verified and 0 < compiled.verification.quantization_error < 1e-3
    ids = torch.randint(50, (3, 11))
    torch.testing.assert_close(compiled(ids).last_hidden_state, model(ids).last_hidden_state, rtol=0, atol=5e-3)


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_convolutions_in_float32_keep_winograds_algorithm(dtype):
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5)
    Path("quant.json").write_text('{"op_info": {"0": {"data_type": "FLOAT32"}}}')
    settings = {"dtype": dtype, "quant_file": "quant.json" if dtype == "int8" else None}
    compiled = runner.compile(nn.Sequential(*layers).eval(), torch.randn(1, 64, 28, 28), **settings)
    compiled.save("mixed.tankrun")
    assert compiled.verification.verified and "winograd" in Path("mixed.tankrun/model.mlir").read_text()


def test_pointwise_convolutions_are_linear_layers_at_any_size():
    layers = nn.Conv2d(5, 9, 1), nn.BatchNorm2d(9), nn.ReLU(), nn.Conv2d(9, 7, 1, (2, 3), bias=False)
    model = nn.Sequential(*layers, nn.Conv2d(7, 4, 1, padding=1), nn.Flatten(2), nn.Conv1d(4, 3, 1, 2)).eval()
    compiled = runner.compile(model, torch.randn(2, 5, 12, 14), dtype="int16", dynamic_shapes=[["b", None, "h", "w"]])
    compiled.save("images.tankrun")
    assert len({*re.findall(r"@int16_linear_\d+", Path("images.tankrun/model.mlir").read_text())}) == 3
    for x in torch.randn(1, 5, 7, 22), torch.randn(3, 5, 10, 6):
        assert 1e-6 < (compiled(x) - model(x)).norm() / model(x).norm() < 1e-3
