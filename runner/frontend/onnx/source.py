"""Represents an .onnx file as a model source. Computing its cache key imports neither onnx nor torch."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core.options.table import Options
from runner.errors import UsageError, import_extra, summarize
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


def from_hub(name: str, *, offline: bool) -> Path:
    """Returns the local copy of the hub's file OWNER/MODEL/FILE, with its external data beside it.

    As for any hub model, the hub is not asked about a file that was downloaded before.
    """
    hub = import_extra("huggingface_hub", "hub", f"Loading {name}")
    owner, model, file = name.split("/", 2)

    def fetched(file: str, revision: str | None = None) -> Path:
        cached = hub.try_to_load_from_cache(f"{owner}/{model}", file, revision=revision)
        try:
            return Path(
                cached
                if isinstance(cached, str)
                else hub.hf_hub_download(f"{owner}/{model}", file, revision=revision, local_files_only=offline)
            )
        except Exception as error:
            remedy = "Run once without --offline." if offline else "Check the name, the network and HF_TOKEN."
            problem = f"the hub's {owner}/{model} does not give {file}: {summarize(error)}"
            raise UsageError(f"There is no local file {name!r}, and {problem}\n{remedy}") from error

    path = fetched(file)
    commit = path.parents[file.count("/")].name
    for data in sorted(external.names_in(path)):
        if external.locate(path, data):
            fetched(posixpath.normpath(posixpath.join(posixpath.dirname(file), data)), commit)
    return path
