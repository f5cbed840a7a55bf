"""Represents an .onnx file as a model source. Computing its cache key imports neither onnx nor torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from runner.core.options.table import Options
from runner.errors import import_extra
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.onnx import external
from runner.frontend.source import FileSource
from tank.store import Store

if TYPE_CHECKING:
    from runner.frontend.program import Program


class OnnxSource(FileSource):
    def identity(self, store: Store) -> dict[str, Any]:
        files = {name: external.locate(self.path, name) for name in external.names_in(self.path)}
        data = {name: store.hash(file).sha256 for name, file in files.items() if file and file.is_file()}
        return {"onnx": store.hash(self.path).sha256, "data": data}

    def capture(self, arguments: Arguments, options: Options) -> Program | MlirProgram:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        for module in ("onnx", "onnxruntime"):
            import_extra(module, "onnx", "Reading an ONNX model")
        from runner.frontend.onnx.capture import capture

        return capture(self.path, arguments, options)
