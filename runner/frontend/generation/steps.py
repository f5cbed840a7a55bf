"""Wraps a transformers model as the modules that are traced, in which the key-value cache is plain tensors.

The model's own code runs unchanged. It is only given a cache whose layers write into those tensors, and return the part
of them that is in use.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module
from transformers import cache_utils

from runner.errors import ModelError
from runner.frontend.generation.original import Original
from runner.graph.ops.cache import append, window
from runner.runtime.generation.decoder import POSITIONS

Tensors = Mapping[str, torch.Tensor]

_KINDS = ("keys", "values")
ENCODED = "encoded"


@dataclass(frozen=True)
class CacheLayout:
    """Describes the cache that a model makes for itself."""

    windows: Sequence[int | None]
    """Each layer attends to this many of the latest tokens, or with None to all of them."""
    tensors: Tensors
    """These are the tensors of self-attention's cache by name, and `cross` has those of cross-attention's."""
    cross: Tensors

    @classmethod
    def of(cls, cache: Any, model_name: str) -> CacheLayout:
        own = getattr(cache, "self_attention_cache", cache)
        layers = getattr(own, "layers", [])
        kinds = {type(layer) for layer in layers if getattr(layer, "is_initialized", True)}
        if not kinds or (others := kinds - {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}):
            kept = f"a {min(kind.__name__ for kind in others)}" if kinds else "no key-value cache"
            raise ModelError(
                f"{model_name} keeps {kept} between tokens, and tankrun can keep only attention's keys and values."
                "\nLeave out --task to compile its forward call."
            )
        cross = _tensors_of(cache.cross_attention_cache, "cross_") if own is not cache else {}
        return cls([getattr(layer, "sliding_window", None) for layer in layers], _tensors_of(own), cross)


class Encode(torch.nn.Module):
    def __init__(self, original: Original) -> None:
        super().__init__()
        self.model, self._encode, self.training = original.model, original.encode, False

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self._encode(*inputs.values())


class Attend(torch.nn.Module):
    """Runs the decoder only for the keys and values that it stores for cross-attention. The rest is dead code."""

    def __init__(self, original: Original) -> None:
        super().__init__()
        self.model, self._step, self.training = original.model, original.step, False

    def forward(self, hidden: torch.Tensor) -> dict[str, Tensors]:
        ids = hidden.new_zeros((hidden.shape[0], 2), dtype=torch.int64)
        _, cache = self._step(ids, torch.ones_like(ids), None, None, hidden)
        return {"state": {**_tensors_of(cache.cross_attention_cache, "cross_"), ENCODED: hidden}}


class Step(torch.nn.Module):
    """Takes new tokens through the model. See `runtime.generation.decoder` for its arguments."""

    def __init__(self, original: Original, layout: CacheLayout) -> None:
        super().__init__()
        self.model, self._step, self._windows, self.training = original.model, original.step, layout.windows, False

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        kept: torch.Tensor,
        position_ids: torch.Tensor | None = None,
        source_mask: torch.Tensor | None = None,
        *,
        visible: Mapping[int, torch.Tensor],
        state: Tensors,
    ) -> dict[str, Any]:
        length, count = input_ids.shape[1], kept.shape[0]
        past = attention_mask.shape[1] - length
        layers = [
            _Layer(state.get(f"keys{n}"), state.get(f"values{n}"), past, size, visible[size].shape[0] if size else None)
            for n, size in enumerate(self._windows)
        ]
        cache = own = cache_utils.Cache(layers=layers)
        if ENCODED in state:
            cross = [_filled(state.get(f"cross_keys{n}"), state.get(f"cross_values{n}")) for n in range(len(layers))]
            cache = cache_utils.EncoderDecoderCache(own, cache_utils.Cache(layers=cross))

        def last_positions(x: torch.Tensor) -> torch.Tensor:
            is_whole = str(x.shape[1]) == str(length)  # Comparing the sizes themselves would restrict them.
            return window(x, 1, torch.sym_max(0, length - count), count) if is_whole else x

        # Whatever follows the output layer treats each position alone, so the others are dropped just before it.
        head = self.model.get_output_embeddings() or torch.nn.Identity()
        with (
            head.register_forward_pre_hook(lambda _, inputs: (last_positions(inputs[0]), *inputs[1:])),
            _scratch_buffers(self.model),
        ):
            logits, _ = self._step(input_ids, attention_mask, position_ids, cache, state.get(ENCODED), source_mask)
        return {"logits": last_positions(logits), "state": _tensors_of(own)}


class _Layer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Stands in for one layer's cache, of which the first `past` positions are in use.

    A layer with a sliding window of that `size` lets the new tokens see only the last `visible` positions.
    """

    def __init__(
        self, keys: torch.Tensor | None, values: torch.Tensor | None, past: int, size: int | None, visible: int | None
    ) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized, self.length = keys, values, keys is not None, past
        self.is_sliding, self.sliding_window, self._visible = size is not None, size, visible

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        (visible, first), start = self.get_mask_sizes(keys.shape[POSITIONS]), torch.sym_max(0, self.length)
        self.keys, self.values = append(self.keys, keys, start), append(self.values, values, start)
        self.length += keys.shape[POSITIONS]
        return tuple(window(x, POSITIONS, torch.sym_max(0, first), visible) for x in (self.keys, self.values))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns how many keys these new tokens can see, and the position of the first of them."""
        total = self.length + query_length
        return (total, 0) if self._visible is None else (self._visible, total - self._visible)

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1


def _scratch_buffers(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Lets the model overwrite its buffers during a step, as some do with their rotary frequencies.

    No such change outlasts the step. Verification would notice if the model relied on that.
    """
    return _reparametrize_module(model, {name: x.clone() for name, x in model.named_buffers()}, tie_weights=True)


def _filled(keys: torch.Tensor | None, values: torch.Tensor | None) -> Any:
    layer = cache_utils.DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, keys is not None
    return layer


def _tensors_of(cache: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    layers = ((n, layer) for n, layer in enumerate(cache.layers) if layer.is_initialized)
    return {f"{prefix}{kind}{n}": getattr(layer, kind) for n, layer in layers for kind in _KINDS}
