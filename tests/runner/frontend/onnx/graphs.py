"""Builds small ONNX models for tests from ONNX's own text format."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime


def saved(text, opset=17, name="model.onnx", external=None, **weights):
    imports = f'["": {opset}, "own": 1, "com.microsoft": 1]'
    model = onnx.parser.parse_model(f"<ir_version: {9 if opset < 21 else 10}, opset_import: {imports}>\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in weights.items())
    onnx.save(model, name, save_as_external_data=bool(external), location=external, size_threshold=0)
    return name


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_as_onnx_runtime(results, path, *inputs):
    session = onnxruntime.InferenceSession(path)
    expected = session.run(None, {item.name: array for item, array in zip(session.get_inputs(), inputs, strict=True)})
    for actual, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        np.testing.assert_allclose(np.asarray(actual), wanted, rtol=1e-4, atol=1e-5, strict=True)
