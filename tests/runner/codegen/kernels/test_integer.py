"""Compares the 8-bit kernels with the simulation, on single layers, where the two cannot drift apart."""

import pytest
import torch
from torch import nn

import runner
from runner.builder.unit_choice import unit_of
from runner.core.options.table import Options
from runner.core.targets.cpu import LEVELS, WITH_DOT_PRODUCTS, host_level
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from tests.gpu.models import side_by_side
from tests.runner.codegen.kernels.emulation import running
from tests.support import Lambda, assert_close, thorough, with_statistics

BEST = host_level("int8")
OTHERS = [target for target in (*WITH_DOT_PRODUCTS, *LEVELS.values()) if target.name not in ("cooperlake", BEST.name)]


def layers():
    residual = Lambda(lambda m, x, skip: (m.layer(x) + skip).relu(), layer=nn.Linear(70, 33))
    return side_by_side(
        (nn.Linear(1, 1), (1, 1)),
        (residual, (2, 13, 70), (2, 13, 33)),
        (nn.Linear(3204, 5, bias=False), (14, 3204)),
        (nn.Sequential(nn.Conv2d(3, 20, 7, 2, 3), with_statistics(nn.BatchNorm2d(20))), (1, 3, 15, 12)),
        (nn.Conv2d(18, 7, (3, 2), (1, 2), (2, 0), (2, 3)), (3, 18, 7, 9)),
        (nn.Conv2d(6, 4, 1), (2, 6, 3, 2)),
        (nn.Conv1d(4, 4, 3, padding=1), (2, 4, 5)),
        (nn.Sequential(nn.ZeroPad2d((2, 0, 0, 1)), nn.Conv2d(24, 60, 3, groups=3)), (2, 24, 4, 3)),
        (nn.Conv2d(8, 8, 1, groups=2), (1, 8, 2, 3)),
        (nn.Linear(1088, 40), (45, 1088)),
        (nn.Conv2d(64, 17, 3, padding=1), (2, 64, 2, 19)),
    )


def simulated(model, inputs, **settings):
    options = Options(dtype="int8", **settings)
    unit = unit_of(capture(model, Arguments(inputs), options), options)
    return list(map(torch.from_numpy, unit.reference.simulated([x.numpy() for x in inputs])))


@pytest.mark.parametrize("target", [BEST, *thorough(*OTHERS)], ids=lambda target: target.name)
def test_each_instruction_set_gives_the_simulations_answer_at_the_extremes_too(target):
    model, inputs = layers()
    nn.init.constant_(model.parts[2].weight, 1.0)
    inputs[3][:2] = torch.tensor([[9.0], [0.0]])
    # With few distinct values, none lies so near the middle of two codes that a processor without FMA rounds it apart.
    inputs[-2].copy_(inputs[-2][:3].repeat(15, 1) * 2.0 ** (torch.arange(45)[:, None] // 3 % 5))
    inputs[1][0, 3, 5], inputs[5][1, 2, 3, 4] = torch.inf, torch.nan
    with running(target):
        compiled = runner.compile(model, inputs, dtype="int8", verify=False, threads=2)
        expected = simulated(model, inputs)
    for ours, theirs in zip(results := compiled(*inputs), expected, strict=True):
        assert_close(ours, theirs)
    assert results[1].isnan().any(2).nonzero().tolist() == [[0, 3]]
    assert results[4].isnan().flatten(1).all(1).tolist() == [False, True, False]


def test_one_build_serves_every_size_and_no_image_affects_another():
    model = nn.Conv2d(5, 6, 3, padding=1)
    compiled = runner.compile(model, torch.randn(2, 5, 6, 7), dtype="int8", dynamic_shapes=[["b", None, "h", "w"]])
    x = torch.randn(3, 5, 9, 4) * torch.tensor([1, 100, 0.01]).view(3, 1, 1, 1)
    assert_close(compiled(x), *simulated(model, (x,)))
    assert torch.equal(compiled(x)[2:], compiled(x[2:]))
