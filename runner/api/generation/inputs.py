"""Checks the tensors that a caller passes to a model that generates."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.core.interface.arrays import Array, is_tensor, to_numpy
from runner.errors import UsageError
from runner.runtime.generation.decoder import ENCODE
from runner.runtime.loaded import LoadedModel

MASK = "attention_mask"


def as_array(name: str, value: Any) -> Array:
    """Returns a batch of features as float32, and one of tokens, positions or a mask as int64."""
    if not is_tensor(value):
        raise UsageError(f"`{name}` must be a tensor or a NumPy array, not {type(value).__name__}.")
    array, is_integral = to_numpy(value), name.endswith(("_ids", MASK))
    if is_integral and (array.ndim != 2 or not array.size):
        raise UsageError(f"`{name}` must have the shape [batch, length], and not be empty. It is {list(array.shape)}.")
    if name.endswith("_ids") and array.dtype.kind not in "iu":
        raise UsageError(f"`{name}` must hold integers, and is {array.dtype.name}.")
    return array.astype(np.int64 if is_integral else np.float32, copy=False)


def checked(model: LoadedModel, given: Mapping[str, Any]) -> dict[str, Array]:
    """Converts the tensors that are not None, and adds the encoder's mask if it takes one and has none."""
    arrays = {name: as_array(name, value) for name, value in given.items() if value is not None}
    main, encoder = model.signature.inputs[0].name, model.signature.functions.get(ENCODE)
    if main not in arrays:
        raise UsageError(f"The argument `{main}` is missing.")
    for name, array in arrays.items():
        like = arrays.get("decoder_input_ids" if name.startswith("decoder_") else "input_ids", array)
        if len(array) != len(arrays[main]) or (name != main and array.shape != like.shape):
            raise UsageError(f"`{name}` has the shape {list(array.shape)}, which does not fit the other inputs.")
    if encoder and any(spec.name == MASK for spec in encoder.inputs):
        arrays.setdefault(MASK, np.ones_like(arrays[main]))
    elif encoder and not arrays.pop(MASK, np.ones(1)).all() and not _ignores_mask(model):
        raise UsageError(f"The encoder was compiled without `{MASK}`.\nPass inputs that have no padding.")
    return arrays


def _ignores_mask(model: LoadedModel) -> bool:
    """Tells whether it is a speech model that is always given a whole window of sound, and hears padding as silence."""
    assert model.description.checkpoint
    return "no_timestamps_token_id" in json.loads(model.description.checkpoint.generation_config)
