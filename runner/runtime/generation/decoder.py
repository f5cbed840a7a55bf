"""Drives the functions of a model that generates, and keeps one generation's key-value cache between their calls.

function   takes                                                      and gives
encode     the encoder's inputs                                       its hidden states
attend     those hidden states                                        cross-attention's keys and values, as state
prefill    new tokens, their positions, and the mask of all tokens    the logits of the last few, and a longer cache
decode     the same, for one new token in each sequence               the same

A decoder-only model has just the last two. The mask's length tells a function how much of the cache is in use, and some
inputs are there only for their lengths. That of `kept` says how many positions' logits to compute, and that of
`visible.N` says how many keys the layers with a sliding window of N tokens must read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from runner.core.interface.arrays import Array, allocate
from runner.core.interface.dtypes import numpy_dtype
from runner.core.interface.signature import Signature

ENCODE, ATTEND, PREFILL, DECODE = "encode", "attend", "prefill", "decode"
BATCH, CAPACITY = "batch", "capacity"
POSITIONS = 2
"""A tensor of the cache is [batch, head, position, feature], and this is the axis of its positions."""
VERIFIED_STEPS = 4

# A prompt is taken this many tokens at a time, so that the memory for its activations does not grow with its length.
_CHUNK = 512
# The cache has room for this many more tokens than it needs at first. It doubles whenever it is full.
_HEADROOM = 200


class Functions(Protocol):
    """Runs a model's functions. A `Session` does so on a device, and verification does so in PyTorch."""

    signature: Signature

    def call(self, name: str, arrays: Sequence[Any], state: dict[str, Any]) -> list[Any]: ...

    def upload(self, array: Array) -> Any: ...


class Decoder:
    """Decodes one batch of sequences. Each generation has a decoder of its own, so threads can generate at once."""

    def __init__(self, functions: Functions, encoded: Array | None = None, source_mask: Array | None = None) -> None:
        """For an encoder-decoder, `encoded` holds the encoder's hidden states and `source_mask` its attention mask."""
        self._functions, self._state = functions, dict[str, Any]()
        signature = functions.signature.functions[PREFILL]
        self._cache = [spec for spec in signature.inputs if CAPACITY in spec.shape]
        self._takes = [spec.name for spec in signature.own_inputs]
        self._windows = {name: int(name.partition(".")[2]) for name in self._takes if name.startswith("visible.")}
        self.length = self._capacity = 0
        """This many tokens of each sequence are in the cache."""
        if encoded is not None:
            functions.call(ATTEND, [encoded], self._state)
            self._source_mask = np.ones(encoded.shape[:2], np.int64) if source_mask is None else source_mask

    def step(self, ids: Array, mask: Array | None = None, positions: Array | None = None, kept: int = 1) -> Array:
        """Appends tokens to the sequences, and returns the logits that follow each of the last `kept` of them.

        `mask` covers the earlier tokens too. By default nothing is masked, and `positions` count all tokens.
        """
        (batch, count), first = ids.shape, self.length
        mask = np.ones((batch, first + count), np.int64) if mask is None else mask
        positions = np.broadcast_to(np.arange(first, first + count), ids.shape) if positions is None else positions
        self._reserve(batch, first + count)
        parts = []
        for start in range(0, count, _CHUNK):
            stop = min(start + _CHUNK, count)
            wanted = stop - max(start, count - kept)
            logits = self._call(ids[:, start:stop], mask[:, : first + stop], positions[:, start:stop], max(1, wanted))
            parts += [logits] * (wanted > 0)
        self.length += count
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def select(self, rows: Array, *, among_beams: bool = False) -> None:
        """Keeps these sequences, in this order. The beams of one input share its cross-attention, which then stays."""
        if self._capacity:
            self._move(rows, self._capacity)
        if not among_beams and ATTEND in self._functions.signature.functions:
            for name in self._state.keys() - {spec.name for spec in self._cache}:
                self._state[name] = self._functions.upload(self._state[name].numpy()[rows])
            self._source_mask = self._source_mask[rows]

    def _call(self, ids: Array, mask: Array, positions: Array, kept: int) -> Array:
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "kept": np.zeros(kept, np.int64)}
        for name, size in self._windows.items():
            given[name] = np.zeros(min(mask.shape[1], size - 1 + ids.shape[1]), np.int64)
        inputs = [self._source_mask if name == "source_mask" else given[name] for name in self._takes]
        logits: Array = self._functions.call(DECODE if ids.shape[1] == 1 else PREFILL, inputs, self._state)[0]
        return logits

    def _reserve(self, batch: int, length: int) -> None:
        if length >= self._capacity:
            self._move(np.arange(batch), max(length + _HEADROOM, 2 * self._capacity))

    def _move(self, rows: Array, capacity: int) -> None:
        """Replaces the cache with a new one that holds these rows. Only the positions that are in use are copied."""
        for spec in self._cache:
            new = allocate(spec.shape_at({BATCH: len(rows), CAPACITY: capacity}), numpy_dtype(spec.dtype))
            if self.length:
                new[:, :, : self.length] = self._state[spec.name].numpy()[rows, :, : self.length]
            self._state[spec.name] = self._functions.upload(new)
        self._capacity = capacity


def encode(functions: Functions, inputs: Sequence[Array]) -> tuple[Array, Array | None]:
    """Runs the encoder, and returns its hidden states and its attention mask, if it takes one."""
    names = [spec.name for spec in functions.signature.functions[ENCODE].inputs]
    return functions.call(ENCODE, inputs, {})[0], dict(zip(names, inputs, strict=True)).get("attention_mask")


def positions_of(mask: Array) -> Array:
    """Numbers each sequence's own tokens from zero, so that padding on its left does not shift them."""
    return np.where(mask != 0, np.cumsum(mask != 0, 1) - 1, 0)


def score(functions: Functions, inputs: Sequence[Array], *, steps: int = VERIFIED_STEPS) -> Array:
    """Returns the logits that follow each token, and zeros at the padding. This is what verification compares.

    The last `steps` of them come from decoding one token at a time, after a prompt that was taken in two parts.
    """
    encoded: tuple[Array | None, ...] = ()
    if ENCODE in functions.signature.functions:
        encoded, ids = encode(functions, inputs[:-1]), inputs[-1]
        mask = np.ones_like(ids)
    else:
        ids, mask = inputs
    positions, length = positions_of(mask), ids.shape[1]
    logits = Decoder(functions, *encoded).step(ids, mask, positions, kept=length)
    if steps:
        prompt, decoder = max(1, length - steps), Decoder(functions, *encoded)
        for stop in filter(None, [prompt // 2, *range(prompt, length + 1)]):
            new = slice(decoder.length, stop)
            logits[:, stop - 1] = decoder.step(ids[:, new], mask[:, :stop], positions[:, new])[:, 0]
    logits[mask == 0] = 0
    return logits
