"""A Program: a model and an example call, captured as a graph from tensors to tensors."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from runner.errors import ModelError, RunnerError, UsageError, summarize
from runner.graph.dimensions import restated
from runner.interface.arrays import Array, Run, to_numpy, to_torch
from runner.interface.signature import Signature, TensorSpec, by_name
from runner.interface.tree import Constructors, Tree, flatten, literal, replace_tensors
from runner.options import Options
from runner.sources import examples
from runner.sources.dynamic import DynamicAxes
from runner.sources.source import Arguments


class FlatModel(torch.nn.Module):
    """The model with its arguments and results flattened, so that PyTorch need not know their classes."""

    def __init__(self, model: Callable[..., Any], arguments: Arguments) -> None:
        super().__init__()
        owner = getattr(model, "__self__", model)
        self.model = owner if isinstance(owner, torch.nn.Module) else None
        self.method = None if model is self.model else model
        self.arguments = arguments
        self.training = False

    @property
    def original(self) -> Any:
        return self.model if self.method is None else self.method

    def bind(self, tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """The model's own call, with these tensors in the example's places."""
        args, kwargs = replace_tensors((self.arguments.args, dict(self.arguments.kwargs)), iter(tensors))
        return functools.partial(self.original, *args, **kwargs)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(flatten_result(self.bind(tensors)(), {})[1].values())


@dataclass(frozen=True)
class Program:
    flat: FlatModel
    exported: ExportedProgram
    signature: Signature
    example: list[Array]
    constructors: Constructors
    reference: Run | None = None

    @property
    def is_training(self) -> bool:
        return any(module.training for module in self.flat.modules())

    @property
    def dtype(self) -> torch.dtype:
        """The model's own precision: that of most of its weights, or with none, of its inputs."""
        weights = [*self.exported.state_dict.values(), *self.exported.constants.values()]
        for tensors in (weights, map(to_torch, self.example)):
            sizes: collections.Counter[torch.dtype] = collections.Counter()
            for tensor in tensors:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.dim():
                    sizes[tensor.dtype] += tensor.numel()
            if sizes:
                return sizes.most_common(1)[0][0]
        return torch.float32

    @torch.no_grad()
    def run_original(self, inputs: Sequence[Array]) -> list[Array]:
        if self.reference:
            return self.reference(inputs)
        # nn.TransformerEncoder's fast path zeroes the padded positions. The path that is traced computes them.
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return [to_numpy(output).copy() for output in self.flat(*(to_torch(array.copy()) for array in inputs))]
        except Exception as error:
            specs = [TensorSpec.of(spec.name, array) for spec, array in zip(self.signature.inputs, inputs, strict=True)]
            raise _rejected(error, specs) from error
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)


def capture(model: Callable[..., Any], arguments: Arguments, options: Options, reference: Run | None = None) -> Program:
    """`reference` is the original, where `model` is only its translation. The caller has then found the inputs."""
    if arguments.is_empty and not reference:
        arguments = replace(examples.arguments_for(model, options), dynamic_shapes=arguments.dynamic_shapes)
    elif (options.inputs or options.input_shape) and not reference:
        raise UsageError(
            "The inputs are given twice: as arguments, and by inputs or input_shape.\nGive only one of them."
        )

    positional = examples.positional_names(model)
    leaves: dict[str, Any] = {}
    trees = {
        name: flatten(value, name, leaves, {})
        for name, value in by_name(positional, arguments.args, arguments.kwargs).items()
    }
    inputs = tuple(TensorSpec.of(name, tensor) for name, tensor in leaves.items())
    # Dense copies: the graph must not depend on the example's strides, nor on one tensor being passed twice.
    example = [
        array.astype(array.dtype.name if array.dtype.kind != "V" else array.dtype, order="C")
        for array in map(to_numpy, leaves.values())
    ]
    inputs = tuple(
        replace(spec, fixed=str(array.tolist())) if spec.name in arguments.fixed else spec
        for spec, array in zip(inputs, example, strict=True)
    )

    defaults = {name: text for name, value in examples.default_values(model).items() if (text := literal(value))}
    signature = Signature(positional, tuple(trees.items()), inputs, Tree("tensor"), (), defaults, dict(arguments.fills))
    axes = DynamicAxes.of(arguments.dynamic_shapes, signature, automatic=options.dynamic)
    signature = axes.name_in(signature)

    flat, constructors = FlatModel(model, arguments), Constructors()
    exported, result, outputs = _export(flat, example, inputs, axes, constructors)
    signature = restated(replace(signature, result=result, outputs=outputs), exported.graph)
    axes.check_traced(signature)
    return Program(flat, exported, signature, example, constructors, reference)


def flatten_result(result: Any, constructors: Constructors) -> tuple[Tree, dict[str, torch.Tensor]]:
    leaves: dict[str, torch.Tensor] = {}
    return flatten(result, "", leaves, constructors), leaves


def _export(
    flat: FlatModel,
    example: Sequence[Array],
    inputs: Sequence[TensorSpec],
    axes: DynamicAxes,
    constructors: Constructors,
) -> tuple[ExportedProgram, Tree, tuple[TensorSpec, ...]]:
    seen: list[tuple[Tree, tuple[TensorSpec, ...]]] = []

    class Observed(FlatModel):
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            # By default a node's stack trace has only the functions named `forward`, and a helper's line is lost.
            vars(get_proxy_mode())["tracer"]._record_forward_stack_traces_only = False
            axes.constrain(tensors)
            tree, leaves = flatten_result(self.bind(tensors)(), constructors)
            if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves.values()):
                raise UsageError(
                    "The model must return torch tensors, alone or in tuples, lists, dicts and dataclasses."
                )
            if has_free_unbacked_symbols(list(leaves.values())):
                raise ModelError("The size of an output depends on its data.\nUse a mask in place of the selection.")
            seen.append((tree, tuple(TensorSpec.of(name, leaf) for name, leaf in leaves.items())))
            return tuple(leaves.values())

    observed = Observed(flat.original, flat.arguments)
    traced, dynamic_shapes = axes.for_export(example)
    try:
        with quiet(), torch.no_grad():
            exported = torch.export.export(
                observed, tuple(to_torch(array.copy()) for array in traced), dynamic_shapes=dynamic_shapes, strict=False
            )
    except RunnerError:
        raise
    except Exception as error:
        raise _explain_failure(error, flat, example, inputs) from error
    return exported, *seen[-1]


def _explain_failure(
    error: Exception, flat: FlatModel, example: Sequence[Array], inputs: Sequence[TensorSpec]
) -> RunnerError:
    """Tells inputs that the model itself rejects from a model that cannot be traced, by running it."""
    buffers: Mapping[str, torch.Tensor] = {name: buffer.clone() for name, buffer in flat.named_buffers()}
    try:
        with torch.no_grad():
            torch.func.functional_call(flat, dict(buffers), tuple(to_torch(array.copy()) for array in example))
    except Exception as rejection:  # noqa: BLE001
        return _rejected(rejection, inputs)
    return ModelError(
        f"torch.export cannot trace the model{_place_of(error)}: {summarize(error)}\n"
        "Python control flow and conversions must not depend on the values in tensors."
    )


def _rejected(error: Exception, inputs: Sequence[TensorSpec]) -> UsageError:
    return UsageError(
        f"The model fails in PyTorch on the inputs ({', '.join(map(str, inputs))}): {summarize(error)}\n"
        "Check their names, shapes, dtypes and values."
    )


def _place_of(error: Exception) -> str:
    """The innermost line of the model's own code."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """When tracing fails, PyTorch prints the graph so far and logs a traceback. The error that we raise says enough."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
