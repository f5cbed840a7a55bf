"""Makes example inputs for a model that came without any, from a file, --input-shape or the model's config."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.core.interface import userfiles
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import is_float, name_of, numpy_dtype
from runner.core.options.parsers import InputShape
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.batches import check_size

_TOKENS = 128
_DECODER_TOKENS = 16
_PIXELS = 224
_SAMPLES = 16000


@dataclass(frozen=True)
class _Input:
    name: str
    shape: tuple[int, ...]
    dtype: str
    vocabulary: int = 2
    fill: int | None = None
    """A tensor that accompanies the token ids, such as a mask, has their shape and is full of this neutral value."""


def arguments_for(model: Callable[..., Any], options: Options) -> Arguments:
    declared = _transformers_inputs(model) or _timm_inputs(model)
    if options.inputs:
        return _from_file(model, Path(options.inputs), declared)
    if options.input_shape:
        inputs = _from_shapes(model, options.input_shape, declared)
    elif declared:
        inputs = list(declared.values())
    elif any(parameter.default is parameter.empty for parameter in _parameters(model)):
        raise UsageError(
            "The model does not tell what inputs it takes.\n"
            "Give --input-shape (such as 1,3,224,224) or --inputs FILE; from Python, pass example arguments."
        )
    else:
        return Arguments()
    check_size([item.shape for item in inputs], "--input-shape")
    generator = np.random.default_rng(options.seed)
    arrays = {item.name: _generate(item, generator) for item in inputs}
    fills = {item.name: item.fill for item in inputs if item.fill is not None}
    return replace(_as_arguments(model, arrays), fills=fills)


def positional_names(model: Callable[..., Any]) -> tuple[str, ...]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return tuple(item.name for item in _parameters(model) if item.kind in kinds)


def extra_keywords(model: Callable[..., Any], given: Iterable[str]) -> tuple[str, ...]:
    """Returns the keywords that the model has no parameter for, and so takes through `**kwargs`."""
    named = {item.name for item in _parameters(model) if item.kind != item.VAR_KEYWORD}
    return tuple(name for name in given if name not in named)


def default_values(model: Callable[..., Any]) -> dict[str, Any]:
    return {item.name: item.default for item in _parameters(model) if item.default is not item.empty}


def _parameters(model: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        function = model.forward if isinstance(model, torch.nn.Module) else model
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # A built-in function, such as torch.relu.
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def _name_at(model: Callable[..., Any], position: int) -> str:
    names = positional_names(model)
    return names[position] if position < len(names) else f"arg{position}"


def _as_arguments(model: Callable[..., Any], arrays: dict[str, Array]) -> Arguments:
    args: list[Array] = []
    while (name := _name_at(model, len(args))) in arrays:
        args.append(arrays.pop(name))
    parameters = _parameters(model)
    names = [item.name for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    # A transformers model takes any keyword, and ignores those that it does not know.
    takes_any = any(item.kind == item.VAR_KEYWORD for item in parameters) and not hasattr(model, "main_input_name")
    if not takes_any and (unknown := [name for name in arrays if name not in names]):
        raise UsageError(f"The model has no input `{unknown[0]}`. It takes: {', '.join(names)}.")
    return Arguments(tuple(args), arrays)


def _from_file(model: Callable[..., Any], path: Path, declared: dict[str, _Input]) -> Arguments:
    unnamed, named = userfiles.read(path)
    count = len(unnamed)
    order = [*declared][:count] if count <= len(declared) else [_name_at(model, n) for n in range(count)]
    arrays = dict(zip(order, unnamed, strict=True)) | named
    for name, array in arrays.items():
        if name in declared:
            arrays[name] = userfiles.conform(array, declared[name].dtype, name)
        elif array.dtype.kind == "f":
            arrays[name] = userfiles.conform(array, _float_dtype(model), name)
    return _as_arguments(model, arrays)


def _from_shapes(model: Callable[..., Any], shapes: Sequence[InputShape], declared: dict[str, _Input]) -> list[_Input]:
    leading = [item.name for item in declared.values() if item.fill is None]
    inputs: dict[str, _Input] = {}
    for position, given in enumerate(shapes):
        name = given.name or (leading[position] if position < len(leading) else _name_at(model, position))
        if name in inputs:
            raise UsageError(f"--input-shape gives `{name}` twice.\nGive each input once.")
        known = declared.get(name) or _guess(model, name, given.shape)
        inputs[name] = replace(known, shape=given.shape, dtype=given.dtype or known.dtype)
    batch = next(iter(inputs.values())).shape[0]
    for name, item in declared.items():
        follows_ids = item.fill is not None and "input_ids" in inputs
        shape = inputs["input_ids"].shape if follows_ids else (batch, *item.shape[1:])
        inputs.setdefault(name, replace(item, shape=shape))
    return list(inputs.values())


def _guess(model: Callable[..., Any], name: str, shape: tuple[int, ...]) -> _Input:
    """Guesses an input's dtype. It holds token ids if its name says so, or if it is first and meets an embedding."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    layers = [m for m in modules if next(m.parameters(recurse=False), None) is not None]
    table = next((layer for layer in layers if isinstance(layer, torch.nn.Embedding)), None)
    is_first = name == _name_at(model, 0) and len(shape) <= 2 and bool(layers) and layers[0] is table
    if "mask" in name:
        return _Input(name, shape, "int64", fill=1) if name == "attention_mask" else _Input(name, shape, "bool")
    dtype = "int64" if is_first or re.search(r"(^|_)(ids?|idx|tokens?|indices)$", name) else _float_dtype(model)
    return _Input(name, shape, dtype, table.num_embeddings if table else 2)


