"""Tests --dtype int8 as a user meets it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import runner
from runner.builder.unit_choice import unit_of
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.errors import RunnerWarning, UsageError, VerificationError
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from runner.graph.evaluate import evaluate, outputs_of
from tests.support import assert_close, mlp, tankrun

X = torch.linspace(-1, 1, 40).reshape(5, 8).sin()


def int8_unit(model, *inputs, quant=None, **settings):
    if quant is not None:
        Path("quant.json").write_text(quant if isinstance(quant, str) else json.dumps(quant))
    options = Options(dtype="int8", quant_file=None if quant is None else "quant.json", **settings)
    return unit_of(capture(model, Arguments(inputs), options), options)


def kernels(built):
    nodes = built.rewrite(fallback_order(Options(dtype="int8"))[0]).graph.nodes
    return [node.target for node in nodes if hasattr(node.target, "flops")]


def test_a_transformer_is_verified_and_its_error_against_float32_is_shown(tiny_bert, capfd):
    with pytest.warns(RunnerWarning, match="off the original"):
        runner.compile(mlp(), X, dtype="int8", quant_file=narrow_file())
    status, result, _ = tankrun(capfd, "compile", tiny_bert[1], "--dtype", "int8", "--input-shape", "2,9", "-o", "out")
    assert (status, result["verified"]) == (0, True)
    assert result["relative_error"] < result["quantization_error"] and 1e-3 < result["quantization_error"] < 0.1
    assert runner.load("out").verification.quantization_error == result["quantization_error"]
    assert Path("out/model.mlir").read_text().count("flow.dispatch @integer_product") == 5


def narrow_file():
    Path("narrow.json").write_text(json.dumps({"quant_info": {"1": {"tensor_min": 0, "tensor_max": 0.01}}}))
    return "narrow.json"


def test_a_wrong_kernel_is_caught(monkeypatch):
    monkeypatch.setattr("runner.codegen.kernels.cpu.quantized.MAX_CODE", 127)
    with pytest.raises(VerificationError, match="against a simulation of int8"):
        runner.compile(nn.Linear(8, 4), X, dtype="int8", activation_ranges="calibrated")


def test_calibration_takes_the_whole_file_and_new_ranges_need_no_compile(compiles):
    layer = nn.Linear(8, 4)
    for name, peak in (("small.npy", 2), ("large.npy", 3)):
        np.save(name, torch.cat([X, X * peak]).numpy())
    small, large = (
        runner.compile(layer, dtype="int8", inputs=name, batch_size=3) for name in ("small.npy", "large.npy")
    )
    x = X[:3] * 3
    with torch.no_grad():
        torch.testing.assert_close(large(x), layer(x), atol=0.03, rtol=0)
        torch.testing.assert_close(small(x), layer(x.clamp(2 * X.min(), 2 * X.max())), atol=0.03, rtol=0)
    assert len(compiles) == 1


def test_ranges_are_found_in_each_call_or_calibrated_as_asked():
    layer, x = nn.Linear(8, 4), [X.numpy() * 9]
    dynamic, clamped = (int8_unit(layer, X, activation_ranges=how).reference for how in ("dynamic", "calibrated"))
    errors = [abs(own.simulated(x)[0] - layer(X * 9).detach().numpy()).max() for own in (dynamic, clamped)]
    assert errors[0] < 0.1 < 1 < errors[1]


def test_a_file_gives_a_layers_qparams_its_weight_scales_and_its_precision():
    model = mlp()
    info = {"1": {"scale": 0.25, "zero_point": 3}, "2.weight": {"per_channel": True, "sym": True, "scale": [0.125] * 4}}
    built = int8_unit(model, X, quant={"quant_info": info, "op_info": {"0": {"data_type": "FLOAT32"}}})
    with torch.no_grad():
        expected = (model[:2](X) * 4).round() / 4 @ ((model[2].weight * 8).round() / 8).T + model[2].bias
    assert_close(torch.from_numpy(built.reference.simulated([X.numpy()])[0]), expected)
    rewritten = built.rewrite(fallback_order(Options(dtype="int8"))[0])
    values = {
        spec.name: torch.from_numpy(array)
        for spec, array in zip(rewritten.weights.specs, rewritten.weights, strict=True)
    }
    (placeholder,) = rewritten.graph.find_nodes(op="placeholder")
    assert_close(evaluate(outputs_of(rewritten.graph), values | {placeholder.name: X})[0], expected)
    assert [op.__name__ for op in kernels(built)] == ["linear", "quantize", "integer_product"]


def test_each_layer_may_have_a_precision_of_its_own():
    kinds = ["INT4", "INT8", "BFLOAT16", "INT16", "FLOAT32"]
    model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in kinds)).eval(), torch.randn(20, 64)
    corrections = {"input_factors": (torch.rand(64) + 0.5).tolist(), "input_means": (torch.rand(64) / 4).tolist()}
    quant = {"op_info": {str(n): {"data_type": own} for n, own in enumerate(kinds)}, "corrections": {"1": corrections}}
    quant["op_info"]["1"]["rotates"] = True
    names = {type(op).__name__ for op in kernels(int8_unit(model, x, quant=quant))}
    assert names >= {"QuantizeBlocks", "Quantize", "Int16Rows", "Linear"}
    compiled = runner.compile(model, x, dtype="int8", quant_file="quant.json")
    assert compiled.recipe.name == "fused" and compiled.verification.verified
    assert (compiled(x) - model(x)).norm() < 0.1 * model(x).norm()  # The layer in int4 decides this.


def test_a_file_names_an_onnx_models_own_tensors(capfd):
    graph = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        net (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 0, 0, 0.7}> { h = Relu(x) y = MatMul(h, w) }""")
    onnx.save(graph, "net.onnx")
    Path("q.json").write_text(json.dumps({"quant_info": {"h": {"scale": 0.5}, "w": {"scale": 0.25}}}))
    with pytest.warns(RunnerWarning):
        compiled = runner.compile("net.onnx", dtype="int8", quant_file="q.json")
    assert compiled(np.array([[1.2, 1.9]], "float32")).tolist() == [[1.0, 1.5]]


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        ("{", "is not JSON"),
        ({"quant": {}}, "unknown field `quant`"),
        ({"quant_info": {"nowhere": {"scale": 1}}}, "names no layer.*\n.*`0`, `2`"),
        ({"quant_info": {"1": {"scale": 0}}}, "`1` is wrong"),
        ({"quant_info": {"1": {"scale": 1, "bit_width": 4}}}, "bit_width"),
        ({"quant_info": {"1": {"scale": 1, "zero_point": 300}}}, "from 0 to 255"),
        ({"quant_info": {"1": {"scale": [1, 2], "per_channel": True}}}, "not one for each channel"),
        ({"quant_info": {"input": {"tensor_min": 2, "tensor_max": 1}}}, "none below it"),
        ({"quant_info": {"0.weight": {"scale": [1, 2]}}}, "2 ranges, and the layer has 24"),
        ({"op_info": {"0": {"data_type": "INT3"}}}, "INT3"),
        ({"op_info": {"0": {"data_type": "INT8", "rotates": True}}}, "multiple of 64 input features"),
        ({"corrections": {"0": {"input_factors": [1, 2]}}}, "2 numbers in input_factors, and the layer needs 8"),
        ({"corrections": {"0": {"input_components": [[1] * 8, [1]]}}}, "1 numbers in input_components"),
    ],
)
def test_a_bad_file_is_a_clear_error(quant, message):
    with pytest.raises(UsageError, match=message):
        int8_unit(mlp(), X, quant=quant).digests()


@pytest.mark.thorough
def test_onnx_runtime_and_openvino_are_timed_in_int8_and_eager_says_that_it_is_not():
    result = runner.benchmark(mlp(), X, dtype="int8", against="eager,onnxruntime,openvino", num_iterations=2)
    assert [row.label for row in result.engines] == ["tankrun", "eager (float32)", "onnxruntime", "openvino"]
    assert all(result.engine(name).relative_error > 1e-4 for name in ("onnxruntime", "openvino"))


def test_an_entry_that_a_shared_weight_overrules_is_reported():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    with pytest.warns(RunnerWarning, match="`0` is INT8, and not FLOAT32"):
        int8_unit(model, X, quant={"op_info": {"0": {"data_type": "FLOAT32"}, "1": {"data_type": "INT8"}}}).digests()
