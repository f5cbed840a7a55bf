"""Compares the traced translations of ONNX Runtime's own ops with ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tests.runner.frontend.onnx.graphs import assert_as_onnx_runtime, normal, saved
from tests.runner.frontend.onnx.test_module import traced

GENERATOR = np.random.default_rng(0)
ARRAYS = {
    "x": normal(2, 5, 32), "z": normal(2, 5, 32, seed=1), "kv": normal(2, 5, 16), "image": normal(1, 4, 6, 6),
    "ids": GENERATOR.integers(9, size=(2, 5), dtype=np.int32), "mask": np.tri(2, 5, 2, dtype=np.int32),
    "ends": np.array([5, 3], np.int32), "last": np.array([4, 4], np.int32), "five": np.array(5, np.int32),
    "token": normal(2, 1, 32), "own": normal(2, 1, 16), "cache": normal(2, 1, 4, 16),
    "past": normal(2, 2, 2, 3, 16), "places": np.arange(10).reshape(2, 5) % 7,
}  # fmt: skip
WEIGHTS = {
    "b": normal(32), "g": normal(32, seed=1), "w": normal(32, 96) / 6, "wb": normal(96), "table": normal(9, 32),
    "cos": normal(8, 8), "sin": normal(8, 8, seed=1), "filters": normal(4, 4, 3, 3), "b4": normal(4),
    "nibbles": GENERATOR.integers(256, size=(6, 2, 8), dtype=np.uint8), "scales": normal(12),
    "zeros": GENERATOR.integers(256, size=6, dtype=np.uint8),
}  # fmt: skip
HEADS = "num_heads = 2, kv_num_heads = 1"
NODES = [
    "y = FastGelu(x, b)",
    "y = BiasGelu(x, b)",
    "y = QuickGelu(x)",
    'y, "", "", s = SkipLayerNormalization <epsilon = 1e-5> (x, z, g, b, b)',
    'y, "", "", s = SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, z, g)',
    'y, s = EmbedLayerNormalization(ids, "", table, table, "", g, b, mask)',
    "y = FusedMatMul <transB = 1, alpha = 0.5> (x, z)",
    'y = FusedConv <activation = "Clip", activation_params = [0.0, 6.0], pads = [1, 1, 1, 1]> (image, filters, b4)',
    "y = Attention <num_heads = 2> (x, w, wb, ends)",
    "y = Attention <num_heads = 4> (x, w, wb, mask)",
    'y, s = Attention <num_heads = 2, unidirectional = 1> (x, w, wb, "", past)',
    "y = MultiHeadAttention <num_heads = 2> (token, x, z, wb, mask)",
    f'y, s, t = GroupQueryAttention <{HEADS}, do_rotary = 1> (x, kv, kv, "", "", last, five, cos, sin)',
    f"y, s, t = GroupQueryAttention <{HEADS}, local_window_size = 2> (token, own, own, cache, cache, last, five)",
    "y = RotaryEmbedding(x, places, cos, sin)",
    "y = RotaryEmbedding <interleaved = 1> (x, places, cos, sin)",
    "y = MatMulNBits <K = 32, N = 6, bits = 4, block_size = 16> (x, nibbles, scales)",
    "y = MatMulNBits <K = 32, N = 6, bits = 4, block_size = 16> (x, nibbles, scales, zeros)",
]


@pytest.mark.parametrize("node", NODES)
def test_the_translation_agrees_with_onnx_runtime(node):
    results, call = node.split(" = ", 1)
    used = dict.fromkeys(call.rpartition("(")[2].rstrip(")").split(", "))
    inputs = {name: ARRAYS[name] for name in used if name in ARRAYS}
    types = {name: {"float32": "float"}.get(x.dtype.name, x.dtype.name) for name, x in inputs.items()}
    declared = ", ".join(f"{types[name]}{[*x.shape] or ''} {name}" for name, x in inputs.items())
    weights = {name: WEIGHTS[name] for name in used if name in WEIGHTS}
    model = onnx.load(path := saved(f"g ({declared}) => (float[] y) {{ {results} = com.microsoft.{call} }}", **weights))
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in "st" if name in results)
    onnx.save(model, path)
    assert_as_onnx_runtime(traced(path, *inputs.values())(*inputs.values()), path, *inputs.values())