def _transformers_inputs(model: Any) -> dict[str, _Input]:
    if not hasattr(model, "main_input_name") or not hasattr(model, "config"):
        return {}
    config, takes, floats = model.config, {item.name for item in _parameters(model)}, _float_dtype(model)
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    vocabulary = getattr(text, "vocab_size", 2)
    inputs = []
    if model.main_input_name == "input_ids" and "input_ids" in takes:
        # RoBERTa's positions start after its padding id, so a table of n rows takes n - 2 tokens.
        limit = getattr(text, "max_position_embeddings", None) or _TOKENS + 2
        shape = (1, _TOKENS if limit >= _TOKENS + 2 else max(1, limit - 2))
        inputs += [_Input("input_ids", shape, "int64", vocabulary), _Input("attention_mask", shape, "int64", fill=1)]
        if getattr(text, "type_vocab_size", 0) > 1:
            inputs.append(_Input("token_type_ids", shape, "int64", fill=0))
    size = getattr(vision, "image_size", _PIXELS)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    inputs.append(_Input("pixel_values", (1, getattr(vision, "num_channels", 3), *sides), floats))
    inputs.append(_Input("input_values", (1, _SAMPLES), floats))
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        inputs.append(_Input("input_features", (1, config.num_mel_bins, 2 * config.max_source_positions), floats))
    if config.is_encoder_decoder:
        inputs.append(_Input("decoder_input_ids", (1, _DECODER_TOKENS), "int64", vocabulary))
    return {item.name: item for item in inputs if item.name in takes}


def _timm_inputs(model: Any) -> dict[str, _Input]:
    size, name = getattr(model, "pretrained_cfg", {}).get("input_size"), _name_at(model, 0)
    return {name: _Input(name, (1, *size), _float_dtype(model))} if size else {}


def _float_dtype(model: Callable[..., Any]) -> str:
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return next((name_of(weight.dtype) for weight in weights if weight.is_floating_point()), "float32")


def _generate(item: _Input, generator: np.random.Generator) -> Array:
    dtype = numpy_dtype(item.dtype)
    if item.fill is not None or "mask" in item.name:
        return np.full(item.shape, 1 if item.fill is None else item.fill, dtype)
    if is_float(item.dtype):
        return generator.standard_normal(item.shape, np.float32).astype(dtype, copy=False)
    stop = 2 if item.dtype == "bool" else min(item.vocabulary, np.iinfo(dtype).max)
    return generator.integers(0, stop, item.shape, dtype)
