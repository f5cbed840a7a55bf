"""Saves every dispatch's results as .npy files, with an index by the model's ops, for --enable-tensor-debug.

The program is compiled again with traces, which IREE adds after it has formed its dispatches. So the dispatches are
those of the real program, and a value that is fused away there is not saved.
"""

from __future__ import annotations

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.builder import isolated_run
from runner.builder.diagnosis import folders
from runner.builder.diagnosis.listing import TraceableMlir
from runner.codegen import iree_compile
from runner.core.interface.arrays import Array
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.core.targets.target import Target
from runner.errors import TrialError, UsageError, warn
from runner.runtime.artifact import MLIR, PROGRAM, WEIGHTS, Artifact
from runner.runtime.devices import DeviceSettings
from runner.runtime.loaded import on_its_device
from runner.runtime.verify.results import EXAMPLE, OpOrigin
from tank.documents import plain
from tank.errors import writing_to
from tank.results import SCHEMA_VERSION

if TYPE_CHECKING:
    from runner.frontend.mlir_program import MlirProgram
    from runner.frontend.program import Program

_log = logging.getLogger("tankrun")

FOLDER, INDEX = "tensor-debug", "index.json"


@dataclass(frozen=True)
class TracedRun:
    listing: TraceableMlir
    flags: Sequence[str]
    weights: Path
    signature: Signature
    settings: DeviceSettings
    inputs: Sequence[Array]


def check_target(target: Target, options: Options) -> None:
    if options.enable_tensor_debug and (reason := target.why_not_here(options.device_index)):
        raise UsageError(f"The model cannot be traced here: {reason}.\nLeave out --enable-tensor-debug.")


def dump_artifact(
    artifact: Artifact, program: Program | MlirProgram | None, inputs: Sequence[Array], options: Options
) -> None:
    """Dumps an artifact's tensors. The index has source lines only if `program` is given, as artifacts keep none."""
    description = artifact.description
    check_target(description.target, options)
    if program is None:
        listing = TraceableMlir.of_text(artifact.path(MLIR).read_text("utf-8"))
    else:
        from runner.builder.diagnosis.origin import listing_of
        from runner.builder.unit_choice import unit_of

        listing = listing_of(unit_of(program, options).rewrite(description.recipe), description.target)
    settings = DeviceSettings.choose(on_its_device(description.target, options), description.work)
    flags = description.compiler_flags
    dump(TracedRun(listing, flags, artifact.path(WEIGHTS), description.signature, settings, inputs), options)


def dump(run: TracedRun, options: Options) -> None:
    _log.info("Tracing the dispatches")
    parent = Path(options.debug_data_dir)
    with tempfile.TemporaryDirectory() as name, writing_to(parent, "choose another --debug-data-dir"):
        scratch = Path(name)
        dispatches = _compile(run, scratch, options.compile_timeout)
        with folders.draft(parent) as folder:
            try:
                program, cases = scratch / PROGRAM, [(EXAMPLE, run.inputs)]
                isolated_run.run(program, run.weights, run.signature, run.settings, cases, scratch, traces=folder)
            except TrialError as error:
                warn(f"Only the tensors from before the failure are saved: {error.headline}.")
            entries = [_entry(path, dispatches) for path in sorted(folder.iterdir())]
            index = {"schema_version": SCHEMA_VERSION, "tensors": entries}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
            _log.info("Saved %d tensors in %s", len(entries), folders.publish(folder, FOLDER))


def _compile(run: TracedRun, folder: Path, timeout_s: float) -> list[tuple[str, OpOrigin | None]]:
    """Compiles with traces, and returns the dispatches in order. It stops halfway to number each trace's key."""
    from iree.compiler import ir

    flags, halfway = iree_compile.with_absolute_paths(run.flags), folder / MLIR
    tracing: tuple[str, ...] = ("--iree-flow-trace-dispatch-tensors", "--compile-to=flow", "--mlir-print-debuginfo")
    tracing += ("--mlir-print-op-generic",)  # IREE cannot parse its own spelling of a trace with dynamic sizes.
    iree_compile.compile_module(run.listing.mlir, [*flags, *tracing], halfway, timeout_s)
    dispatches: list[tuple[str, OpOrigin | None]] = []
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(halfway.read_text("utf-8"))
        for trace in list(_traces(module.operation)):
            if key := re.match(r"(?:\w+::)?(\w+) outputs", trace.attributes["key"].value):
                trace.attributes["key"] = ir.StringAttr.get(str(len(dispatches)))
                dispatches.append((key[1], run.listing.origin_at(str(trace.location))))
            else:
                trace.erase()
        mlir = module.operation.get_asm(print_generic_op_form=True)
    iree_compile.compile_module(mlir, [*flags, "--compile-from=flow"], folder / PROGRAM, timeout_s)
    return dispatches


def _traces(operation: Any) -> Iterator[Any]:
    if operation.name == "flow.tensor.trace":
        yield operation
    for inner in (inner for region in operation.regions for block in region for inner in block):
        yield from _traces(inner.operation)


def _entry(path: Path, dispatches: Sequence[tuple[str, OpOrigin | None]]) -> dict[str, Any]:
    """Renames a tensor's file after its op, and returns its entry for the index."""
    order, _, key = path.stem.partition("_")
    (dispatch, origin), array = dispatches[int(key)], np.load(path, mmap_mode="r")
    label = re.sub(r"\W+", "_", origin.name if origin else dispatch)[:120]
    file = path.rename(path.with_name(f"{order}_{label}.npy")).name
    place = plain(origin or OpOrigin(dispatch))
    return {"tensor": file, "shape": array.shape, "dtype": array.dtype.name, "dispatch": dispatch, **place}
