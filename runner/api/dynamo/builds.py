"""Keeps the compiled models that serve one Dynamo graph.

Dynamo passes weights as inputs, and reuses a graph for every module of a class. Our kernels need the weights packed in
advance, so each set of weights has its own build, and gets a new one when it changes.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.utils._python_dispatch import _disable_current_modes

from runner.api.dynamo.split import Core, inverse, lookups, memory_order
from runner.api.models import compile_or_load
from runner.core.options.table import Options
from runner.errors import ModelError, RunnerError, UsageError, warn
from runner.frontend.arguments import Arguments
from runner.frontend.watch import WeightWatcher
from runner.graph.lock import compile_lock
from runner.graph.nodes import aten
from runner.graph.sizes import size_of
from runner.runtime.model import CompiledModel


@dataclass(frozen=True)
class _Variants:
    watch: WeightWatcher
    identities: list[int]
    """Each weight's `id` is kept, because it stays the same when the weight is given other memory."""
    storages: list[weakref.ref[Any]]
    """Freeing a storage drops these builds. A weak reference to the weight would make `swap_tensors` fail."""
    models: dict[object, CompiledModel | None]
    """A dynamic build is keyed by the graph's scalar inputs. Each call's build is keyed by those and by its shapes."""


class Builds:
    def __init__(self, core: Core, weights: set[int], options: Options) -> None:
        self._core, self._options = core, options
        tensors = [n for n, item in enumerate(core.inputs) if isinstance(item, torch.Tensor)]
        self._weights = [n for n in tensors if n in weights]
        self._orders = {n: memory_order(core.inputs[n]) for n in tensors if n not in weights}
        axes = {size_of(size): (n, axis) for n in self._orders for axis, size in enumerate(core.inputs[n].shape)}
        symbolic = [n for n, item in enumerate(core.inputs) if isinstance(item, torch.SymInt)]
        self._sizes = {n: axes[size] for n in symbolic if (size := size_of(core.inputs[n])) in axes}
        self._numbers = [n for n in range(len(core.inputs)) if n not in tensors and n not in self._sizes]
        self._tables = {self._weights.index(n): users for n, users in lookups(core).items() if n in self._weights}
        self._variants: dict[tuple[int, ...], _Variants] = {}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if not self._core.module.graph.output_node().args[0]:
            return self._core.module(*inputs)  # It computes no result, but it may have assertions.
        tensors = tuple(inputs[n].permute(order) for n, order in self._orders.items())
        shapes, numbers = tuple(tensor.shape for tensor in tensors), tuple(inputs[n] for n in self._numbers)
        models = self._variants_for(inputs, (numbers, shapes)).models
        if self._sizes and numbers not in models:
            models[numbers] = self._build_dynamic(inputs, tensors)
        if (numbers, shapes) not in models:
            dynamic = models.get(numbers)
            models[numbers, shapes] = dynamic if dynamic and _takes(dynamic, shapes) else self._build(inputs, tensors)
        model = models[numbers, shapes]
        assert model
        return model(*tensors)

    def _variants_for(self, inputs: Sequence[Any], call: object) -> _Variants:
        """Returns the builds for the weights' current values, and drops the builds for their earlier values."""
        weights, known = [inputs[n] for n in self._weights], self._variants
        addresses = tuple(weight.data_ptr() for weight in weights)
        if variants := known.get(addresses):
            # A call reads only some rows of an embedding table, but a new build packs them all, so it checks them all.
            indices = {table: [inputs[n] for n in users] for table, users in self._tables.items()}
            if not variants.watch.has_changed(weights, indices if call in variants.models else None):
                return variants
        if known:
            gc.collect()  # A traced graph is full of cycles, and holds the weights that it was traced with.
        identities = list(map(id, weights))
        for key, other in list(known.items()):
            if other.identities == identities:
                known.pop(key, None)
        storages = [weakref.ref(weight.untyped_storage(), lambda _: known.pop(addresses, None)) for weight in weights]
        watch = WeightWatcher(weights, frozen=self._options.frozen, tables=self._tables)
        variants = known[addresses] = _Variants(watch, identities, storages, {})
        return variants

    def _build_dynamic(self, inputs: Sequence[Any], tensors: tuple[torch.Tensor, ...]) -> CompiledModel | None:
        traced = [[self._core.inputs[n].shape[axis] for axis in order] for n, order in self._orders.items()]
        dims = [[None if isinstance(size_of(size), int) else Dim.AUTO for size in shape] for shape in traced]
        try:
            return self._build(inputs, tensors, dims)
        except RunnerError as error:
            warn(f"A graph is compiled once for each shape, because one build for all of them failed: {error}")
            return None

    def _build(self, inputs: Sequence[Any], tensors: tuple[torch.Tensor, ...], dims: Any = None) -> CompiledModel:
        uses_strides = self._core.module.graph.find_nodes(op="call_function", target=aten.as_strided.default)
        if uses_strides and not all(tensor.is_contiguous() and not tensor.storage_offset() for tensor in tensors):
            raise ModelError("The model uses as_strided, and an input is a slice.\nPass a clone of it.")
        # AOTAutograd runs a graph's first call in a dispatch mode. Disabling modes affects other threads, so lock.
        with compile_lock, torch.inference_mode(False), _disable_current_modes():
            model = _Model(self._caller(inputs), [inputs[n] for n in self._weights])
            return CompiledModel(compile_or_load(model, Arguments(tensors, dynamic_shapes=dims), self._options).model)

    def _caller(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        numbers = {n: inputs[n] for n in self._numbers}

        def call(weights: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> Any:
            given = numbers | dict(zip(self._weights, weights, strict=True))
            given |= {n: x.permute(inverse(order)) for (n, order), x in zip(self._orders.items(), tensors, strict=True)}
            given |= {n: given[source].shape[axis] for n, (source, axis) in self._sizes.items()}
            return tuple(self._core.module.forward(*(given[n] for n in sorted(given))))

        return call


class _Model(torch.nn.Module):
    def __init__(self, call: Callable[[Sequence[Any], Sequence[Any]], Any], weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.call, self.training = call, False
        for n, weight in enumerate(weights):
            self.register_buffer(f"weight{n}", weight.clone() if weight.is_inference() else weight.detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(list(self._buffers.values()), tensors)


def _takes(model: CompiledModel, shapes: Sequence[Sequence[int]]) -> bool:
    with contextlib.suppress(UsageError):
        model.signature.dimensions_of(shapes)
        return True
    return False
