"""From whatever names a model to a compiled one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.api.tasks.found import CompileResult
from runner.api.tasks.modes import refuse_other_modes
from runner.api.tasks.searching import export, searched
from runner.builder import upgrade
from runner.builder.catalogue.resolve import job_for
from runner.core.interface.arrays import Array
from runner.core.options.table import FLAGS, RECORDS, Options
from runner.errors import warn
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import LoadedModel, on_its_device
from runner.runtime.model import CompiledModel
from tank import bundle

_OF_A_SOURCE = ("input_shape", "random_weights", "class_name", "pretrained")


def obtain(model: Any, arguments: Arguments, options: Options) -> CompileResult:
    """Also does what the options ask of any model."""
    refuse_other_modes(options)
    if options.profile_config:
        from runner.perf.profiler import config, profiler

        windows = config.read(options.profile_config)
    found = _find(model, arguments, options)
    if options.dispatch_benchmarks:
        from runner.perf.dispatches import dumps

        dumps.write(found.model._loaded, found.inputs, options)
    if options.enable_tensor_debug:
        dump_tensors(found.model._loaded.artifact, found.job and found.job.program, found.inputs, options)
    if options.profile_config:
        from runner.perf.bench.engines import public_call

        profiler.run_through(windows, public_call(found.model, found.inputs))
    return found


def open_bundle(path: Path, options: Options) -> CompiledModel:
    return CompiledModel(LoadedModel(read_bundle(path, options), options), "hit")


def read_bundle(path: Path, options: Options) -> Artifact:
    return upgrade.for_installed_iree(Artifact.of(bundle.read(path.expanduser())), options)


def dump_tensors(artifact: Artifact, program: Any, inputs: Sequence[Array], options: Options) -> None:
    from runner.builder.diagnosis import tensors

    tensors.dump_artifact(artifact, program, inputs, options)


def _find(model: Any, arguments: Arguments, options: Options) -> CompileResult:
    if isinstance(model, CompiledModel):
        return _compiled("compiled model", model, arguments, options)
    if resolve.is_bundle(model):
        for name in sorted(options.given):
            if FLAGS[name].keyed or FLAGS[name].group == RECORDS or name in _OF_A_SOURCE:
                warn(f"--{name} has no effect on a bundle, which is already built.")
        return _compiled(os.fspath(model), open_bundle(Path(model), options), arguments, options)
    job = job_for(model, arguments, options)
    built = searched(job, job.compile()) if options.tuning_level else job.compile()
    export(job, built)
    return CompileResult(job.name, built, job, arguments, options)


def _compiled(name: str, model: CompiledModel, arguments: Arguments, options: Options) -> CompileResult:
    return CompileResult(
        name, model, None, arguments, on_its_device(model._loaded.artifact.description.target, options)
    )
