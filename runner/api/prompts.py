"""Turns a user's prompts into the samples that a model that generates is measured on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from runner.api.generation import text
from runner.builder.job import Job
from runner.core import spans
from runner.core.interface import textfiles, userfiles
from runner.core.interface.arrays import Array, is_tensor, to_numpy, to_torch
from runner.errors import UsageError
from runner.frontend import hub
from runner.frontend.generation.capture import GenerationProgram
from runner.tuning.precision import samples
from runner.tuning.precision.samples import SampleCall

_NEW_TOKENS = 16
_MAX_BYTES = 2**26


def continued(job: Job, given: str | Sequence[Any] | None) -> tuple[list[SampleCall], str]:
    """Returns each prompt with the tokens that the original continues it with, and a digest of the prompts.

    `given` is a text file with a prompt on each line, a file of tensors, or a list of texts or of tokenized prompts.
    """
    program = job.trace_original()
    assert isinstance(program, GenerationProgram)
    items = _read(Path(given)) if isinstance(given, str) else [*(given or ())]
    texts = [item for item in items if isinstance(item, str)]
    tokenizer = text.tokenizer_of(transformers, program.checkpoint.name, job.options) if texts else None
    main = program.signature.inputs[0]
    encoded = (text.encode(transformers, tokenizer, x, job.options) if isinstance(x, str) else x for x in items)
    prompts = [row.astype(main.dtype) for item in encoded for row in _rows(item, main.name, len(main.shape))]
    with spans.step(f"Continuing {len(prompts)} prompts with the original"):
        calls = [SampleCall(_continued(program, prompt), 1) for prompt in prompts]
    return calls, samples.digest_of(SampleCall([prompt], 1) for prompt in prompts)


def _read(path: Path) -> list[Any]:
    if path.suffix.lower() not in userfiles.SUFFIXES:
        return [*filter(None, map(str.strip, textfiles.read(path, "file of prompts", _MAX_BYTES).splitlines()))]
    unnamed, named = userfiles.read(path)
    return [unnamed[0] if unnamed else named]


def _rows(item: Any, name: str, rank: int) -> Iterator[Array]:
    """Yields each sequence of a batch, as a batch of one without its padding."""
    tensor, mask = (item.get(name), item.get("attention_mask")) if isinstance(item, Mapping) else (item, None)
    if tensor is None or not is_tensor(tensor) or tensor.ndim not in (rank - 1, rank):
        raise UsageError(f"A prompt must be a text, or a tensor or a dict with `{name}`.\nCheck the inputs.")
    for n, row in enumerate(to_numpy(tensor).reshape(-1, *tensor.shape[1 - rank :])):
        yield (row if mask is None or rank != 2 else row[to_numpy(mask).reshape(-1, len(row))[n] != 0])[None]


@torch.no_grad()
def _continued(program: GenerationProgram, prompt: Array) -> list[Array]:
    has_encoder, longest = bool(program.original.source_names), program.checkpoint.max_length
    if (room := longest - (1 if has_encoder else prompt.shape[1])) < 0:
        raise UsageError(f"A prompt has {prompt.shape[1]} tokens, and the model takes {longest}.\nShorten it.")
    source = [prompt, np.ones_like(prompt)][: len(program.original.source_names) or 2]
    ids, settings = prompt, {"do_sample": False, "num_beams": 1, "max_new_tokens": min(room, _NEW_TOKENS)}
    if room:
        mask = {"attention_mask": to_torch(source[1])} if len(source) > 1 else {}
        with hub.quiet(transformers):
            ids = to_numpy(program.original.model.generate(to_torch(prompt), **mask, **settings))
    return [*source, ids] if has_encoder else [ids, np.ones_like(ids)]
