"""Compares the traced, uncompiled translation with ONNX Runtime, on the forms that ONNX's node cases lack."""

from pathlib import Path

import numpy as np
import pytest
import torch

from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.frontend.onnx.source import OnnxSource
from tests.runner.frontend.onnx.graphs import assert_as_onnx_runtime, normal, saved

X = normal(2, 4, 5, 6)
WEIGHTS = {"w": normal(4, 3, 3, 2), "b": normal(6), "rw": normal(2, 12, 6), "rr": normal(2, 12, 3)}
BODIES = {
    "softmax over the last axes": (11, "y = Softmax <axis = 1> (x)"),
    "attributes that became inputs": (9, "s = Slice <starts = [1], ends = [-1], axes = [2]> (x)"
        "p = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 2.0> (s) y = Clip <min = -0.5> (p)"),
    "upsample": (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)'),
    "resize at opset 10": (10, "s = Constant <value = float[4] {1, 1, 0.6, 2}> () y = Resize(x, s)"),
    "slices backwards": (13, "s = Constant <value_ints = [9, -2]> () e = Constant <value_ints = [-99, 0]> ()"
        "a = Constant <value_ints = [2, 3]> () d = Constant <value_ints = [-2, -1]> () y = Slice(x, s, e, a, d)"),
    "transposed in groups": (13, "y = ConvTranspose <group = 2, strides = [2, 3], dilations = [2, 1],"
        "pads = [1, 0, 5, 1], output_padding = [1, 2]> (x, w, b)"),
    "lstm with lengths": (14, "s = Constant <value_ints = [20, 2, 6]> () r = Reshape(x, s)"
        "n = Constant <value = int32[2] {20, 7}> ()"
        'y = LSTM <hidden_size = 3, direction = "bidirectional"> (r, rw, rr, "", n)'),
    "a dead node that has no translation": (13, "unused = NonZero(x) y = Neg(x)"),
    "nodes out of order": (13, "y = Exp(n) n = Neg(x)"),
    "a branch on a size": (13, "n = Size(x) k = Constant <value_int = 9> () c = Greater(n, k)"
        "y = If (c) <then_branch = t () => (float[] p) { p = Add(x, b) },"
        "else_branch = e () => (float[] q) { q = Neg(x) }>"),
    "attention": (23, "y = Attention <is_causal = 1> (x, x, x)"),
    "rms norm": (23, "y = RMSNormalization(x, b)"),
    "a function of the model's own": (17, 'y = own.Twice(x) } <domain: "own", opset_import: ["": 17]>'
        "Twice (a) => (c) { c = Add(a, a)"),
}  # fmt: skip


def traced(path, *inputs, **settings):
    program = OnnxSource(Path(path)).capture(Arguments(inputs), Options(**settings))
    run = program.exported.module()
    return lambda *arrays: run(*map(torch.from_numpy, arrays))


@pytest.mark.parametrize("name", BODIES)
def test_the_translation_agrees_with_onnx_runtime(name):
    opset, body = BODIES[name]
    path = saved(f"g (float[2, 4, 5, 6] x) => (float[] y) {{ {body} }}", opset, **WEIGHTS)
    assert_as_onnx_runtime(traced(path, X)(X), path, X)


def test_shape_arithmetic_follows_dynamic_sizes():
    text = """g (float[batch, length] x) => (float[] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] any = {-1}, int64[1] two = {2}> {
        sizes = Shape(x)
        length = Gather(sizes, one)
        positions = Range(zero, length, one)
        row = Unsqueeze(length, first)
        twice = Mul(row, two)
        asked = Concat <axis = 0> (twice, any)
        rank = Shape(asked)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)
        is_open = Equal(asked, any)
        wanted = Where(is_open, ones, asked)
        grid = Expand(positions, wanted)
        floats = Cast <to = 1> (grid)
        y = Concat <axis = 0> (x, floats)
    }"""
    path, other = saved(text), normal(5, 7)
    assert_as_onnx_runtime(traced(path, normal(2, 3), dynamic=True)(other), path, other)


@pytest.mark.parametrize("op", ["Div", "Mod <fmod = 1>"])
def test_arithmetic_on_a_size_rounds_a_negative_number_towards_zero(op):
    text = f"""g (float[length] x) => (float[] y) <int64 nine = {{9}}, int64 two = {{2}}> {{
        sizes = Shape(x)
        less = Sub(sizes, nine)
        part = {op} (less, two)
        floats = Cast <to = 1> (part)
        y = Add(x, floats)
    }}"""
    path, other = saved(text), normal(6)
    assert_as_onnx_runtime(traced(path, normal(4), dynamic=True)(other), path, other)


def test_an_index_beyond_its_own_axis_is_caught_though_it_names_a_row():
    path = saved("g (float[3, 4] x, int64[1, 2] at) => (float[1] y) { y = GatherND(x, at) }")
    run, x = traced(path, normal(3, 4), np.array([[0, 0]])), normal(3, 4)
    assert run(x, np.array([[1, -1]]))[0].item() == x[1, 3]
    with pytest.raises(IndexError):
        run(x, np.array([[0, 4]]))
