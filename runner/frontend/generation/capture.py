"""Traces each function of a model that generates, and describes the whole as one program from tokens to logits."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.interface.signature import Signature, TensorSpec, by_name
from runner.core.interface.sizes import Dimension, Sizes
from runner.core.interface.tree import Tree
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend import examples
from runner.frontend.arguments import Arguments
from runner.frontend.copies import sharing_weights
from runner.frontend.generation import checkpoints, steps
from runner.frontend.generation.original import Original
from runner.frontend.program import Program, capture
from runner.frontend.state import PREFIX as STATE_PREFIX
from runner.frontend.tracing import FlatModel, rejected
from runner.runtime.artifact import Checkpoint
from runner.runtime.generation.decoder import ATTEND, BATCH, CAPACITY, ENCODE, POSITIONS, PREFILL
from runner.runtime.verify.cases import resized

# The functions are traced at these sizes. They differ from each other, so that no two can be taken to be equal.
_BATCH, _KEPT, _LENGTH, _VISIBLE, _TOTAL, _CAPACITY = 2, 3, 5, 8, 11, 17
_EXAMPLE_TOKENS = 16
_MASK, _TARGET = "attention_mask", "decoder_input_ids"


@dataclass(frozen=True, kw_only=True)
class GenerationProgram(Program):
    """Its own signature is that of `decoder.score`, and its `exported` is the graph of `prefill`."""

    functions: Mapping[str, Program]
    original: Original
    checkpoint: Checkpoint
    own_dtype: torch.dtype
    """The checkpoint holds its weights in this dtype. They are traced in float32, which holds them all exactly."""
    windows: frozenset[int]
    """Some layers attend to only this many of the latest tokens."""
    quantized_weights: dict[Any, Any] = field(default_factory=dict)
    """Rounding the weights takes long, so all builds of this program share them. See `BlockScheme.weights`."""
    quantized_bits: set[int] = field(default_factory=set)
    """Every layer has been rounded to each of these numbers of bits."""


def capture_generation(model: Any, arguments: Arguments, options: Options) -> GenerationProgram:
    checkpoint, own_dtype, start = checkpoints.describe(model, options), model.dtype, time.perf_counter()
    model = sharing_weights(model, lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else None))
    if model._can_set_experts_implementation():  # The other ways to run experts have sizes that depend on the data.
        model.set_experts_implementation("batched_mm")
    example = _example(model, arguments, options, checkpoint.max_length)
    source = {name: array for name, array in example.items() if _TARGET in example and name != _TARGET}
    original, functions = Original(model, [*source]), dict[str, Program]()

    small = [to_torch(resized(array, (_BATCH, *_traced_sizes(name, array))).copy()) for name, array in source.items()]
    ids = torch.zeros(_BATCH, _LENGTH, dtype=torch.int64)
    try:
        with torch.no_grad():
            encoded = original.encode(*small) if source else None
            logits, cache = original.step(ids, torch.ones_like(ids), ids, None, encoded)
    except Exception as error:
        raise rejected(error, [*itertools.starmap(TensorSpec.of, example.items())]) from error
    layout = steps.CacheLayout.of(cache, type(model).__name__)

    inputs = {"input_ids": ids, _MASK: torch.ones(_BATCH, _TOTAL).long(), "kept": torch.zeros(_KEPT).long()}
    axes: dict[str, Any] = {"input_ids": [BATCH, "length"], _MASK: [BATCH, "total"], "kept": ["kept"]}
    state = {name: x.new_zeros(_BATCH, x.shape[1], _CAPACITY, x.shape[3]) for name, x in layout.tensors.items()}
    state_axes: dict[str, Any] = {name: {0: BATCH, POSITIONS: CAPACITY} for name in state}
    if encoded is None:
        inputs["position_ids"], axes["position_ids"] = ids.clone(), axes["input_ids"]
    else:
        length = "source" if "input_ids" in source else None
        given = dict(zip(source, small, strict=True))
        functions[ENCODE] = _trace(steps.Encode(original), given, dict.fromkeys(source, (BATCH, length)), options)
        functions[ATTEND] = _trace(steps.Attend(original), {"hidden": encoded}, {"hidden": [BATCH, length]}, options)
        state |= {**layout.cross, steps.ENCODED: encoded}
        state_axes |= {name: {0: BATCH, POSITIONS: length} for name in layout.cross} | {steps.ENCODED: [BATCH, length]}
        if _MASK in source:
            inputs["source_mask"], axes["source_mask"] = given[_MASK], [BATCH, length]
    step = steps.Step(original, layout)
    windows = sorted({*filter(None, layout.windows)})
    visible = {size: torch.zeros(_VISIBLE).long() for size in windows}
    axes |= {"visible": {size: [f"visible{size}"] for size in windows}, "state": state_axes}
    functions[PREFILL] = _trace(step, {**inputs, "visible": visible, "state": state}, axes, options)

    arrays = [*example.values()]
    return GenerationProgram(
        flat=FlatModel(original, Arguments(tuple(to_torch(array.copy()) for array in arrays))),
        exported=functions[PREFILL].exported,
        signature=_signature(example, logits.shape[-1], checkpoint.max_length),
        example=arrays,
        constructors={},
        tracing_s=time.perf_counter() - start,
        functions=functions,
        original=original,
        checkpoint=checkpoint,
        own_dtype=own_dtype,
        windows=frozenset(windows),
    )


def _traced_sizes(name: str, array: Array) -> Sequence[int]:
    """Returns the sizes after the batch's. Text is traced at a length of its own, since it may have just one token."""
    return (_CAPACITY + 2,) if name in ("input_ids", _MASK) else array.shape[1:]


