"""Explains why a model that runs in PyTorch cannot be traced, with a remedy where the cause is known."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from runner.core.toolchain import PACKAGE_FOLDER
from runner.errors import ModelError, summarize

_NEEDS_VALUES = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
_NEEDS_MEMORY = re.compile(r"\.numpy\(\) is not supported|Cannot access data pointer|data is not allocated")
_SCRIPT_LINE = re.compile(r"^\s*(\S.*)\n.*<--- HERE", re.MULTILINE)
_THROUGH_DYNAMO = 'or use torch.compile(model, backend="tankrun"), which leaves such lines to Python.'


def needs_values(error: Exception) -> bool:
    return isinstance(error, _NEEDS_VALUES)


def untraceable(error: Exception) -> ModelError:
    if lines := _SCRIPT_LINE.findall(str(error)):
        return _in_torchscript(lines[0], str(error).rpartition("<--- HERE")[2])
    frame = _innermost_frame(error)
    place = (f" at {frame.filename}:{frame.lineno}" if frame else "") + _call_of(error)
    remedy = _remedy(error, (frame.line or "") if frame else "")
    return ModelError(f"torch.export cannot trace the model{place}: {summarize(error)}\n{remedy}".strip())


def _remedy(error: Exception, line: str) -> str:
    if isinstance(error, _NEEDS_VALUES) and line.startswith(("assert ", "torch._assert(")):
        return "Write an assertion on a tensor's values as torch._assert_async(condition, message)."
    if isinstance(error, _NEEDS_VALUES) and _call_of(error).endswith("one_hot"):
        return "Give one_hot its num_classes."
    if isinstance(error, _NEEDS_VALUES):
        return f"Python control flow must not depend on the values in tensors. Use torch.where, {_THROUGH_DYNAMO}"
    if _NEEDS_MEMORY.search(str(error)):
        return f"A tensor has no memory while it is traced. Compute with torch's own ops, {_THROUGH_DYNAMO}"
    return ""


def _in_torchscript(line: str, rest: str) -> ModelError:
    """Explains a failure in TorchScript, whose interpreter keeps only the exception's text, after its traceback."""
    cause = rest.partition("RuntimeError:")[2].strip()
    if _NEEDS_MEMORY.search(cause):
        cause = "It converts between a tensor and a list. Use torch.jit.trace, or the original Python module."
    elif not cause or re.search("data-dependent|expected int", cause):
        cause = "It reads a tensor's values as Python numbers. Keep them in tensors, and choose with torch.where."
    return ModelError(f"torch.export cannot trace this line of TorchScript: {line}\n{cause.splitlines()[0][:400]}")


def _call_of(error: Exception) -> str:
    """Names the PyTorch function that the model was calling, as the tracer's hook received it."""
    frames = traceback.walk_tb(error.__traceback__)
    hooks = (frame for frame, _ in frames if frame.f_code.co_name == "__torch_function__")
    name = next((torch.overrides.resolve_name(frame.f_locals.get("func")) for frame in hooks), None)
    return f", in {name}" if name else ""


def _innermost_frame(error: Exception) -> traceback.FrameSummary | None:
    """Finds the last line of the model's own code that ran."""
    libraries, standard = (Path(torch.__file__).parent, PACKAGE_FOLDER), Path(traceback.__file__).parent

    def is_own(file: Path) -> bool:
        return file.parent != standard and file.name != "<string>" and not any(map(file.is_relative_to, libraries))

    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame for frame in frames if is_own(Path(frame.filename))), None)
