"""Turns the user's MODEL argument and flags into the `Source` for that kind of model."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from runner.core.interface.tree import flatten
from runner.core.options.table import Options
from runner.errors import UsageError, warn
from runner.frontend import portable
from runner.frontend.arguments import Arguments
from runner.frontend.exported import ExportedSource
from runner.frontend.hub import HUB_ID, HubSource
from runner.frontend.onnx.source import from_hub
from runner.frontend.python import PythonSource
from runner.frontend.source import LiveSource, Source
from tank import bundle

_FILE_SOURCES = {
    ".pt2": "runner.frontend.exported.Pt2Source",
    ".onnx": "runner.frontend.onnx.source.OnnxSource",
    ".mlir": "runner.frontend.mlir.MlirSource",
    ".mlirbc": "runner.frontend.mlir.MlirSource",
}
_OTHER_FORMATS = (".pt", ".pth", ".vmfb", ".safetensors")


def is_bundle(model: object) -> bool:
    if not isinstance(model, str | os.PathLike):
        return False
    folder = Path(model)
    is_named_like_one = folder.suffix == ".tankrun" or os.path.exists(folder / "model.vmfb")
    return is_named_like_one or (
        os.path.isdir(folder) and bundle.is_bundle(folder) and not os.path.exists(folder / "config.json")
    )


def is_file_name(name: str) -> bool:
    return name.lower().endswith((".py", *_FILE_SOURCES, *_OTHER_FORMATS))


def is_pipeline(model: object) -> bool:
    return derives_from(model, "diffusers", "DiffusionPipeline")


def holds_models(model: object, arguments: Arguments, options: Options) -> bool:
    """Tells whether it is an object that prepares the inputs of the transformers models inside it.

    A sentence-transformers model that comes with example tensors is compiled like any other `nn.Module`.
    """
    if derives_from(model, "sentence_transformers", "SentenceTransformer", "CrossEncoder", "BaseModel"):
        leaves: dict[str, Any] = {}
        flatten((arguments.args, dict(arguments.kwargs)), "example", leaves, {})
        return not (leaves or options.inputs or options.input_shape)
    return derives_from(model, "transformers", "Pipeline")


def generates_in_pipeline(holder: Any) -> bool:
    """Tells whether it is a pipeline of transformers that calls its model's `generate`."""
    is_pipeline = derives_from(holder, "transformers", "Pipeline")
    return is_pipeline and holder._pipeline_calls_generate and bool(holder.model.can_generate())


def derives_from(value: object, package: str, *classes: str) -> bool:
    """Does what `isinstance` does for a package's classes, without importing the package."""
    return any(kind.__name__ in classes and kind.__module__.startswith(f"{package}.") for kind in type(value).__mro__)


def resolve(model: Any, options: Options) -> Source:
    if model is None:
        return _from_flags(options.model, options)
    if options.model or options.module:
        raise UsageError("The model is named twice: as MODEL, and by --model or --module.\nGive only one of them.")
    if not isinstance(model, str | os.PathLike):
        return _live(model, options)
    name = os.path.expanduser(model)
    if name.endswith(".py"):
        return _from_flags(name, options)
    if options.pretrained:
        raise UsageError("The model is named twice: as MODEL, and by --pretrained.\nGive only one of them.")
    if (suffix := Path(name).suffix.lower()) in _FILE_SOURCES and not os.path.isdir(name):
        if suffix == ".onnx" and _is_file_on_the_hub(name):
            name = str(from_hub(name, offline=options.offline))
        if not os.path.isfile(name):
            raise UsageError(f"There is no file {name!r}.\nCheck the path.")
        _warn_of_building_flags(options)
        if portable.is_portable(Path(name)):
            return portable.PortableSource.beside(Path(name))
        module, _, class_name = _FILE_SOURCES[suffix].rpartition(".")
        source: Source = getattr(importlib.import_module(module), class_name)(Path(name))
        return source
    return _hub(name, options)


def _is_file_on_the_hub(name: str) -> bool:
    """Tells whether a name has the form OWNER/MODEL/FILE, and its first part is no local folder."""
    parts = name.split("/")
    return len(parts) > 2 and bool(HUB_ID.fullmatch("/".join(parts[:2]))) and not os.path.lexists(parts[0])


def _live(model: Any, options: Options) -> Source:
    if type(model).__name__ == "ExportedProgram":
        _warn_of_building_flags(options)
        return ExportedSource(model)
    if is_pipeline(model):
        raise UsageError("A pipeline is several models.\nPass one of its components, or give it to runner.compile.")
    if derives_from(model, "transformers", "Pipeline"):
        raise UsageError("A pipeline takes text or images.\nPass its `model`, or give it to runner.compile.")
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise UsageError(
            f"The model is {what}.\nPass an nn.Module, a function, an ExportedProgram, a path or a hub id."
        )
    _warn_of_building_flags(options)
    return LiveSource(model)


def _warn_of_building_flags(options: Options) -> None:
    for name in ("class_name", "pretrained", "random_weights"):
        if getattr(options, name):
            warn(f"--{name} has no effect on a model that is already built.")


def _from_flags(file: str | None, options: Options) -> Source:
    if not file and options.module in (None, "transformers") and options.pretrained:
        return _hub(options.pretrained, options)
    if not file and not options.module:
        raise UsageError("Name a model: a hub id, a folder, a bundle, --model FILE.py or --module PKG.")
    if file and not os.path.isfile(file):
        raise UsageError(f"There is no file {file!r}.\nGive the path of a Python file that defines the model.")
    path = Path(file) if file else None
    return PythonSource(path, options.module, options.class_name, options.pretrained, options.random_weights)


def _hub(name: str, options: Options) -> Source:
    if os.path.isfile(name) or (name.endswith(_OTHER_FORMATS) and not os.path.isdir(name)):
        problem = "is not of a kind that tankrun reads" if os.path.isfile(name) else "does not exist"
        remedy = "Name a hub id, a folder, or a .py, .pt2, .onnx or .mlir file."
        if os.path.isfile(name) and name.endswith((".pt", ".pth")):
            remedy += " For TorchScript, pass what torch.jit.load gives to runner.compile."
        raise UsageError(f"The file {name!r} {problem}.\n{remedy}")
    if os.path.isfile(os.path.join(name, "model_index.json")):
        raise UsageError(f"{name!r} is a diffusers pipeline.\nGive it to tankrun generate as --ckpt.")
    if not os.path.isdir(name) and not HUB_ID.fullmatch(name):
        raise UsageError(f"{name!r} is neither a folder nor a hub id.\nCheck the path.")
    return HubSource(name, options.class_name, options.random_weights, options.offline, options.trust_remote_code)
