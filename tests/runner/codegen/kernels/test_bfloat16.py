"""Checks the kernels that multiply in bfloat16. Their operands are exact in that type, so single layers are exact."""

import pytest
import torch
from torch import nn

import runner
from runner.builder.unit_choice import unit_of
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.core.targets.cpu import WITH_DOT_PRODUCTS
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from runner.graph.nodes import value
from runner.graph.ops.fused import FusedOp
from tests.gpu.models import attention, channels_last, linear, side_by_side
from tests.runner.codegen.kernels.emulation import running
from tests.support import Lambda, assert_close

AMX, PAIRS = WITH_DOT_PRODUCTS[:2]
each_target = pytest.mark.parametrize("target", [AMX, PAIRS], ids=lambda target: target.name)


def exact(model, inputs):
    return model.bfloat16().float().requires_grad_(False), tuple(x.bfloat16().float() for x in inputs)


def built(target, model, inputs, **settings):
    with running(target):
        compiled = runner.compile(model, inputs, dtype="bfloat16", threads=2, bisect_timeout=0, **settings)
    assert (compiled.recipe.name, compiled.recipe.has_bfloat16_dot) == ("fused", True)
    return compiled


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def tied():
    model = Lambda(
        lambda m, x: m.head(m.table((x.abs() * 9).long() % 37)), table=nn.Embedding(37, 6), head=nn.Linear(6, 37)
    )
    model.head.weight = model.table.weight
    return model, (5,)


@each_target
def test_layers_are_exact(target):
    model, inputs = exact(
        *side_by_side(
            linear(5, 7, 3),
            linear(1, 64, 33),
            linear(19, 32, 16, nn.GELU()),
            linear(75, 1600, 53),
            tied(),
            (nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 15, 37)),
            (channels_last(nn.Conv2d(32, 40, (3, 2), (1, 2), 1)), (2, 5, 39, 32)),
            (channels_last(nn.Conv2d(64, 8, 1, groups=2)), (1, 7, 7, 64)),
            (channels_last(nn.Conv2d(6, 8, 2, groups=2)), (1, 4, 4, 6)),
        )
    )
    for actual, expected in zip(built(target, model, inputs, verify=False)(*inputs), model(*inputs), strict=True):
        assert_close(actual, expected)


def test_attention_packs_any_number_of_keys_and_features():
    parts = [
        attention(2, 1, 2, 37, 37, 34, 7, causal=True),
        attention(1, 1, 1, 70, 301, 128, 128, mask=(1, 1, 301, 1)),
        attention(1, 2, 1, 5, 1, 2, 20),
        attention(1, 1, 1, 9, 9, 5, 5),
    ]
    model, inputs = exact(*side_by_side(*parts))
    inputs[6][0, 0, :250] = -torch.inf
    for actual, expected in zip(built(PAIRS, model, inputs, verify=False)(*inputs), model(*inputs), strict=True):
        assert error(actual, expected) < 3e-3


@each_target
def test_a_padded_batch_of_any_size_is_verified(target):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    model = Lambda(lambda m, x, mask: m.layer(x, src_key_padding_mask=mask == 0) * mask[..., None], layer=layer)

    def inputs(*lengths):
        return torch.randn(len(lengths), max(lengths), 32), (
            torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        ).float()

    compiled = built(target, model, inputs(9, 4), dynamic_shapes=[["batch", "length"]] * 2)
    assert compiled.verification.verified
    for own in (inputs(1), inputs(40, 3, 21)):
        assert error(compiled(*own), model(*own).detach()) < 6e-3


def test_only_what_is_multiplied_is_stored_in_bfloat16():
    def block(m, x):
        x = x + m.first(m.norm(x))
        return x + m.last(m.second(m.norm(x)).relu())

    model = Lambda(block, norm=nn.LayerNorm(8), first=nn.Linear(8, 8), second=nn.Linear(8, 6), last=nn.Linear(6, 8))
    options = Options(dtype="bfloat16")
    unit = unit_of(capture(model, Arguments((torch.randn(3, 8),)), options), options)
    nodes = [node for node in unit.rewrite(fallback_order(options, PAIRS)[0]).nodes if isinstance(node.target, FusedOp)]
    assert [value(node).dtype.itemsize for node in nodes] == [2, 4, 2, 2, 4]
