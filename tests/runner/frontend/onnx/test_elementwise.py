"""Tests values that IREE's own lowering gets wrong. Models are compiled for benign ones, so verification is no help."""

import numpy as np
import pytest

import runner
from tests.runner.frontend.onnx.graphs import assert_as_onnx_runtime, saved

CALLS = {
    "uint8": (["Div(a, b)", "Mod(a, b)", "Mod <fmod = 1> (a, b)"], [129, 216, 7], [2, 5, 200]),
    "int32": (["Neg(a)", "Div(a, b)", "Mod(a, b)"], [568098751, -7, 7], [3, 2, -2]),
    "int64": (["Pow(a, b)"], [-3, 0, 7], [3, 0, 11]),
    "float": (
        ["Pow(a, b)", "Pow(a, five)", "Max(a, b)", "Min(a, b)", "Mod <fmod = 1> (a, b)", "Asinh(a)", "Sign(a)"],
        [-2, -2, -2, 0, np.nan, 0.9, -1e6],
        [3, 2, 0.5, 0, 1, 0.1, 1],
    ),
}


def model(kind, size, calls):
    outputs, nodes = ", ".join(f"y{n}" for n in range(len(calls))), " ".join(f"y{n} = {c}" for n, c in enumerate(calls))
    return saved(f"g ({kind}[{size}] a, {kind}[{size}] b) => ({outputs}) <float five = {{5}}> {{ {nodes} }}")


@pytest.mark.parametrize("kind", CALLS)
def test_edge_values_are_as_in_onnx_runtime(kind):
    calls, *values = CALLS[kind]
    a, b = np.array(values, kind.replace("float", "float32"))
    path = model(kind, len(a), calls)
    assert_as_onnx_runtime(runner.compile(path, (np.full_like(a, 3), np.full_like(b, 2)))(a, b), path, a, b)


def test_the_top_bit_of_an_unsigned_integer_is_no_sign():
    path, (a, b) = model("uint32", 2, ["Div(a, b)", "Max(a, b)"]), np.array([[2**32 - 2, 6], [3, 2**31]], np.uint32)
    assert_as_onnx_runtime(runner.compile(path, (np.array([4, 6], np.uint32),) * 2)(a, b), path, a, b)
