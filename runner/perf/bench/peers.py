"""Prepares the engines that a compiled model is timed beside, each with its best settings for the same precision."""

from __future__ import annotations

import copy
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.interface.dtypes import name_of
from runner.core.options.table import Options
from runner.errors import UsageError, import_extra, warn
from runner.frontend.mlir_program import MlirProgram
from runner.perf.bench import generation, int8
from runner.perf.bench.engines import Prepare, PreparedEngine, SetupMeter, Workload
from runner.perf.bench.in_torch import TorchPlacement, matching_settings, through_dynamo, through_our_backend

if TYPE_CHECKING:
    from runner.frontend.tracing import FlatModel

ORIGINAL = "eager"

_OPENVINO_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def eager(work: Workload, meter: SetupMeter) -> PreparedEngine:
    placement = TorchPlacement.of(work)
    flat, inputs = placement.copy_of(*_at_precision(work))
    flattened = functools.partial(flat, *inputs)  # This call copies the inputs that the model would change.
    ready = placement.ready(flattened if flat.updates or flat.kept.tensors else flat.bind(inputs), flattened, flat)
    with ready.mode():
        ready.call()
    meter.count_memory(already_held=0 if placement.gpu else ready.weights_bytes or 0)
    return ready


def eager_generation(work: Workload, meter: SetupMeter) -> PreparedEngine:
    """Prepares transformers' own `generate`, in float32 on the CPU."""
    program: Any = work.original
    (arrays, given), watch = generation.request(work.model, work.inputs, work.options), generation.Stopwatch()
    tensors, model = {name: to_torch(array.copy()) for name, array in arrays.items()}, program.original.model

    def call() -> Any:
        watch.start()
        return model.generate(**tensors, **given, streamer=watch, use_cache=True)

    weights_bytes = sum(weight.nbytes for weight in model.parameters())
    meter.count_memory(already_held=weights_bytes)
    outputs, mode = (
        functools.partial(program.run_original, work.inputs),
        functools.partial(matching_settings, work.threads, None, allows_tf32=False),
    )
    return PreparedEngine(call, outputs, weights_bytes, mode, "float32", is_on_cpu=True, stopwatch=watch)


def inductor(work: Workload, meter: SetupMeter) -> PreparedEngine:
    """Prepares Inductor with frozen weights, which it may fold and pack as the others do. A GPU uses CUDA graphs."""
    import torch._inductor.compile_fx

    placement = TorchPlacement.of(work)
    flat, inputs = placement.copy_of(*_at_precision(work))
    call = functools.partial(through_dynamo(flat, mode="reduce-overhead" if placement.gpu else None), *inputs)
    ready = placement.ready(call, call, flat)
    settings = {"freezing": True} if placement.gpu else {"freezing": True, "cpp_wrapper": True, "compile_threads": 1}
    meter.count_memory(already_held=0 if placement.gpu else ready.weights_bytes or 0)
    config = torch._inductor.config.patch(settings)
    with meter.compiling(), ready.mode(), config, warnings.catch_warnings(action="ignore"):
        ready.call()
    return ready


def our_backend(work: Workload, meter: SetupMeter) -> PreparedEngine:
    """Prepares tankrun itself as a torch.compile backend. It takes the place of our own engine, and is not a peer."""
    program: Any = work.original
    inputs = [to_torch(array.copy()) for array in work.inputs]
    call = functools.partial(through_our_backend(program.flat, work.options), *inputs)
    ready = replace(TorchPlacement.of(work), gpu=None).ready(call, call, program.flat)
    with meter.compiling(), ready.mode():
        ready.call()
    return replace(ready, is_on_cpu=False)


def onnx_runtime(work: Workload, meter: SetupMeter) -> PreparedEngine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = import_extra("onnxruntime", "peers", "Timing ONNX Runtime")
    if not (given := _own_onnx_file(work)):
        import_extra("onnxscript", "peers", "Timing ONNX Runtime")
        with meter.compiling():
            given = _exported_to_onnx(work)
    path, inputs = given
    if work.dtype == "int8":
        calibration = [dict(zip(inputs, batch, strict=True)) for batch in work.calibration]
        folder = Path(tempfile.mkdtemp(dir=work.folder))
        path = int8.for_onnx(path, calibration, folder, is_calibrated=work.options.calibrates)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = work.threads
    settings.log_severity_level = 3
    # Its threads may spin while it runs, but must stop before another engine's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = meter.load(lambda: onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"]))
    taken = {item.name for item in session.get_inputs()}

    def feeds(arrays: Iterable[Array]) -> dict[str, Array]:
        return {name: array for name, array in zip(inputs, arrays, strict=True) if name in taken}

    call = functools.partial(session.run, None, feeds(inputs.values()))
    program: Any = work.original
    is_as_given = _own_onnx_file(work) and work.dtype != "int8"
    dtype = name_of(program.dtype) if is_as_given else work.dtype
    return PreparedEngine(call, call, dtype=dtype, is_on_cpu=True, run=lambda arrays: session.run(None, feeds(arrays)))


