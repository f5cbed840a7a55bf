"""Quantizes a model to int8 with OpenVINO's NNCF, in the way that its manual recommends for that kind of model."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Sequence
from typing import Any

from runner.core.interface.arrays import Array
from runner.errors import import_extra

_ATTENTION_OPS = {"ScaledDotProductAttention", "Softmax"}


def quantized(model: Any, calibration: Sequence[Sequence[Array]]) -> Any:
    """Quantizes with calibrated ranges. In a transformer, SmoothQuant also moves the outliers into the weights.

    NNCF reports its use through OpenVINO's telemetry, which the caller must have kept from loading.
    """
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        nncf = import_extra("nncf", "peers", "Timing OpenVINO in int8")
        nncf.set_log_level(logging.ERROR)
        is_transformer = any(op.get_type_name() in _ATTENTION_OPS for op in model.get_ops())
        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        return nncf.quantize(model, nncf.Dataset(calibration), subset_size=len(calibration), model_type=kind)
