"""Tests that activations stay in 8 bits between calibrated layers, and that this changes no rounding.

Every weight and scale here is a small multiple of a power of two. No sum is then rounded, and the kernels must agree
with the simulation to the bit, however many layers follow each other.
"""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import runner
from runner.builder.unit_choice import unit_of
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.core.targets.cpu import LEVELS, CpuTarget, host_level
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from runner.graph.evaluate import evaluate, outputs_of
from runner.graph.ops.fused import FusedOp
from runner.graph.quantization import scheme
from tests.support import Lambda, thorough

CALIBRATED = {"dtype": "int8", "activation_ranges": "calibrated"}
UNITS = [host_level("int8"), *thorough(LEVELS["aarch64"])]
"""aarch64's kernels name no instruction of its own, and so run on any host."""


@pytest.fixture(autouse=True)
def with_exact_scales(monkeypatch, poisoned):
    def calibrated(*args, original=scheme.calibrated):
        """Rounds each scale down, so that some values are clamped too."""
        return {name: torch.stack([2 ** own[0].log2().floor(), own[1]]) for name, own in original(*args).items()}

    monkeypatch.setattr(scheme, "calibrated", calibrated)


def exact(model):
    for weight in model.parameters():
        weight.data = torch.randint(-40, 41, weight.shape) / 256
        if weight.dim() > 1:
            weight.data.flatten(1)[:, 0] = 127 / 256
    return model


def residual(main, shortcut=None, after=torch.relu):
    return Lambda(lambda m, x: after(m.main(x) + m.shortcut(x)), main=main, shortcut=shortcut or nn.Identity())


def resnet():
    def block(channels, filters, stride):
        return nn.Sequential(
            nn.Conv2d(channels, filters, 3, stride, 1), nn.ReLU(), nn.Conv2d(filters, filters, 3, 1, 1)
        )

    blocks = residual(block(18, 18, 1)), residual(block(18, 24, 2), nn.Conv2d(18, 24, 1, 2))
    tail = nn.Conv2d(24, 16, 3, 1, 2, 2, groups=2), nn.ReLU(), nn.Conv2d(16, 5, 1)
    return nn.Sequential(nn.Conv2d(3, 18, 5, 1, 2), nn.MaxPool2d(3, 2, 1, ceil_mode=True), *blocks, *tail)


def mobilenet():
    """Pads as a model from TensorFlow does, with more after the image than before it."""

    def block(channels, filters, *depthwise):
        wide = 3 * channels
        expand, project = nn.Conv2d(channels, wide, 1), nn.Conv2d(wide, filters, 1)
        middle = nn.Conv2d(wide, wide, *depthwise[1:], groups=wide)
        return nn.Sequential(expand, nn.ReLU6(), nn.ZeroPad2d(depthwise[0]), middle, nn.Hardtanh(-0.5, 2), project)

    same = residual(block(7, 7, 0, (5, 3), 1, (2, 2), (1, 2)), after=lambda x: x)
    stem = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 6, 3, 2)
    return nn.Sequential(*stem, block(6, 7, (0, 1, 1, 2), 3, 2), same, nn.Conv2d(7, 3, 1))


def unit_for(model, *inputs, dynamic_shapes=None, **settings):
    options = Options(**CALIBRATED | settings)
    return unit_of(capture(model, Arguments(inputs, dynamic_shapes=dynamic_shapes), options), options)


def simulated(unit, *inputs):
    return torch.from_numpy(unit.reference.simulated([x.numpy() for x in inputs])[0])


def kernels(unit, *inputs):
    """Names each kernel, with a star if it stores codes, and checks their references against the simulation."""
    rewritten = unit.rewrite(fallback_order(Options(dtype="int8"))[0])
    values = {
        spec.name: torch.from_numpy(x) for spec, x in zip(rewritten.weights.specs, rewritten.weights, strict=True)
    }
    values |= {node.name: x for node, x in zip(rewritten.graph.find_nodes(op="placeholder"), inputs, strict=True)}
    torch.testing.assert_close(evaluate(outputs_of(rewritten.graph), values)[0], simulated(unit, *inputs))
    ops = [node.target for node in rewritten.graph.nodes if isinstance(node.target, FusedOp)]
    return [op.__name__ + "*" * bool(getattr(op, "result", None)) for op in ops]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", UNITS, ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("make", "others", "in_float32"), [(resnet, {"quantized_max_pool*"}, 2), (mobilenet, {"quantized_depthwise*"}, 1)]
)
def test_a_network_is_quantized_once_and_nan_still_reaches_its_output(make, others, in_float32, target):
    model, x = exact(make()), torch.randn(3, 3, 21, 38)
    names = kernels(unit := unit_for(model, x), x)
    assert (names.count("quantize*"), names.count("integer_product")) == (1, in_float32)
    assert set(names) == {"quantize*", "integer_product", "integer_product*", *others}
    with mock.patch.object(CpuTarget, "vector_unit", target.vector_unit):
        compiled = runner.compile(model, x, verify=False, threads=2, **CALIBRATED)
    x = torch.randn_like(x)
    x[1, 2, 20, 37] = torch.inf
    assert_same(y := compiled(x), simulated(unit, x))
    assert y.isnan().flatten(1).all(1).tolist() == [False, True, False] and len(y[0].unique()) > 20