def openvino(work: Workload, meter: SetupMeter) -> PreparedEngine:
    ov = import_openvino()
    path = Path(tempfile.mkdtemp(dir=work.folder), "model.xml")
    with meter.compiling():
        order = _save_for_openvino(ov, work, path)
    # By default OpenVINO computes in bfloat16 where it can. That is allowed only in int8, between quantized layers.
    settings = {"PERFORMANCE_HINT": "LATENCY"}
    if work.dtype != "int8":
        settings["INFERENCE_PRECISION_HINT"] = _OPENVINO_PRECISIONS.get(work.dtype, "f32")
    core, threads = ov.Core(), {"INFERENCE_NUM_THREADS": work.threads}
    request = meter.load(lambda: core.compile_model(path, "CPU", settings | threads).create_infer_request())
    inputs = [work.inputs[n].copy() for n in order]
    call = functools.partial(request.infer, inputs, share_inputs=True, share_outputs=True)

    def run(arrays: Sequence[Array]) -> list[Array]:
        return list(request.infer([arrays[n].copy() for n in order], share_inputs=True).to_tuple())

    weights_bytes = path.with_suffix(".bin").stat().st_size
    dtype = "int8" if work.dtype == "int8" else None
    outputs = functools.partial(run, work.inputs)
    return PreparedEngine(call, outputs, weights_bytes, dtype=dtype, is_on_cpu=True, run=run)


def stock_iree(work: Workload, meter: SetupMeter) -> PreparedEngine:
    from runner.perf.bench import variants

    return variants.stock_iree(work, meter)


PEERS: Mapping[str, Prepare] = {
    "eager": eager,
    "inductor": inductor,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "iree": stock_iree,
}


def chosen(against: str | Sequence[str], options: Options) -> list[str]:
    """Returns the names of the requested peers. It raises for an unknown one before anything slow is done."""
    words = against if isinstance(against, str) else ",".join(against)
    names = words.lower().replace(",", " ").split()
    names = list(dict.fromkeys([*names, "onnxruntime"] if options.onnx_bench else names))
    if unknown := [name for name in names if name not in PEERS]:
        raise UsageError(f"There is no peer {unknown[0]!r}.\nChoose from {', '.join(PEERS)}.")
    return names


def for_workload(names: Sequence[str], work: Workload) -> dict[str, Prepare]:
    """Returns the peers that can run the workload. For an ONNX model, ONNX Runtime takes eager's place."""
    if _own_onnx_file(work):
        names = ["onnxruntime" if name == ORIGINAL else name for name in names]
    elif names and (work.original is None or isinstance(work.original, MlirProgram) or work.original.reference):
        warn(f"A bundle or an MLIR program is timed alone: {', '.join(names)} would need the original.")
        return {}
    if work.model.signature.functions:
        if others := [name for name in names if name != ORIGINAL]:
            raise UsageError(f"{others[0]} cannot be timed at generation.\nUse --against {ORIGINAL}.")
        return dict.fromkeys(names, eager_generation)
    return {name: functools.partial(_prepare_with_dtype, PEERS[name]) for name in names}


def _prepare_with_dtype(prepare: Prepare, work: Workload, meter: SetupMeter) -> PreparedEngine:
    ready = prepare(work, meter)
    return replace(ready, dtype=ready.dtype or work.float_dtype)


def framework_of(work: Workload) -> str | None:
    if work.original is None:
        return None
    return "onnx" if _own_onnx_file(work) else "mlir" if isinstance(work.original, MlirProgram) else "torch"


def _at_precision(work: Workload) -> tuple[FlatModel, list[Any]]:
    import torch

    program: Any = work.original
    if _own_onnx_file(work):
        raise UsageError("It runs PyTorch models, and this is an ONNX file.")
    precision, inputs = getattr(torch, work.float_dtype), [to_torch(array.copy()) for array in work.inputs]
    if precision == program.dtype:
        return program.flat, inputs
    return copy.deepcopy(program.flat).to(precision), [x.to(precision) if x.is_floating_point() else x for x in inputs]


def _own_onnx_file(work: Workload) -> tuple[Path, dict[str, Array]] | None:
    reference: Any = work.original and work.original.reference
    if not hasattr(reference, "path"):
        return None
    return reference.path, dict(zip(reference.names, work.inputs, strict=True))


def _exported_to_onnx(work: Workload) -> tuple[Path, dict[str, Array]]:
    import torch

    from runner.frontend.tracing import quiet

    flat, inputs = _at_precision(work)
    path, names = Path(tempfile.mkdtemp(dir=work.folder), "model.onnx"), [f"input{n}" for n in range(len(inputs))]
    with quiet(), torch.no_grad():
        torch.onnx.export(flat, tuple(inputs), path, input_names=names, verbose=False)
    return path, dict(zip(names, map(to_numpy, inputs), strict=True))


def _save_for_openvino(ov: Any, work: Workload, path: Path) -> list[int]:
    """Converts the model at fixed shapes, and returns the order that it takes the inputs in."""
    import torch

    from runner.frontend.tracing import quiet

    program: Any = work.original
    inputs, order = [array.copy() for array in work.inputs], [*range(len(work.inputs))]
    if given := _own_onnx_file(work):
        model = ov.Core().read_model(given[0])
        order = [[*given[1]].index(port.any_name) for port in model.inputs]
        inputs = [inputs[n] for n in order]
    else:
        with quiet(), torch.no_grad():
            model = ov.convert_model(torch.export.export(program.flat, tuple(map(to_torch, inputs)), strict=False))
    model.reshape({port: ov.PartialShape(list(array.shape)) for port, array in zip(model.inputs, inputs, strict=True)})
    if work.dtype == "int8":
        model = int8.for_openvino(model, [[batch[n] for n in order] for batch in work.calibration])
    ov.save_model(model, path, compress_to_fp16=False)
    return order


def import_openvino() -> Any:
    """Imports OpenVINO with its telemetry blocked, since that would report its use over the network."""
    if sys.modules.setdefault("openvino_telemetry", None) is not None:  # type: ignore[arg-type]
        raise UsageError("OpenVINO's telemetry is loaded in this process.\nBenchmark before you import openvino.")
    return import_extra("openvino", "peers", "Timing OpenVINO")
