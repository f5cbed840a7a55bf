"""Each switch of a recipe changes what is built."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.core.targets import cpu
from runner.parser import options_from_keywords
from tests.support import Lambda, rewritten, with_statistics

IMAGE = torch.randn(1, 64, 28, 28)
TOKENS = torch.randn(1, 6, 16)


def convolution():
    return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), with_statistics(nn.BatchNorm2d(64)), nn.ReLU()).eval()


def attention():
    def forward(m, x):
        return F.scaled_dot_product_attention(
            *(layer(x).unflatten(2, (2, 8)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        )

    return Lambda(forward, q=nn.Linear(16, 16), k=nn.Linear(16, 16), v=nn.Linear(16, 16))


@pytest.mark.parametrize(("level", "blocks"), [(0, []), (1, [4]), (2, [2]), (3, [4])])
def test_wg_level_chooses_the_block(level, blocks):
    fused = rewritten(convolution(), IMAGE, wg_level=level).fused
    assert [op.tiling.block for op in fused[:1] if hasattr(op, "tiling")] == blocks


@pytest.mark.parametrize(
    ("make", "x", "switch", "kernels"),
    [
        (attention, TOKENS, {}, ["Linear", "Attention"]),
        (attention, TOKENS, {"disable_fused_projections": True}, ["Linear"] * 3 + ["Attention"]),
        (attention, TOKENS, {"disable_fa3": True}, ["Linear"]),
        (attention, TOKENS, {"disable_graph_fusion": True}, ["Linear"] * 3),
        (convolution, IMAGE, {"disable_channels_last": True}, []),
    ],
)
def test_a_switch_takes_its_kernels_away(make, x, switch, kernels):
    assert rewritten(make(), x, **switch).kernels == kernels


def test_without_fusion_no_kernel_has_an_epilogue_and_the_answer_is_the_same():
    model = Lambda(
        lambda m, x: m.attend(m.convolve(x).flatten(2)[:, :6, :16]), attend=attention(), convolve=convolution()
    )
    assert not any(op.epilogue.steps for op in rewritten(model, IMAGE, disable_graph_fusion=True, wg_level=0).fused)
    compiled = runner.compile(model, IMAGE, disable_graph_fusion=True, wg_level=0)
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)


@pytest.mark.parametrize(
    ("keywords", "target"),
    [
        ({"disable_avx512": True}, "x86-64-v3"),
        ({"disable_avx_fma3": True}, "x86-64-v2"),
        ({"disable_avx512": True, "target": "x86-64"}, "x86-64"),
        ({"use_arm": True}, "aarch64"),
        ({"use_x86": True}, None),
    ],
)
def test_ceilings_and_architectures_come_to_a_target(keywords, target, monkeypatch):
    monkeypatch.setattr(cpu, "HOST_ARCHITECTURE", "x86_64")
    monkeypatch.setattr(cpu, "host_features", lambda: dict.fromkeys(cpu.LEVELS["x86-64-v4"].features, True))
    assert options_from_keywords(keywords).target == target


@pytest.mark.parametrize(
    "keywords",
    [
        {"use_x86": True, "use_arm": True},
        {"use_x86": True, "use_cuda": True},
        {"disable_avx512": True, "target": "x86-64-v4"},
        {"use_winograd": True, "wg_level": 0},
        {"disable_channels_last": True, "wg_level": 2},
    ],
)
def test_switches_that_cannot_both_hold_are_refused(keywords):
    with pytest.raises(runner.RunnerError, match=r"contradict|must be one of"):
        options_from_keywords(keywords)
