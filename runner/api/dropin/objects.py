"""Copies a sentence-transformers model or a transformers pipeline, and compiles the transformers models inside it.

Tokenizing, pooling and all other code of those libraries stay as they are.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from runner.api.dropin.lazy import LazyMethod
from runner.api.dropin.module import CompiledModule
from runner.api.generation.model import wrap
from runner.api.models import compile_or_load
from runner.api.modes import refuse_other_modes
from runner.core.options.table import FLAGS, MODEL, Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.copies import sharing_weights
from runner.frontend.resolve import derives_from, generates_in_pipeline

_FLAGS_THAT_APPLY = {"seed", "dynamic"}
# These classes get a result for each token, and use none at a padded position. A subclass might.
_IGNORE_PADDING = {
    ("sentence_transformers", "Pooling"),
    ("transformers", "FillMaskPipeline"),
    ("transformers", "TokenClassificationPipeline"),
}


def compiled_copy(holder: Any, example: Arguments, options: Options) -> Any:
    """Returns an object of the same class, which shares nothing with `holder` but the memory of its models' weights."""
    _check(holder, example, options)
    if not (models := list(models_in(holder))):
        raise UsageError(
            f"This {type(holder).__name__} holds no PyTorch model of transformers, so there is nothing to compile.\n"
            "If it was loaded with another back end, load it with the default one."
        )
    replacements: dict[int, Any] = {}
    for owner, model in models:
        if generates_in_pipeline(holder):
            replacements[id(model)] = _for_generation(model, with_defaults(options, model))
            continue
        own = sharing_weights(model).eval()
        replacements[id(model)] = CompiledModule(lazy_methods(holder, owner, own, options), own)
    clone = copy.deepcopy(holder, replacements)
    if not example.is_empty:
        clone(*example.args, **example.kwargs)
    return clone


def lazy_methods(holder: Any, owner: Any, model: torch.nn.Module, options: Options) -> dict[str, LazyMethod]:
    """Returns the methods of a model that its owner calls. A model of text and images has one for each."""
    names = {"forward", *(modality["method"] for modality in getattr(owner, "modality_config", {}).values())}
    hides_padding = _class_of(_next_after(owner, holder)) in _IGNORE_PADDING
    used_by = "SentenceTransformer" if derives_from(holder, "sentence_transformers", "SentenceTransformer") else ""
    return {name: LazyMethod(model, name, with_defaults(options, model), hides_padding, used_by) for name in names}


def _check(holder: Any, example: Arguments, options: Options) -> None:
    refuse_other_modes(options)
    kind = type(holder).__name__
    given = [f"--{name}" for name in sorted(options.given - _FLAGS_THAT_APPLY) if FLAGS[name].group == MODEL]
    given += ["dynamic_shapes"] * (example.dynamic_shapes is not None)
    given += ["the example"] * (isinstance(holder, torch.nn.Module) and not example.is_empty)
    given = [flag for flag in given if not (generates_in_pipeline(holder) and flag in ("--task", "--max_length"))]
    if given:
        raise UsageError(f"A {kind} makes its model's inputs itself.\nLeave out {given[0]}.")


def _for_generation(model: Any, options: Options) -> torch.nn.Module:
    from runner.api.generation import stand_in

    own = sharing_weights(model).eval()
    loaded = compile_or_load(own, Arguments(), replace(options, dynamic=False, task="generate")).model
    shell: torch.nn.Module = stand_in.around(loaded, sharing_weights(own, lambda x: x.to("meta")))
    vars(shell)["builds"] = [wrap(loaded)]
    return shell


def models_in(owner: Any) -> Iterator[tuple[Any, torch.nn.Module]]:
    """Yields the outermost models of transformers, each with the object that calls it."""
    for part in owner.children() if isinstance(owner, torch.nn.Module) else vars(owner).values():
        if isinstance(part, CompiledModule) or (isinstance(part, torch.nn.Module) and "builds" in vars(part)):
            raise UsageError("This object is already compiled.\nCompile the original again.")
        if derives_from(part, "transformers", "PreTrainedModel") or derives_from(part, "peft", "PeftModel"):
            yield owner, part
        elif isinstance(part, torch.nn.Module):
            yield from models_in(part)


def _next_after(owner: Any, holder: Any) -> Any:
    """Returns the object that makes use of a model's results: a pipeline itself, or the next module of a sequence."""
    modules = holder.modules() if isinstance(holder, torch.nn.Module) else ()
    pairs = (pair for part in modules if isinstance(part, torch.nn.Sequential) for pair in itertools.pairwise(part))
    return next((after for before, after in pairs if before is owner), holder)


def _class_of(value: Any) -> tuple[str, str]:
    return type(value).__module__.partition(".")[0], type(value).__name__


def with_defaults(options: Options, model: Any) -> Options:
    """Makes the build dynamic, and for the GPU that the model is on, unless the user has chosen otherwise."""
    is_on_gpu = model.device.type == "cuda" and options.given.isdisjoint({"device", "target"})
    device = str(model.device) if is_on_gpu else options.device
    return replace(options, device=device, dynamic=options.dynamic or "dynamic" not in options.given)
