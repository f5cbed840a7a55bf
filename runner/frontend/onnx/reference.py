"""Computes an ONNX model's expected outputs with ONNX Runtime or, if that does not support it, the onnx library."""

from __future__ import annotations

import copy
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
from onnx import ModelProto, TensorProto, ValueInfoProto
from onnx.reference import ReferenceEvaluator

from runner.core.interface.arrays import Array
from runner.core.interface.signature import TensorSpec
from runner.errors import ModelError, UsageError, summarize

_log = logging.getLogger("tankrun")

_FATAL_ONLY = 4
# ONNX Runtime finds out only in a call that it lacks some forms of an op.
_UNSUPPORTED = re.compile("is not supported|Unsupported|is not defined for")


@dataclass(frozen=True)
class OnnxReference:
    path: Path
    model: ModelProto
    names: Sequence[str]
    is_edited: bool = False
    """This is true if `model` does more than the file does, so that ONNX Runtime must not load the file."""

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(self._engine, dict(zip(self.names, inputs, strict=True)))

    def _run(self, engine: Any, feed: dict[str, Array]) -> list[Array]:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                return [np.array(output, order="C") for output in engine.run(None, feed)]
        except Exception as error:
            is_runtime = not isinstance(engine, ReferenceEvaluator)
            if is_runtime and _UNSUPPORTED.search(str(error)):
                return self._run(self._evaluator(_cause(error)), feed)
            who = "ONNX Runtime" if is_runtime else "ONNX's evaluator"
            given = ", ".join(str(TensorSpec.of(name, array)) for name, array in feed.items())
            raise UsageError(
                f"The model fails in {who} on the inputs ({given}): {_cause(error)}\nCheck their shapes and values."
            ) from error

    def exposing(self, names: Sequence[str]) -> OnnxReference:
        """Returns a reference whose outputs are followed by these tensors from inside the model."""
        model = copy.deepcopy(self.model)
        model.graph.output.extend(ValueInfoProto(name=name) for name in names)
        return OnnxReference(self.path, model, self.names, is_edited=True)

    @functools.cached_property
    def _engine(self) -> Any:
        try:
            return self._runtime()
        except Exception as refusal:  # noqa: BLE001  Its errors have no base but Exception.
            return self._evaluator(_cause(refusal))

    def _evaluator(self, cause: str) -> ReferenceEvaluator:
        _log.info("ONNX's own evaluator is the reference, since ONNX Runtime does not support the model: %s", cause)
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
