"""Defines `runner.compile`, which compiles a model, or the models inside a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runner.api.generation.model import wrap
from runner.api.models import compile_or_load
from runner.api.variants import ModelWithVariants
from runner.errors import UsageError
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.frontend.onnx.source import OnnxSource
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.model import CompiledModel
from tank import packages


@packages.explained(UsageError)
def compile(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> CompiledModel | Any:
    """Compiles a model for an example call, verifies it against the original, and keeps it in the tank.

    `model` is an nn.Module, a function, an ExportedProgram, a catalogue's name, a hub id, or the path of a
    model's file or folder or of a bundle. Without `args` and `kwargs`, the inputs are inferred or taken from
    the options, which are the command line's flags with underscores. `dynamic_shapes` is torch.export's, where
    a name may stand for a Dim.

    With `task="generate"`, a transformers model gives a `GeneratingModel`, which has its `generate` too.

    A SentenceTransformer, a CrossEncoder, or a pipeline of transformers or diffusers gives an object of its own class,
    which compiles each model inside it as that is first called. A pipeline's example call has that done at once.
    """
    if resolve.generates_in_pipeline(model):
        options = {"task": "generate", **options}
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file, until_exit=True):
        if resolve.is_pipeline(model):
            from runner.api.diffusion import stages

            return stages.compiled_for(model, arguments, settings)
        if resolve.holds_models(model, arguments, settings):
            from runner.api.dropin import objects

            return objects.compiled_copy(model, arguments, settings)
        result = compile_or_load(model, arguments, settings)
        if result.job and isinstance(result.job.source, OnnxSource) and settings.dynamic and not dynamic_shapes:
            return ModelWithVariants(result.model, result.job)
        return model if isinstance(model, CompiledModel) else wrap(result.model)
