"""Builds the files that ONNX Runtime's quantizer writes."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import runner
from runner.builder.unit_choice import unit_of
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.graph.ops.fused import FusedOp
from tests.runner.frontend.onnx.graphs import normal, saved
from tests.runner.frontend.onnx.test_module import traced
from tests.runner.frontend.onnx.test_source import captured

NETWORK = """g (float[n, 3, 10, 10] x) => (float[n, 5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b)   r = Relu(a)
    d = Conv <group = 8, pads = [1, 1, 1, 1]> (r, w2, b)   c = Conv(d, w3, b)   s = Add(c, r)
    m = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (s)   p = GlobalAveragePool(m)   f = Flatten(p)
    h = MatMul(f, w4)   t = Sigmoid(h)   y = Gemm <transB = 1> (t, w5, b5)
}"""
SHAPES = {
    "w1": (8, 3, 3, 3),
    "w2": (8, 1, 3, 3),
    "w3": (8, 8, 1, 1),
    "w4": (8, 12),
    "w5": (5, 12),
    "b": (8,),
    "b5": (5,),
}
X = normal(2, 3, 10, 10)
STATIC = {
    "qdq": (13, {}),
    "qdq at opset 11": (11, {}),
    "qdq for each channel": (17, {"per_channel": True, "activation_type": QuantType.QUInt8}),
    "unsigned weights": (17, {"weight_type": QuantType.QUInt8, "activation_type": QuantType.QUInt8}),
    "operators": (17, {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}),
    "4-bit weights": (21, {"weight_type": QuantType.QInt4}),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.rest = iter([{"x": X}])

    def get_next(self):
        return next(self.rest, None)


def quantized(opset, settings):
    path = saved(NETWORK, opset, **{name: normal(*shape) / 3 for name, shape in SHAPES.items()})
    if settings is None:
        quantization.quantize_dynamic(path, "quantized.onnx", weight_type=QuantType.QUInt8)
    else:
        quantization.quantize_static(path, "quantized.onnx", Samples(), **settings)
    return "quantized.onnx"


def kernels(path):
    options = Options()
    nodes = unit_of(captured(path, X), options).rewrite(fallback_order(options)[0]).nodes
    return [type(node.target).__name__ for node in nodes if isinstance(node.target, FusedOp)]


def assert_within_a_step(actual, path, x):
    """A difference in the last bit may move a value to the next of its 256 codes."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.add_session_config_entry("session.x64quantprecision", "1")
    (expected,) = onnxruntime.InferenceSession(path, settings).run(None, {"x": x})
    np.testing.assert_allclose(np.asarray(actual).reshape(expected.shape), expected, atol=np.ptp(expected) / 200)


@pytest.mark.parametrize("name", [*STATIC, "dynamic"])
def test_every_layer_gets_an_integer_kernel_and_the_files_own_scales(name):
    path = quantized(*STATIC.get(name, (17, None)))
    assert_within_a_step(traced(path, X)(X)[0], path, X)
    found = kernels(path)
    assert found.count("IntegerProduct") >= 4 and not {"Linear", "Convolution"} & set(found)


def test_sixteen_bit_activations_stay_in_float32_kernels():
    path = quantized(21, {"activation_type": QuantType.QUInt16})
    assert_within_a_step(traced(path, X)(X)[0], path, X)
    assert "IntegerProduct" not in kernels(path)


@pytest.mark.parametrize("name", ["qdq for each channel", "dynamic"])
def test_a_build_is_verified_and_serves_other_batches(name):
    compiled = runner.compile(path := quantized(*STATIC.get(name, (17, None))), (X,), dynamic=True)
    assert compiled.recipe.name == "fused" and compiled.verification.verified
    assert_within_a_step(compiled(x := normal(5, 3, 10, 10)), path, x)
