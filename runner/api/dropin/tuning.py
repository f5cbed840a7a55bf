"""Tunes the model inside a sentence-transformers model or a transformers pipeline, on the user's texts."""

from __future__ import annotations

import copy
import functools
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from runner.api import limits
from runner.api.dropin import objects
from runner.api.dropin.module import CompiledModule
from runner.api.generation import text
from runner.api.requests import SampleRequest
from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.copies import sharing_weights
from runner.frontend.resolve import derives_from, generates_in_pipeline
from runner.tuning.precision.tuner import Tuned

_BATCH_SIZE = 4


def tuned_copy(
    holder: Any, example: Arguments, options: Options, request: SampleRequest, budget_s: float
) -> tuple[Any, Tuned]:
    """Returns a compiled copy of the object, with the precisions that were found, and the search's result."""
    start, size, models = time.monotonic(), options.batch_size or _BATCH_SIZE, [*objects.models_in(holder)]
    options = replace(options, batch_size=None, given=options.given - {"batch_size"})
    if len(models) != 1 or options.inputs or not request.samples:
        raise UsageError(
            f"Tuning a {type(holder).__name__} takes one that holds a single model, and a list of its inputs.\n"
            "Pass texts as inputs, or use runner.compile with max_error for a result that the tank has."
        )
    ((owner, model),) = models
    own = sharing_weights(model).eval()
    if generates_in_pipeline(holder):
        import transformers

        settings = replace(objects.with_defaults(options, model), dynamic=False)
        encode = functools.partial(text.encode, transformers, holder.tokenizer, options=replace(options, chat=False))
        prompts = replace(request, samples=[encode(x) if isinstance(x, str) else x for x in request.samples])
        tuned = limits.tune(own, Arguments(), settings, prompts, budget_s, start)
    else:
        methods = objects.lazy_methods(holder, owner, own, options)
        name, calls = _calls_made(holder, model, [*methods], request.samples, size, options.seed)
        named = [methods[name].named(*call) for call in calls]
        largest = max(named, key=lambda call: sum(x.numel() for x in call.values() if isinstance(x, torch.Tensor)))
        head = functools.partial(_embeddings, holder, owner) if _is_sentence_encoder(holder) else None
        tuned = limits.tune(*methods[name].request(largest), replace(request, samples=named), budget_s, start, head)
    # Each build of the copy looks the result up by the limit and by the metric's name in the tank.
    metric = tuned.record.entry.manifest.key.parts["metric"] if tuned.record else None
    chosen = replace(options, max_error=options.max_error if metric else None, metric=metric, export_quant_file=None)
    return objects.compiled_copy(holder, example, chosen), tuned


def _is_sentence_encoder(holder: Any) -> bool:
    return derives_from(holder, "sentence_transformers", "SentenceTransformer")


def _calls_made(
    holder: Any, model: Any, names: Sequence[str], inputs: Sequence[Any], size: int, seed: int
) -> tuple[str, list[tuple[Any, Any]]]:
    """Gives the object its inputs in shuffled batches, and returns the model's method that it calls, and the calls."""
    calls: dict[str, list[tuple[Any, Any]]] = {}

    def recording(name: str, *args: Any, **kwargs: Any) -> Any:
        calls.setdefault(name, []).append((args, kwargs))
        return getattr(model, name)(*args, **kwargs)

    stand_in = CompiledModule({name: functools.partial(recording, name) for name in names}, model)
    clone = copy.deepcopy(holder, {id(model): stand_in})
    run: Any = (
        clone.encode if _is_sentence_encoder(holder) else clone.predict if isinstance(clone, torch.nn.Module) else clone
    )
    distinct = [*{item if isinstance(item, str | tuple) else id(item): item for item in inputs}.values()]
    random.Random(seed).shuffle(distinct)
    for first in range(0, len(distinct), size):
        run(distinct[first : first + size], batch_size=size)
    if len(calls) != 1:
        raise UsageError(f"The inputs reach {len(calls)} methods of the model.\nTune it on one kind of input.")
    return calls.popitem()


@torch.no_grad()
def _embeddings(holder: Any, owner: Any, result: Any, mask: Array | None) -> Array:
    """Runs the modules that follow the transformer in a SentenceTransformer, such as its pooling."""
    features = {"token_embeddings": result[0], **({} if mask is None else {"attention_mask": to_torch(mask.copy())})}
    modules = [*holder]
    for module in modules[modules.index(owner) + 1 :] if owner in modules and result[0].dim() == 3 else ():
        features = module(features)
    return to_numpy(features.get("sentence_embedding", result[0]))
