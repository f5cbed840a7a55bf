"""Captures a model and an example call as a `Program`, a graph from tensors to tensors."""

from __future__ import annotations

import collections
import copy
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from runner.core import spans
from runner.core.interface.arrays import Array, Run, to_numpy, to_torch
from runner.core.interface.signature import Signature, TensorSpec, by_name
from runner.core.interface.tree import Constructors, Tree, flatten, literal, replace_tensors
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend import examples, scripted, state
from runner.frontend.arguments import Arguments
from runner.frontend.batches import batched
from runner.frontend.dynamic import DynamicAxes
from runner.frontend.found_sizes import FoundSizes
from runner.frontend.ordering import order_of
from runner.frontend.padding import ZeroedPadding
from runner.frontend.tracing import FlatModel, Tracer
from runner.graph.dimensions import with_traced_sizes
from runner.graph.passes.decompose import Decomposed, decompose


@dataclass(frozen=True)
class Program:
    flat: FlatModel
    exported: ExportedProgram
    signature: Signature
    example: list[Array]
    constructors: Constructors
    reference: Run | None = None
    tracing_s: float = 0.0
    with_cut_points: Run | None = None
    """If the graph has cut points, this gives the original's outputs and then its values there."""
    _graphs: dict[tuple[str, ...], Decomposed] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_training(self) -> bool:
        return _is_training(self.flat)

    def decomposed(self, also: tuple[str, ...] = ()) -> Decomposed:
        """Decomposes the graph, once for all builds of this program. `also` names more ops to decompose."""
        if also not in self._graphs:
            self._graphs[also] = decompose(self.exported, is_training=self.is_training, also=also)
        return self._graphs[also]

    @property
    def dtype(self) -> torch.dtype:
        """Returns the model's own precision: the dtype of most of its weights, or if it has none, of its inputs."""
        weights = [*self.exported.state_dict.values(), *self.exported.constants.values()]
        for tensors in (weights, map(to_torch, self.example)):
            sizes: collections.Counter[torch.dtype] = collections.Counter()
            for tensor in tensors:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.dim():
                    sizes[tensor.dtype] += tensor.numel()
            if sizes:
                return sizes.most_common(1)[0][0]
        return torch.float32

    def run_original(self, inputs: Sequence[Array]) -> list[Array]:
        return self.reference(inputs) if self.reference else self.flat.run(inputs, self.signature.inputs)


def capture(
    model: Callable[..., Any],
    arguments: Arguments,
    options: Options,
    reference: Run | None = None,
    found: FoundSizes | None = None,
) -> Program:
    """Traces the model. If it is only a translation, `reference` runs the original and `arguments` are complete.

    A translation also reports the sizes that depend on its data, in `found`.
    """
    model = _on_cpu(scripted.as_traceable(model))
    if not reference and not arguments.give_inputs(options):
        made = examples.arguments_for(model, options)
        arguments = replace(made, dynamic_shapes=arguments.dynamic_shapes, varying=arguments.varying)

    positional = examples.positional_names(model)
    leaves: dict[str, Any] = {}
    named = by_name(positional, arguments.args, arguments.kwargs)
    if cache := next((name for name, x in named.items() if type(x).__module__ == "transformers.cache_utils"), None):
        raise UsageError(
            f"`{cache}` is a key-value cache, which cannot be passed into a compiled model.\n"
            'Compile the model with task="generate", or wrap it in a module that holds a StaticCache.'
        )
    trees = {name: flatten(value, name, leaves, {}) for name, value in named.items()}
    inputs = tuple(TensorSpec.of(name, tensor) for name, tensor in leaves.items())
    if options.batch_size and not reference:
        leaves = dict(zip(leaves, batched([*map(to_numpy, leaves.values())], options.batch_size), strict=True))
        inputs = tuple(TensorSpec.of(name, array) for name, array in leaves.items())
    # Make dense copies, so that the graph depends neither on the example's strides nor on aliasing between inputs.
    example = [
        array.astype(array.dtype.name if array.dtype.kind != "V" else array.dtype, order="C")
        for array in map(to_numpy, leaves.values())
    ]
    inputs = tuple(
        replace(spec, fixed=str(array.tolist())) if spec.name in arguments.fixed else spec
        for spec, array in zip(inputs, example, strict=True)
    )

    defaults = {name: text for name, value in examples.default_values(model).items() if (text := literal(value))}
    defaults |= {name: trees[name].text for name in sorted(arguments.optional) if trees[name].kind == "constant"}
    signature = Signature(positional, tuple(trees.items()), inputs, Tree("tensor"), (), defaults, dict(arguments.fills))
    axes = DynamicAxes.of(arguments, signature, automatic=options.dynamic)
    signature = axes.name_in(signature)

    padding = None
    if options.skip_padding:
        run = reference or functools.partial(FlatModel(model, arguments).run, specs=inputs)
        padding = ZeroedPadding.find(inputs, example, run)
        reference = reference and padding.around(reference)

    tracer, start = Tracer(model, arguments, axes, padding, found=found), time.perf_counter()
    with spans.span("Tracing"):
        exported = tracer.trace(example, inputs)
        # Training is refused later. So is state in a model that may get several builds, which could not share it.
        may_keep_state = not arguments.accepts_any_example and not _is_training(tracer)
        kept = state.changed_in(exported, tracer.notes.assigned) if may_keep_state else {}
        held = tuple(TensorSpec.of(state.PREFIX + name, tensor) for name, tensor in kept.items())
        if kept:
            example += [to_numpy(tensor).copy() for tensor in kept.values()]
            signature = replace(signature, inputs=(*signature.inputs, *held), state=tuple(spec.name for spec in held))
            tracer = Tracer(model, arguments, axes, padding, kept)
            exported = tracer.trace(example, (*inputs, *held))
        notes = tracer.notes
        if not reference and not arguments.accepts_any_example:
            signature = replace(signature, extra_keywords=examples.extra_keywords(model, arguments.kwargs))
            signature = replace(signature, order=order_of(tracer, exported, example, signature))
    updated = [replace(inputs[n], name=f"updated_{inputs[n].name}") for n in tracer.updates]
    signature = replace(
        signature, result=notes.result, outputs=(*notes.outputs, *updated, *held), updates=tracer.updates
    )
    signature = with_traced_sizes(signature, exported.graph)
    axes.check_traced(signature)
    # Dynamo cannot trace past a NumPy array in inference mode, even one that is only replaced.
    tensors = (to_torch(array.copy()) for array in example)
    args, kwargs = replace_tensors((arguments.args, dict(arguments.kwargs)), tensors)
    flat = FlatModel(model, Arguments(args, kwargs), tracer.updates, padding, kept)
    return Program(flat, exported, signature, example, notes.constructors, reference, time.perf_counter() - start)


def _is_training(flat: FlatModel) -> bool:
    return any(getattr(part, "training", False) for part in (flat.method, *flat.modules()))


def _on_cpu(model: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the model, or a CPU copy if it is on a GPU. Tracing and reference runs use the CPU for every target."""
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    moved = {id(tensor): _cpu_copy(tensor) for tensor in tensors if tensor.is_cuda}
    return copy.deepcopy(model, moved) if moved else model


def _cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    on_cpu = tensor.detach().cpu()
    return torch.nn.Parameter(on_cpu, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else on_cpu
