import math

import pytest
import torch
from torch import nn

import runner
from tests.support import Lambda, assert_close, rewritten

LOWEST = torch.finfo(torch.float32).min


def heads():
    return torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 4)


def blinding():
    """Returns a mask under which the first sample's queries see no key at all."""
    return torch.arange(7) < torch.tensor([0, 4]).view(2, 1, 1, 1)


def guarded(probabilities):
    return torch.where(probabilities.isnan(), 0.0, probabilities)


def causal(scores):
    return scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)


PROBABILITIES = {
    "plain": lambda s, m: s.softmax(-1),
    "scaled": lambda s, m: (s / 3 * 0.5).softmax(-1),
    "biased": lambda s, m: ((1 - m.float()) * LOWEST + s / 3).softmax(3),
    "filled": lambda s, m: s.masked_fill(~m, LOWEST).softmax(-1),
    "blind rows give NaN": lambda s, m: s.masked_fill(~m, -math.inf).softmax(-1),
    "blind rows give NaN from a bias": lambda s, m: (s + torch.where(m, 0.0, -math.inf)).softmax(-1),
    "blind rows are guarded": lambda s, m: guarded((s + torch.where(m, 0.0, -math.inf)).softmax(-1)),
    "two masks": lambda s, m: (causal(s) + torch.where(m, 0.0, LOWEST)).softmax(-1),
    "heads merged": lambda s, m: (s + m.float()).flatten(0, 1).softmax(-1).view(s.shape),
}
OTHERS = {
    "another axis": lambda s, m: s.softmax(-2),
    "a fill that a score would show through": lambda s, m: s.masked_fill(~m, -1e4).softmax(-1),
    "a scaled mask": lambda s, m: ((s + m.float()) * 2).softmax(-1),
    "NaN made one": lambda s, m: (lambda p: torch.where(p.isnan(), 1.0, p))((s + m.float().log()).softmax(-1)),
    "rows regrouped": lambda s, m: s.view(2, 3, 7, 5).softmax(-1).view(s.shape),
    "a mask made of the scores": lambda s, m: s.masked_fill(s < 0, LOWEST).softmax(-1),
}


def attention(probabilities):
    return Lambda(lambda _, q, k, v, mask: probabilities(q @ k.mT, mask) @ v)


@pytest.mark.parametrize("name", PROBABILITIES)
def test_written_attention_becomes_the_kernel(name):
    result = rewritten(attention(PROBABILITIES[name]), *heads(), blinding())
    assert result.kernels == ["Attention"] and "bmm" not in result.others


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_looks_like_attention_is_left(name):
    assert rewritten(attention(OTHERS[name]), *heads(), blinding()).kernels == []


def test_probabilities_that_are_needed_are_left():
    model = Lambda(lambda _, q, k, v: (lambda p: (p @ v, p))((q @ k.mT).softmax(-1)))
    assert rewritten(model, *heads()).kernels == []


def test_scales_and_causality_go_into_the_kernel():
    result = rewritten(Lambda(lambda _, q, k, v: causal((q * 0.5) @ (k.mT / 4)).softmax(-1) @ v), *heads())
    (op,) = result.fused
    assert (op.scale, op.causal, op.mask) == (0.125, True, None) and "mul" not in result.others


def test_the_kernel_gives_nan_for_a_blind_row_at_every_size():
    model, length = attention(PROBABILITIES["blind rows give NaN"]), {2: "keys"}
    compiled = runner.compile(model, (*heads(), blinding()), dynamic_shapes=({}, length, length, {3: "keys"}))
    q, k, v = heads()
    inputs = q, k[:, :, :6], v[:, :, :6], blinding()[..., :6]
    assert compiled.recipe.name == "fused" and compiled(*inputs)[0].isnan().all()
    assert_close(compiled(*inputs), model(*inputs))


def mean(x, axes=-1):
    return x.mean(axes, keepdim=True)


NORMS = {
    "divided": lambda x: (x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-5).sqrt(),
    "multiplied": lambda x: (mean((x - mean(x)) * (x - mean(x))) + 0.5).rsqrt() * (x - mean(x)),
    "by var": lambda x: (x - mean(x)) * (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt().reciprocal(),
    "two axes": lambda x: (x - mean(x, (1, 2))) / (mean((x - mean(x, (1, 2))) ** 2, (1, 2)) + 1e-5).sqrt(),
}
RMS_NORMS = {
    "written": lambda x: x * (mean(x.pow(2)) + 1e-6).rsqrt(),
    "torch's": lambda x: torch.rms_norm(x, (5, 12)),
    "about a mean of other axes": lambda x: (x - mean(x)) / (mean((x - mean(x)) ** 2, (1, 2)) + 1e-5).sqrt(),
    "about another mean": lambda x: (x - mean(2 * x)) / (mean((x - mean(2 * x)) ** 2) + 1e-5).sqrt(),
}
NOT_NORMS = {
    "a middle axis": lambda x: (x - mean(x, 1)) / (mean((x - mean(x, 1)) ** 2, 1) + 1e-5).sqrt(),
    "unbiased": lambda x: (x - mean(x)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "epsilon outside": lambda x: (x - mean(x)) / (mean((x - mean(x)) ** 2).sqrt() + 0.5),
    "another's squares": lambda x: x * (mean((x + 1) ** 2) + 1e-5).rsqrt(),
    "times the root": lambda x: (x - mean(x)) * (mean((x - mean(x)) ** 2) + 1e-5).sqrt(),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_written_norm_becomes_the_kernel(name):
    model = Lambda(lambda self, x: NORMS[name](x) * self.scale, scale=nn.init.normal_(torch.empty(12)))
    result = rewritten(model, torch.randn(2, 5, 12) + 3)
    assert result.kernels == ["LayerNorm"] and "mean" not in result.others


@pytest.mark.parametrize("name", RMS_NORMS)
def test_a_norm_with_no_mean_becomes_its_own_kernel(name):
    assert rewritten(Lambda(lambda _, x: RMS_NORMS[name](x)), torch.randn(2, 5, 12) + 3).kernels == ["RmsNorm"]


@pytest.mark.parametrize(
    ("turned", "kernels"),
    [
        (lambda x: torch.cat([-x[..., 3:], x[..., :3]], -1), ["Rotary"]),
        (lambda x: torch.cat([-x[..., :3], x[..., 3:]], -1), []),
        (lambda x: torch.cat([x[..., 3:], -x[..., :3]], -1), []),
        (lambda x: torch.cat([-x[..., 2:], x[..., :2]], -1), []),
        (lambda x: torch.cat([-x[..., 1::2], x[..., ::2]], -1), []),
    ],
)
def test_only_a_rotation_of_halves_is_the_rotary_kernel(turned, kernels):
    model = Lambda(lambda _, x, cos, sin: sin * turned(x) + x * cos)
    assert rewritten(model, torch.randn(2, 4, 6), *torch.randn(2, 4, 6)).kernels == kernels


@pytest.mark.parametrize("name", NOT_NORMS)
def test_what_only_looks_like_a_norm_is_left(name):
    assert rewritten(Lambda(lambda _, x: NOT_NORMS[name](x)), torch.randn(2, 5, 12) + 3).kernels == []
