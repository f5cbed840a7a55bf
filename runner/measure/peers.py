"""The engines that a compiled model is timed beside, each at its best settings."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.errors import UsageError, import_extra, warn
from runner.interface.arrays import Array, to_numpy, to_torch
from runner.options import Options
from runner.sources.module import MlirProgram

if TYPE_CHECKING:
    from runner.sources.program import Program
    from runner.sources.tracing import FlatModel


@dataclass(frozen=True)
class Peer:
    call: Callable[[], Any]
    outputs: Callable[[], list[Array]]


@contextlib.contextmanager
def eager(program: Program, dtype: str, threads: int) -> Iterator[Peer]:
    import torch

    flat, inputs = _at_precision(program, dtype)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode():
            yield Peer(flat.bind(inputs), lambda: [to_numpy(output) for output in flat(*inputs)])
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def onnx_runtime(program: Program, dtype: str, threads: int) -> Iterator[Peer]:
    import torch

    from runner.sources.tracing import quiet

    flat, inputs = _at_precision(program, dtype)
    names = [f"input{position}" for position in range(len(inputs))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        with quiet(), torch.inference_mode(False), torch.no_grad():
            torch.onnx.export(flat, tuple(inputs), path, input_names=names, verbose=False)
        yield _onnx_file(path, dict(zip(names, map(to_numpy, inputs), strict=True)), threads)


def _onnx_file(path: Path, inputs: Mapping[str, Array], threads: int) -> Peer:
    onnxruntime = _import_onnx_runtime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    # Its threads may spin while it runs, but not on into another engine's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    feed = {item.name: inputs[item.name] for item in session.get_inputs()}
    return Peer(lambda: session.run(None, feed), lambda: list(session.run(None, feed)))


PEERS: Mapping[str, Callable[[Program, str, int], AbstractContextManager[Peer]]] = {
    "eager": eager,
    "onnxruntime": onnx_runtime,
}


def for_program(
    names: Sequence[str], program: Program | MlirProgram | None, dtype: str, threads: int
) -> dict[str, Callable[[], AbstractContextManager[Peer]]]:
    """What opens each peer that applies. The original of an ONNX model is its own file in ONNX Runtime."""
    original: Any = program and program.reference
    if program and names and hasattr(original, "path"):
        inputs = dict(zip(original.names, program.example, strict=True))
        return {"onnxruntime": lambda: contextlib.nullcontext(_onnx_file(original.path, inputs, threads))}
    if program is None or isinstance(program, MlirProgram) or original:
        if names:
            warn(f"A bundle or an MLIR program is timed alone: {', '.join(names)} would need the original.")
        return {}
    return {name: functools.partial(PEERS[name], program, dtype, threads) for name in names}


def chosen(against: Sequence[str], options: Options) -> list[str]:
    """The peers' names, checked before anything slow is done."""
    names = [name.strip() for name in (against.split(",") if isinstance(against, str) else against) if name.strip()]
    names = list(dict.fromkeys([*names, "onnxruntime"] if options.onnx_bench else names))
    if unknown := [name for name in names if name not in PEERS]:
        raise UsageError(f"There is no peer {unknown[0]!r}.\nChoose from {', '.join(PEERS)}.")
    if "onnxruntime" in names:
        _import_onnx_runtime()
    return names


def _import_onnx_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import_extra("onnxscript", "peers", "Timing ONNX Runtime")
    return import_extra("onnxruntime", "peers", "Timing ONNX Runtime")


def _at_precision(program: Program, dtype: str) -> tuple[FlatModel, list[Any]]:
    import torch

    precision, inputs = getattr(torch, dtype), [to_torch(array.copy()) for array in program.example]
    if precision == program.dtype:
        return program.flat, inputs
    return copy.deepcopy(program.flat).to(precision), [x.to(precision) if x.is_floating_point() else x for x in inputs]
