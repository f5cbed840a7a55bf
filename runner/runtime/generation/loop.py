"""Generates one token after another, until every sequence has ended or is long enough."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from runner.core.interface.arrays import Array
from runner.errors import UsageError, warn
from runner.runtime.generation import speech
from runner.runtime.generation.decoder import ENCODE, Decoder, Functions, encode, positions_of
from runner.runtime.generation.sampling import Sampler
from runner.runtime.generation.settings import GenerationSettings, final_length

OnTokens = Callable[[Array], None]
"""Such a callback gets the prompts first, and then each step's tokens, as the `put` of a transformers streamer does."""


def generate(
    functions: Functions,
    inputs: Mapping[str, Array],
    settings: GenerationSettings,
    given: Mapping[str, Any],
    limit: int,
    on_tokens: OnTokens,
) -> Array:
    """Returns the sequences. `given` has the options that the call named, and `limit` is the build's max_length."""
    inputs = {name: array.repeat(settings.num_return_sequences or 1, 0) for name, array in inputs.items()}
    if ENCODE in functions.signature.functions:
        source = [inputs[spec.name] for spec in functions.signature.functions[ENCODE].inputs]
        decoder, ids = _after_encoding(functions, source, inputs.get("decoder_input_ids"), settings)
        mask = np.ones_like(ids)
    else:
        decoder, ids = Decoder(functions), inputs["input_ids"]
        mask = inputs["attention_mask"] if "attention_mask" in inputs else _mask_of(ids, settings)
    if not mask[:, -1].all():
        warn("A prompt ends in padding, so its continuation will be wrong.\nPad prompts on the left.")
    length = final_length(settings, given, ids.shape[1], limit)
    sequences = _continued(decoder, ids, mask, length, settings, on_tokens)
    return speech.transcripts(settings, sequences[:, ids.shape[1] :]) if settings.is_for_speech else sequences


def _continued(
    decoder: Decoder, ids: Array, mask: Array, length: int, settings: GenerationSettings, on_tokens: OnTokens
) -> Array:
    (batch, prompt), room = ids.shape, ((0, 0), (0, length - ids.shape[1]))
    tokens, mask, paddings = np.pad(ids, room), np.pad(mask, room, constant_values=1), (mask != 0).argmax(1).tolist()
    positions, choose, running = positions_of(mask), Sampler(settings, prompt, length), set(range(batch))
    on_tokens(ids)
    for end in range(prompt, length):
        new = slice(decoder.length, end)
        logits = decoder.step(tokens[:, new], mask[:, :end], positions[:, new])
        for row in range(batch):
            is_running = row in running
            token = choose(logits[row, 0], tokens[row, :end], paddings[row]) if is_running else settings.padding_token
            tokens[row, end] = token
            if token in settings.end_tokens:
                running.discard(row)
        on_tokens(tokens[:, end].copy())
        if not running:
            return tokens[:, : end + 1].copy()
    return tokens


def _after_encoding(
    functions: Functions, source: Sequence[Array], ids: Array | None, settings: GenerationSettings
) -> tuple[Decoder, Array]:
    """Runs the encoder, and returns a decoder with the tokens that it starts from."""
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if start is None:
        raise UsageError(
            "The checkpoint does not say which token its decoder starts with.\nPass decoder_start_token_id."
        )
    decoder, first = Decoder(functions, *encode(functions, source)), np.full((len(source[0]), 1), start)
    if ids is not None:
        return decoder, ids if (ids[:, 0] == start).any() else np.concatenate([first, ids], 1)
    return decoder, speech.prompt(settings, first, decoder.step) if settings.is_for_speech else first


def _mask_of(ids: Array, settings: GenerationSettings) -> Array:
    """Takes the padding token for padding, unless it is an end token too."""
    is_known = settings.pad_token_id is not None and settings.pad_token_id not in settings.end_tokens
    return (ids != settings.pad_token_id).astype(np.int64) if is_known else np.ones_like(ids)
