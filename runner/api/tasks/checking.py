"""Comparing a model with its original, to find what is wrong."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from runner.api.tasks.modes import refuse_other_modes
from runner.api.tasks.obtaining import dump_tensors, read_bundle
from runner.builder.catalogue.resolve import job_for
from runner.builder.diagnosis import bundles
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.runtime.model import CompiledModel
from runner.runtime.verify.results import Diagnosis


def diagnose(model: Any, arguments: Arguments, options: Options) -> Diagnosis:
    refuse_other_modes(options)
    if not options.verify:
        raise UsageError("A check is a verification.\nLeave out --no-verify.")
    if not isinstance(model, CompiledModel) and not resolve.is_bundle(model):
        from runner.builder import check
        from runner.graph.lock import compile_lock

        with compile_lock:
            return check.check(job_for(model, arguments, options).original, options)
    if options.inputs or not arguments.is_empty:
        raise UsageError("A compiled model knows the answer only for its own example.\nCheck the original instead.")
    artifact = model._loaded.artifact if isinstance(model, CompiledModel) else read_bundle(Path(model), options)
    if options.enable_tensor_debug:
        dump_tensors(artifact, None, artifact.example(), options)
    return bundles.check(artifact, options)
