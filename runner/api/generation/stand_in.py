"""Makes a transformers model that has no weights, and whose `forward` runs the compiled steps.

Its `generate` is transformers' own, so beam search, logits processors and pipelines all work on it. Its parameters are
on the meta device, so that any code which tried to compute with them would fail and not give a wrong answer.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from transformers import modeling_outputs

from runner.api.generation import inputs as checks
from runner.core.interface.arrays import is_tensor, to_numpy, to_torch
from runner.errors import RunnerError, UsageError
from runner.runtime.artifact import Checkpoint
from runner.runtime.generation import settings
from runner.runtime.generation.decoder import ENCODE, Decoder, encode
from runner.runtime.loaded import LoadedModel

# transformers hands these on to `forward`, where they mean nothing. A tokenizer comes with `stop_strings`.
_IGNORED = ("return_dict", "tokenizer")


def shell_of(checkpoint: Checkpoint) -> Any:
    """Builds the checkpoint's class on the meta device."""
    kind: Any = getattr(transformers, checkpoint.class_name, None)
    if transformers.GenerationMixin not in getattr(kind, "__mro__", ())[1:]:
        raise UsageError(f"transformers has no model {checkpoint.class_name}, so it cannot run its own search on it.")
    with torch.device("meta"):
        shell = kind(kind.config_class.from_dict(json.loads(checkpoint.config)))
    shell.generation_config = transformers.GenerationConfig.from_dict(json.loads(checkpoint.generation_config))
    return shell.eval()


def around(model: LoadedModel, shell: Any) -> Any:
    """Gives a model on the meta device the compiled steps, and returns it."""
    # transformers takes a model's device and dtype from its first parameter.
    shell._parameters = {"anchor": torch.nn.Parameter(torch.empty(0), requires_grad=False), **shell._parameters}
    shell.generation_config.cache_implementation, shell.generation_config.use_cache = None, True
    steps = _Steps(model, "cache" if "cache" in inspect.signature(shell.forward).parameters else "past_key_values")
    _replace(shell, "forward", steps.forward)
    _replace(shell, "generate", _on_one_thread()(shell.generate))
    if ENCODE in model.signature.functions:
        _replace(shell.get_encoder(), "forward", steps.encode)
    return shell


def generate(stand_in: Any, tensors: Mapping[str, Any], options: Mapping[str, Any], *, wants_numpy: bool) -> Any:
    """Calls the stand-in's `generate`, which gets and gives tensors on the CPU."""
    given = {name: to_torch(checks.as_array(name, x).copy()) for name, x in tensors.items() if x is not None}
    options, seed = dict(options), options.get("seed")
    options.pop("seed", None)
    try:
        with torch.random.fork_rng(devices=[], enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            result = stand_in.generate(**given, **options)
    except RunnerError:
        raise
    except (ValueError, TypeError) as error:
        raise UsageError(f"transformers' generate refuses the call: {error}") from error
    return to_numpy(result) if wants_numpy and is_tensor(result) else result


class _Cache(transformers.Cache):  # type: ignore[misc]
    """Lets transformers reorder and shorten the key-value cache that a decoder keeps on the device."""

    def __init__(self, decoder: Decoder, batch: int) -> None:
        super().__init__(layers=[])
        self.decoder, self._batch = decoder, batch

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.decoder.length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.decoder.select(to_numpy(beam_idx), among_beams=True)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select(np.arange(self._batch)[to_numpy(indices)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(np.arange(self._batch).repeat(repeats))

    def crop(self, tokens: int) -> None:
        """Drops this many tokens if the number is negative, and else keeps this many, where 0 means all."""
        length = self.decoder.length
        self.decoder.length = min(tokens, length) if tokens > 0 else max(0, length + tokens)

    def _select(self, rows: Any) -> None:
        self.decoder.select(rows)
        self._batch = len(rows)


class _Steps:
    def __init__(self, model: LoadedModel, cache_name: str) -> None:
        assert model.description.checkpoint
        self._model, self._cache_name, self._limit = model, cache_name, model.description.checkpoint.max_length
        self._encoder, self._main = model.signature.functions.get(ENCODE), model.signature.inputs[0].name

    def encode(self, **given: Any) -> Any:
        assert self._encoder
        arrays = checks.checked(self._model, {name: given.pop(name, None) for name in (self._main, checks.MASK)})
        _refuse(given)
        hidden, _ = encode(self._model.session, [arrays[spec.name] for spec in self._encoder.inputs])
        return modeling_outputs.BaseModelOutput(last_hidden_state=to_torch(hidden))

    def forward(self, **given: Any) -> Any:
        prefix = "decoder_" if self._encoder else ""
        names = f"{prefix}input_ids", prefix + checks.MASK, *["position_ids"] * (not prefix)
        ids, mask, *positions = (_array(name, given.pop(name, None)) for name in names)
        source = {name: given.pop(name, None) for name in (self._main, checks.MASK, "encoder_outputs")}
        cache, kept, keeps_cache = (
            given.pop(self._cache_name, None),
            given.pop("logits_to_keep", 0),
            given.pop("use_cache", True),
        )
        _refuse(given)
        if not isinstance(cache, _Cache):
            if cache is not None and (cache.get_seq_length() or cache.is_compileable):
                raise UsageError(f"A compiled model keeps its own cache, and cannot use this {type(cache).__name__}.")
            cache = _Cache(self._new_decoder(source), len(ids))
        if (length := cache.decoder.length + ids.shape[1]) > self._limit:
            raise settings.too_long(length, self._limit)
        own_positions = next((np.broadcast_to(array, ids.shape) for array in positions if array is not None), None)
        logits = to_torch(cache.decoder.step(ids, mask, own_positions, min(int(kept), ids.shape[1]) or ids.shape[1]))
        kind = modeling_outputs.Seq2SeqLMOutput if self._encoder else modeling_outputs.CausalLMOutputWithPast
        return kind(logits=logits, **{self._cache_name: cache} if keeps_cache is not False else {})

    def _new_decoder(self, source: dict[str, Any]) -> Decoder:
        if not self._encoder:
            return Decoder(self._model.session)
        hidden = (source.pop("encoder_outputs") or self.encode(**source))[0]
        takes_mask = any(spec.name == checks.MASK for spec in self._encoder.inputs)
        mask = _array(checks.MASK, source[checks.MASK]) if takes_mask else None
        return Decoder(self._model.session, checks.as_array("encoder_outputs", hidden), mask)


def _array(name: str, value: Any) -> Any:
    return None if value is None else checks.as_array(name, value)


def _refuse(rest: Mapping[str, Any]) -> None:
    if names := [name for name, x in rest.items() if x is not None and x is not False and name not in _IGNORED]:
        raise UsageError(f"A model that is compiled for generation cannot take `{names[0]}`.\nLeave it out.")


def _replace(module: torch.nn.Module, name: str, function: Any) -> None:
    """Replaces a method, and keeps its signature, which transformers reads to decide what to pass."""
    original = getattr(module, name)
    positional = [*inspect.signature(original).parameters]

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(**dict(zip(positional, args, strict=False)), **kwargs)

    vars(module)[name] = method


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """Keeps PyTorch's work on the logits to this thread. Its other threads would spin on the cores of the next step."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