@pytest.mark.thorough
@pytest.mark.parametrize("make", [resnet, mobilenet])
def test_one_build_serves_every_size(make):
    model, example, shapes = exact(make()), torch.randn(2, 3, 40, 48), [["b", None, "h", "w"]]
    compiled = runner.compile(model, example, dynamic_shapes=shapes, verify=False, **CALIBRATED)
    unit = unit_for(model, example, dynamic_shapes=shapes)
    for sizes in [(1, 3, 17, 18), (3, 3, 22, 61), (2, 3, 35, 94)]:
        assert_same(compiled(x := torch.randn(sizes)), simulated(unit, x))


@pytest.mark.parametrize("join", [torch.add, torch.div])
def test_a_value_that_could_bring_its_own_nan_is_stored_in_float32_first(join):
    """Codes cannot hold NaN, so rounding in the first layer's epilogue would hide it."""
    layers = {"first": nn.Conv2d(4, 8, 1), "second": nn.Conv2d(8, 4, 1)}
    if join is torch.add:
        model, inputs = (
            Lambda(lambda m, x, y: m.second(m.first(x) + y), **layers),
            [torch.randn(1, n, 1, 1) for n in (4, 8)],
        )
    else:
        model, inputs = Lambda(lambda m, x: m.second((y := m.first(x)) / (y + 9)), **layers), [torch.randn(1, 4, 3, 3)]
    assert kernels(unit_for(exact(model), *inputs), *inputs) == ["quantize*", "integer_product"] * 2


@pytest.mark.parametrize(
    ("pool", "is_rounded"),
    [([nn.MaxPool2d(3, 1, 1)], True), ([nn.AvgPool2d(2, 1, 1), nn.ZeroPad2d((0, -1) * 2)], False)],
    ids=["max", "average"],
)
def test_a_residual_that_no_int8_kernel_can_add_is_dequantized_or_never_rounded(pool, is_rounded):
    first, second = nn.Conv2d(4, 6, 1), nn.Conv2d(6, 6, 3, 1, 1)
    model = exact(nn.Sequential(first, residual(nn.Sequential(second, *pool))))
    unit = unit_for(model, x := torch.randn(2, 4, 5, 3))
    assert ("dequantize" in kernels(unit, x)) == is_rounded
    assert_same(runner.compile(model, x, verify=False, **CALIBRATED)(x), simulated(unit, x))


def test_a_perceptron_keeps_codes_between_its_layers_only_with_fixed_ranges():
    model, x = exact(nn.Sequential(nn.Linear(9, 70), nn.ReLU(), nn.Linear(70, 3))), torch.randn(2, 7, 9)
    unit = unit_for(model, x)
    assert kernels(unit, x) == ["quantize*", "integer_product*", "integer_product"]
    assert kernels(unit_for(model, x, activation_ranges="dynamic"), x) == ["quantize*", "integer_product"] * 2
    compiled = runner.compile(model, x, verify=False, **CALIBRATED)
    x[1, 4, 0] = torch.nan
    assert_same(compiled(x), simulated(unit, x))


def test_a_depthwise_convolution_reads_codes_only_if_a_layer_can_write_them():
    depthwise, x = nn.Conv2d(8, 8, 3, groups=8), torch.randn(1, 8, 6, 6)
    assert kernels(unit_for(nn.Sequential(depthwise, nn.Conv2d(8, 4, 1)), x), x)[0] == "depthwise"
    model = nn.Sequential(nn.Conv2d(8, 8, 1), depthwise)
    assert kernels(unit_for(model, x, activation_ranges="dynamic"), x)[-1] == "depthwise"


def test_an_input_with_factors_is_rounded_once_and_before_its_pooling():
    block = residual(nn.Conv2d(8, 12, 3, 1, 1), nn.Conv2d(8, 12, 1))
    model = exact(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), block))
    x, names = torch.randn(2, 3, 13, 16), ("3.main", "3.shortcut")
    ranges = {name: {"data_type": "INT8", "input_scale": 1 / 16} for name in names}
    ranges["0"] = {"data_type": "INT8", "input_scale": 1 / 32, "input_zero_point": 128}
    factors = {name: {"input_factors": [1, 2, 4, 1, 2, 1, 1, 2]} for name in names}
    Path("quant.json").write_text(json.dumps({"op_info": ranges, "corrections": factors}))
    unit = unit_for(model, x, quant_file="quant.json")
    assert kernels(unit, x) == ["quantize*", "integer_product*", "quantized_max_pool*", *["integer_product"] * 2]
    assert (simulated(unit, x) - model(x)).norm() < 0.03 * model(x).norm()
