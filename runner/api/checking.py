"""Defines `runner.check`, which compares a model with its original to find what is wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from runner.api.modes import refuse_other_modes
from runner.builder.catalogue.resolve import job_for
from runner.builder.diagnosis import bundles
from runner.builder.prebuilt import Prebuilt
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.model import CompiledModel, unwrap
from runner.runtime.verify.results import Diagnosis
from tank import packages


@packages.explained(UsageError)
def check(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Diagnosis:
    """Compiles a model afresh with the fastest recipe, and compares each output with the original's.

    A failure is a result and not an exception: its `fault` has the first op to go wrong, and a reproducer.
    """
    settings = options_from_keywords(options)
    with trace.recording(settings.trace_file):
        return diagnose(model, Arguments.of(args, kwargs, dynamic_shapes), settings)


def diagnose(model: Any, arguments: Arguments, options: Options) -> Diagnosis:
    refuse_other_modes(options)
    if not options.verify:
        raise UsageError("A check is a verification.\nLeave out --no-verify.")
    prebuilt = Prebuilt.find(model, arguments, options)
    if not isinstance(model, CompiledModel) and not prebuilt:
        from runner.builder import check as fresh_build
        from runner.graph.lock import compile_lock

        with compile_lock:
            return fresh_build.diagnose(job_for(model, arguments, options).trace_original(), options)
    if options.inputs or not arguments.is_empty:
        raise UsageError("A compiled model knows the answer only for its own example.\nCheck the original instead.")
    with prebuilt.opened(options) if prebuilt else contextlib.nullcontext(unwrap(model).artifact) as artifact:
        if options.enable_tensor_debug:
            from runner.builder.diagnosis import tensors

            tensors.dump_artifact(artifact, None, artifact.example(), options)
        return bundles.check(artifact, options)
