"""Compares the kernels for weights in blocks with the simulation, on single layers, and those for a single row."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import runner
from runner.builder.unit_choice import unit_of
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.frontend import program
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from runner.graph.evaluate import evaluate, outputs_of
from runner.graph.ops import blocks, hadamard
from runner.graph.quantization.weight_rounding import quantize
from tests.runner.codegen.kernels.emulation import running
from tests.runner.codegen.kernels.test_integer import BEST, OTHERS
from tests.support import Lambda, assert_close, thorough

ROWS = [["rows"]] * 3


def layers():
    """Returns layers with partial blocks, panels and vectors. Each input is rounded once, so nothing drifts."""

    def forward(m, small, wide, ids):
        return m.tiny(small), (m.wide(m.norm(wide)) + m.other(wide)[:, :1]).relu(), m.table(ids), m.head(small)

    parts = {
        "tiny": nn.Linear(70, 3),
        "wide": nn.Linear(832, 101),
        "other": nn.Linear(832, 16),
        "norm": nn.RMSNorm(832),
    }
    model = Lambda(forward, **parts, table=nn.Embedding(130, 70), head=nn.Linear(70, 130, bias=False))
    model.head.weight = model.table.weight
    # Rotated, these are constant, so that every code is as large as it can be.
    model.other.weight.data[:2] = torch.tensor([[1.0], [-1.0]]) * hadamard.rotation(torch.ones(1)).sum(1).repeat(13)
    return model


def inputs_for(model, rows):
    wide = torch.randn(rows, 832)
    wide[-1] = model.other.weight[0].detach()
    return torch.randn(rows, 70) * 100, wide, torch.randint(130, (rows,))


def unit_for(model, inputs, dtype):
    options = Options(dtype="int4")
    with mock.patch.object(Options, "block_bits", int(dtype[3])):
        return unit_of(capture(model, Arguments(inputs), options), options)


@pytest.fixture
def few_rows(monkeypatch):
    decompose = program.decompose
    monkeypatch.setattr(
        program, "decompose", lambda *args, **kwargs: replace(decompose(*args, **kwargs), has_few_rows=True)
    )


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("dtype", ["int4", "int8"])
@pytest.mark.parametrize("target", [BEST, *thorough(*OTHERS)], ids=lambda target: target.name)
def test_each_instruction_set_gives_the_simulations_answer(target, dtype):
    model = layers()
    with (
        running(target),
        mock.patch.object(Options, "block_bits", int(dtype[3])),
    ):
        fast = runner.compile(model, inputs_for(model, 3), dynamic_shapes=ROWS, dtype="int4", verify=False, threads=2)
    for rows in (1, 2, 7, 13):
        inputs = inputs_for(model, rows)
        simulated = unit_for(model, inputs, dtype).reference.simulated([x.numpy() for x in inputs])
        for ours, theirs in zip(fast(*inputs), map(torch.from_numpy, simulated), strict=True):
            # A value that lies halfway between two codes may go either way, which moves a result by a thousandth.
            assert (ours - theirs).abs().max() < 2e-3 * theirs.abs().max() and (
                ours - theirs
            ).abs().median() < 1e-5 * theirs.abs().max()
    inputs[0][2, 69], inputs[0][5, 0], inputs[0][6] = torch.nan, torch.inf, 0
    result = fast(*inputs)[3]
    assert (~result.isfinite()).all(1).nonzero().tolist() == [[2], [5]] and not result[6].any()


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_the_fused_ops_references_read_the_packed_operands(dtype):
    model = layers()
    unit = unit_for(model, inputs := inputs_for(model, 5), dtype)
    rewritten = unit.rewrite(fallback_order(Options(dtype="int4"))[0])
    values = {name: constant.compute() for name, constant in rewritten.weights.tensors.items()}
    values |= {node.name: x for node, x in zip(rewritten.graph.find_nodes(op="placeholder"), inputs, strict=True)}
    simulated = unit.reference.simulated([x.numpy() for x in inputs])
    for ours, theirs in zip(evaluate(outputs_of(rewritten.graph), values), simulated, strict=True):
        assert_close(ours, torch.from_numpy(theirs))
    assert sum(bool(getattr(node.target, "norm", None)) for node in rewritten.nodes) == 1


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("dtype", ["float32", *thorough("bfloat16")])
def test_one_row_of_floats(dtype, monkeypatch):
    monkeypatch.setattr("runner.core.targets.cpu.WITH_DOT_PRODUCTS", ())  # The activations then stay in float32.
    model = layers().bfloat16().float()
    fast = runner.compile(model, inputs_for(model, 3), dynamic_shapes=ROWS, dtype=dtype, verify=False, threads=2)
    for inputs in (inputs_for(model, rows) for rows in (1, 2)):
        for ours, theirs in zip(fast(*inputs), model(*inputs), strict=True):
            assert_close(ours, theirs.detach())


def error_of(weight, x, bits, samples=None):
    own = quantize(weight, bits, samples)
    ours = blocks.fake_quantize(x) @ blocks.dequantize(own.codes, own.scales).T
    return float((ours - x @ weight.T).norm() / (x @ weight.T).norm())


def test_an_outlier_in_the_input_leaves_its_neighbours_their_precision():
    weight, x = torch.randn(50, 128), torch.randn(200, 128)
    weight[:, 7], x[:, 7] = 0, x[:, 7] * 100
    blocked = x.view(-1, 64)
    scales = blocked.abs().amax(1, keepdim=True) / 127
    plain = ((blocked / scales).round() * scales).view(200, 128) @ weight.T
    rotated = blocks.fake_quantize(x) @ hadamard.rotated(weight).T
    assert (rotated - x @ weight.T).norm() < (plain - x @ weight.T).norm() / 3


def test_samples_make_int4_closer_on_inputs_like_them():
    weight, mixing = torch.randn(50, 192), torch.randn(192, 192) * torch.arange(1, 193)[:, None] ** -1.0
    samples, x = torch.randn(2, 1000, 192) @ mixing
    assert error_of(weight, x, 4, samples) < 0.6 * (rounded := error_of(weight, x, 4)) and rounded < 0.11


def test_int8_is_rounded_to_suit_a_token_that_is_far_larger_than_the_rest():
    weight, samples, first = torch.randn(500, 192), torch.randn(200, 192), torch.zeros(1, 192)
    assert torch.equal(quantize(weight, 8, samples).codes, quantize(weight, 8).codes)
    first[0, 70] = 5000
    assert error_of(weight, first, 8, torch.cat([first, samples])) < error_of(weight, first, 8) / 3