def _trace(module: torch.nn.Module, inputs: Mapping[str, Any], axes: Mapping[str, Any], options: Options) -> Program:
    arguments = Arguments((), inputs, dynamic_shapes=axes, accepts_any_example=True)
    program = capture(module, arguments, Options(seed=options.seed))
    specs = (*program.signature.inputs, *program.signature.outputs)
    state = tuple(dict.fromkeys(spec.name for spec in specs if spec.name.startswith(STATE_PREFIX)))
    return replace(program, signature=replace(program.signature, state=state))


def _example(model: Any, arguments: Arguments, options: Options, max_length: int) -> dict[str, Array]:
    """Returns the inputs of `decoder.score`: the user's, or else some that are made up."""
    if arguments.dynamic_shapes is not None:
        raise UsageError("A model that generates takes every batch size and length.\nLeave out dynamic_shapes.")
    is_given = arguments.give_inputs(options) or options.inputs or options.input_shape
    arguments = arguments if not arguments.is_empty else examples.arguments_for(model, options)
    given = {
        name: to_numpy(x)
        for name, x in by_name(examples.positional_names(model), arguments.args, arguments.kwargs).items()
    }
    main = model.main_input_name if model.config.is_encoder_decoder else "input_ids"
    if main not in given or given[main].ndim < 2:
        raise UsageError(f"The example must have a batch of `{main}`.\nPass that, or leave the example out.")
    example = {main: given[main].astype(np.int64 if main == "input_ids" else np.float32)}
    if main == "input_ids":
        longest = _EXAMPLE_TOKENS if not is_given else None if model.config.is_encoder_decoder else max_length
        example[_MASK] = given.get(_MASK, np.ones_like(example[main])).astype(np.int64)
        example = {
            name: array[:, :longest][:, : None if is_given else max_length].copy() for name, array in example.items()
        }
    if model.config.is_encoder_decoder:
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        shape = len(example[main]), min(_EXAMPLE_TOKENS, max_length)
        example[_TARGET] = np.random.default_rng(options.seed).integers(0, vocabulary, shape)
    if options.batch_size:
        example = {name: resized(array, (options.batch_size, *array.shape[1:])) for name, array in example.items()}
    return example


def _signature(example: Mapping[str, Array], vocabulary: int, max_length: int) -> Signature:
    def spec_of(name: str, array: Array) -> TensorSpec:
        is_source = _TARGET in example and name != _TARGET
        rest = array.shape[1:] if array.dtype.kind == "f" else ("source" if is_source else "length",)
        return TensorSpec(name, (BATCH, *rest), array.dtype.name)

    inputs = tuple(itertools.starmap(spec_of, example.items()))
    dimensions = (Dimension(BATCH), Dimension("length", high=max_length))
    return Signature(
        positional=tuple(example),
        arguments=tuple((name, Tree("tensor")) for name in example),
        inputs=inputs,
        result=Tree("object", ("logits",), (Tree("tensor"),)),
        outputs=(TensorSpec("logits", (BATCH, "length", vocabulary), "float32"),),
        fills={_MASK: 1} if _MASK in example else {},
        sizes=Sizes(dimensions),
    )
