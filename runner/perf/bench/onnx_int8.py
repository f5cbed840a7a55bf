"""Quantizes a model to int8 with ONNX Runtime, in the way that its manual recommends for that kind of model."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.core.interface.arrays import Array


def quantized(source: Path, calibration: Sequence[dict[str, Array]], folder: Path, *, is_calibrated: bool) -> Path:
    """Writes a model that is quantized per channel, and returns its path.

    ONNX Runtime's dynamically quantized convolutions are slow, so a mostly convolutional model is always calibrated.
    """
    import onnx
    from onnxruntime import quantization

    prepared, result = folder / "prepared.onnx", folder / "int8.onnx"
    model: Any = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer transposes weights, and then fails on their stated shapes.
    kinds = [node.op_type for node in model.graph.node]
    settings = {"per_channel": True, "weight_type": quantization.QuantType.QInt8, "use_external_data_format": True}

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        batches = iter(calibration)

        def get_next(self) -> dict[str, Array] | None:
            return next(self.batches, None)

    with _quiet():
        if is_calibrated or kinds.count("Conv") > kinds.count("MatMul") + kinds.count("Gemm"):
            onnx.save(model, whole := folder / "whole.onnx")
            quantization.quant_pre_process(whole, prepared, skip_symbolic_shape=True)
            quantization.quantize_static(
                prepared, result, Reader(), activation_type=quantization.QuantType.QUInt8, **settings
            )
        else:
            quantization.quantize_dynamic(model, result, ["MatMul", "Gemm"], **settings)
    return result


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the quantizer. It logs through the root logger, which would configure the host program's logging."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.root.removeHandler(handler)
