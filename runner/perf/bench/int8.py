"""Quantizes a model to int8 with a peer's own quantizer, as the peer's manual recommends for that kind of model."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.core.interface.arrays import Array
from runner.errors import import_extra

_ATTENTION_OPS = {"ScaledDotProductAttention", "Softmax"}


def for_onnx(source: Path, calibration: Sequence[dict[str, Array]], folder: Path, *, is_calibrated: bool) -> Path:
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


def for_openvino(model: Any, calibration: Sequence[Sequence[Array]]) -> Any:
    """Quantizes with NNCF, at calibrated ranges. In a transformer, SmoothQuant also moves outliers into the weights.

    NNCF reports its use through OpenVINO's telemetry, which the caller must have kept from loading.
    """
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        nncf = import_extra("nncf", "peers", "Timing OpenVINO in int8")
        nncf.set_log_level(logging.ERROR)
        is_transformer = any(op.get_type_name() in _ATTENTION_OPS for op in model.get_ops())
        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        return nncf.quantize(model, nncf.Dataset(calibration), subset_size=len(calibration), model_type=kind)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences ONNX Runtime's quantizer, whose use of the root logger would configure the host program's logging."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.root.removeHandler(handler)
