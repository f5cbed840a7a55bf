"""Defines `runner.check`, which compares a model with its original to find what is wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.api.modes import refuse_other_modes
from runner.api.requests import NO_REQUEST, SampleRequest
from runner.builder.catalogue.resolve import job_for
from runner.builder.diagnosis import bundles
from runner.builder.prebuilt import Prebuilt
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.loaded import LoadedModel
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
    original: Any = None,
    **options: Any,
) -> Diagnosis:
    """Compiles a model afresh with the fastest recipe, and compares each output with the original's.

    A failure is a result and not an exception: its `fault` has the first op to go wrong, and a reproducer.

    With a `metric`, it measures the build's `distance` from the original on the samples in `inputs` instead, as `tune`
    does. A model that is already compiled needs its `original` for that.
    """
    is_measured = options.get("metric") is not None or options.get("max_error") is not None
    request = SampleRequest.taken_from(options) if is_measured else NO_REQUEST
    settings = options_from_keywords(options)
    with trace.recording(settings.trace_file):
        return diagnose(model, Arguments.of(args, kwargs, dynamic_shapes), settings, request, original)


def diagnose(
    model: Any, arguments: Arguments, options: Options, request: SampleRequest = NO_REQUEST, original: Any = None
) -> Diagnosis:
    refuse_other_modes(options)
    if not options.verify:
        raise UsageError("A check is a verification.\nLeave out --no-verify.")
    prebuilt = Prebuilt.find(model, arguments, options)
    if options.metric or options.max_error or request.metric:
        built = unwrap(model) if isinstance(model, CompiledModel) else prebuilt.load(options) if prebuilt else None
        return _measured(model, built, original, arguments, options, request)
    if original is not None:
        raise UsageError("--original is for measuring a build's error.\nAdd --metric and --inputs.")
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


def _measured(
    model: Any, built: LoadedModel | None, original: Any, arguments: Arguments, options: Options, request: SampleRequest
) -> Diagnosis:
    """Measures a build on the samples. With --max-error, a larger error than that is a failure."""
    from runner.api import limits

    if not options.inputs and request.samples is None:
        raise UsageError("The error is measured on your samples.\nGive them with --inputs.")
    if (built is None) != (original is None):
        raise UsageError(
            "A compiled model has no original to measure its error from.\nName that with --original."
            if built
            else "--original goes with a model that is already compiled.\nLeave it out."
        )
    if built:
        first = built.signature.inputs[0].shape[:1]
        size = first[0] if first and isinstance(first[0], int) and options.inputs else None
        task = "generate" if built.signature.functions else options.task
        options = replace(options, batch_size=options.batch_size or size, task=task)
    if options.dtype == "int8" and not options.generates:  # Ranges from the same samples would flatter the build.
        options = replace(options, activation_ranges=options.activation_ranges or "dynamic")
    sampled = limits.Sampled.of(model if original is None else original, arguments, options, request)
    built = built or limits.build_for(model, sampled)
    distance, verification = limits.measure(sampled, built, request), built.verification
    if options.max_error and distance.mean > options.max_error:
        reason = f"the samples: its error is {distance}, and --max-error is {options.max_error:g}"
        verification = replace(verification, verified=False, reason=reason)
    return Diagnosis(**vars(verification), recipe=built.recipe.name, cache=built.cache, distance=distance)
