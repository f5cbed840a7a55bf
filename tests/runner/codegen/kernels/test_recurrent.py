"""Checks the kernel that runs a recurrent layer over any length."""

import torch
from torch import nn

import runner
from tests.gpu.models import side_by_side
from tests.runner.frontend.onnx.graphs import assert_as_onnx_runtime, normal, saved
from tests.support import Lambda, assert_close


def test_pytorchs_layers_take_any_length_and_batch():
    layers = [
        nn.LSTM(5, 19, 2, batch_first=True, bidirectional=True),
        nn.GRU(5, 33, batch_first=True, bias=False),
        nn.RNN(5, 3, batch_first=True, nonlinearity="relu"),
    ]
    model, inputs = side_by_side(*((Lambda(lambda m, x: m.layer(x), layer=layer), (2, 6, 5)) for layer in layers))
    compiled = runner.compile(model, inputs, dynamic_shapes=[["batch", "length"]] * 3, verify=False, threads=2)
    assert compiled.recipe.name == "fused"
    for sizes in ((1, 1), (7, 300)):
        others = [torch.randn(*sizes, 5)] * 3
        for ours, theirs in zip(
            *map(torch.utils._pytree.tree_leaves, (compiled(*others), model(*others))), strict=True
        ):
            assert_close(ours, theirs.detach())


def test_onnxs_forms_with_lengths_and_either_reset():
    text = """g (float[t, b, 5] x, int32[b] n) => (float[] y, float[] c, float[] g, float[] h) {
        y, last, c = LSTM <hidden_size = 3, direction = "bidirectional"> (x, w, r, "", n)
        g = GRU <hidden_size = 4, direction = "reverse"> (x, gw, gr, gb, n)
        unused, h = GRU <hidden_size = 4, linear_before_reset = 1> (x, gw, gr, gb)
    }"""
    shapes = {"w": (2, 12, 5), "r": (2, 12, 3), "gw": (1, 12, 5), "gr": (1, 12, 4), "gb": (1, 24)}
    path = saved(text, **{name: normal(*shape) / 3 for name, shape in shapes.items()})
    compiled = runner.compile(path, (normal(4, 2, 5), torch.tensor([4, 2]).int().numpy()), dynamic=True, verify=False)
    inputs = normal(70, 3, 5), torch.tensor([1, 70, 33]).int().numpy()
    assert compiled.recipe.name == "fused" and compiled.signature.inputs[0].shape[0] == "t"
    assert_as_onnx_runtime(compiled(*inputs), path, *inputs)
