"""Computes an ONNX model's expected outputs with ONNX Runtime or, if that cannot load it, the onnx library."""

from __future__ import annotations

import functools
import logging
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto
from onnx.reference import ReferenceEvaluator

from runner.core.interface.arrays import Array
from runner.core.interface.signature import TensorSpec
from runner.errors import ModelError, UsageError, summarize

_log = logging.getLogger("tankrun")

_FATAL_ONLY = 4


@dataclass(frozen=True)
class OnnxReference:
    path: Path
    model: ModelProto
    names: Sequence[str]
    is_edited: bool = False
    """This is true if `model` does more than the file does, so that ONNX Runtime must not load the file."""

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        engine, feed = self._engine, dict(zip(self.names, inputs, strict=True))
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                return [np.array(output, order="C") for output in engine.run(None, feed)]
        except Exception as error:
            who = "ONNX's evaluator" if isinstance(engine, ReferenceEvaluator) else "ONNX Runtime"
            given = ", ".join(str(TensorSpec.of(name, array)) for name, array in feed.items())
            raise UsageError(
                f"The model fails in {who} on the inputs ({given}): {_cause(error)}\nCheck their shapes and values."
            ) from error

    @functools.cached_property
    def _engine(self) -> Any:
        try:
            return self._runtime()
        except Exception as refusal:  # noqa: BLE001  Its errors have no base but Exception.
            cause = _cause(refusal)
        _log.info("ONNX's own evaluator is the reference, since ONNX Runtime cannot load the model: %s", cause)
        try:
            return ReferenceEvaluator(self.model)
        except Exception as error:
            raise ModelError(
                f"ONNX Runtime cannot load {self.path}, so there is nothing to verify it against: {cause}\n"
                "Export it again with standard ops."
            ) from error

    def _runtime(self) -> Any:
        graph = self.model.graph
        if any(item.type.tensor_type.elem_type == TensorProto.BFLOAT16 for item in (*graph.input, *graph.output)):
            raise TypeError("it takes no bfloat16 from NumPy")
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = _FATAL_ONLY
        # Its fusions approximate, and change how a quantised model rounds.
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Its fallback would only try the same provider again, and say so on standard output.
        source = self.model.SerializeToString() if self.is_edited else str(self.path)
        return onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"], enable_fallback=False)


def _cause(error: Exception) -> str:
    """Returns the error's message without ONNX Runtime's status codes and C++ source paths."""
    if "[ONNXRuntimeError]" not in str(error):
        return summarize(error)
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
    return re.sub(r"\S+\.(?:cc|h):\d+ .*?\) (?:const )?(?=[A-Z])", "", text).strip().partition("\n")[0][:400]
