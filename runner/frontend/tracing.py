"""Traces a model with torch.export, whatever the structure of its arguments and results."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.interface.signature import TensorSpec
from runner.core.interface.tree import Constructors, Tree, flatten, replace_tensors
from runner.errors import RunnerError, UsageError, summarize
from runner.frontend import advice, state, tf32
from runner.frontend.arguments import Arguments
from runner.frontend.dynamic import DynamicAxes
from runner.frontend.found_sizes import FoundSizes
from runner.frontend.padding import ZeroedPadding
from runner.frontend.selecting import SelectingOnHost
from runner.graph import dimensions, host, nodes
from runner.graph.passes import refusals
from runner.graph.passes.decompositions import recurrent


@dataclass(frozen=True)
class _Kept:
    """Hides the model's own tensors from torch.export, which replaces those that it finds in a module's attributes."""

    tensors: Mapping[str, torch.Tensor]


class FlatModel(torch.nn.Module):
    """Wraps a model to take and return flat tensors, so that PyTorch need not know its argument and result classes.

    Inputs that the model changes in place are cloned, and are returned after its results. The tensors in `kept`, which
    the model holds and changes, are replaced by the last inputs in the same way, and are returned last.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: Arguments,
        updates: tuple[int, ...] = (),
        padding: ZeroedPadding | None = None,
        kept: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        super().__init__()
        owner = getattr(model, "__self__", model)
        self.model = owner if isinstance(owner, torch.nn.Module) else None
        self.method = None if model is self.model else model
        self.arguments, self.updates, self.padding = arguments, updates, padding
        self.training, self.kept = False, _Kept(kept or {})

    @property
    def original(self) -> Any:
        return self.model if self.method is None else self.method

    def bind(self, tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """Returns the example call with these tensors in place of the example's, ready to be made."""
        args, kwargs = replace_tensors((self.arguments.args, dict(self.arguments.kwargs)), iter(tensors))
        return functools.partial(self.original, *args, **kwargs)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(tensors, state.call_with)

    def _call(self, tensors: Sequence[torch.Tensor], call: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        count = len(tensors) - len(self.kept.tensors)
        tensors = tuple(x.clone() if n in self.updates or n >= count else x for n, x in enumerate(tensors))
        results, new_state = call(
            self.model, self.kept.tensors, tensors[count:], lambda: [*self.results(tensors[:count]).values()]
        )
        results = self.padding.apply(tensors, results) if self.padding else results
        return (*results, *(tensors[n] for n in self.updates), *new_state)

    @torch.no_grad()
    def run(self, inputs: Sequence[Array], specs: Sequence[TensorSpec]) -> list[Array]:
        """Runs the model eagerly, and raises UsageError if it rejects the inputs. `specs` has their names."""
        # nn.TransformerEncoder's fast path zeroes the padded positions. The path that is traced computes them.
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            outputs = self._call([to_torch(array.copy()) for array in inputs], state.call_unchanged)
            return [to_numpy(output).copy() for output in outputs]
        except Exception as error:
            given = [TensorSpec.of(spec.name, array) for spec, array in zip(specs, inputs, strict=True)]
            raise rejected(error, given) from error
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)

    def results(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        return flatten_result(self.bind(tensors)(), {})[1]


class Tracer(FlatModel):
    """Notes the structure of the model's results, and which inputs it changes, as it is traced."""

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: Arguments,
        axes: DynamicAxes,
        padding: ZeroedPadding | None = None,
        kept: Mapping[str, torch.Tensor] | None = None,
        found: FoundSizes | None = None,
    ) -> None:
        """A model that is given `found` reports its own sizes there. Any other's are found through its calls."""
        super().__init__(model, arguments, padding=padding, kept=kept)
        self.axes, self.notes, self.found = axes, _TraceNotes(), found or FoundSizes()
        self.takes_over_calls, self._is_translation = False, found is not None
        self._keeps_small_sizes = False
        """Sizes of 0 and 1 are traced as larger ones, which serves more calls, unless the example is then ruled out."""

    @property
    def _is_exact(self) -> bool:
        """Tells whether even a branch on a size of 1 becomes a condition. Otherwise verification must find it."""
        return self._is_translation or bool(self.found.examples)

    def forward(self, *tensors: torch.Tensor, found_sizes: Sequence[torch.Tensor] = ()) -> tuple[torch.Tensor, ...]:
        with self.found.taken_from(found_sizes):
            return super().forward(*tensors)

    def trace(self, example: Sequence[Array], inputs: Sequence[TensorSpec]) -> ExportedProgram:
        """Traces the model, and does so again whenever a trace shows that it needs other inputs or outputs."""
        known, flat = len(self.found.examples), FlatModel(self.original, self.arguments, kept=self.kept.tensors)
        try:
            exported = self._export(example)
        except RunnerError:
            raise
        except Exception as error:
            if self._is_exact and not self._keeps_small_sizes and self._has_small_sizes(example):
                self._keeps_small_sizes = True
                return self.trace(example, inputs)
            if advice.needs_values(error) and self._finds_sizes(flat, example, inputs):
                return self.trace(example, inputs)
            raise _explain_failure(error, flat, example, inputs) from error
        if _has_unknown_sizes(exported):
            if not self._finds_sizes(flat, example, inputs):
                refusals.check_sizes(exported.graph)
        elif (changed := {*self.notes.changed, *_updated_statistics(exported)}) and not self.updates:
            self.updates = tuple(sorted(changed))
        elif known == len(self.found.examples):
            extra = self.found.extra_inputs(keeps_small_sizes=True)
            shapes: list[Sequence[int]] = [*(x.shape for x in example), *(x.shape for x in extra)]
            if self._keeps_small_sizes or not self._is_exact or dimensions.admits(exported.graph, shapes):
                return exported
            self._keeps_small_sizes = True
        return self.trace(example, inputs)

    def _has_small_sizes(self, example: Sequence[Array]) -> bool:
        sizes = (example[item.input].shape[item.axis] for item in self.axes.axes)
        return any(size < 2 for size in (*sizes, *self.found.examples.values()))

    def _export(self, example: Sequence[Array]) -> ExportedProgram:
        arrays, hints = self.axes.for_export(example, keeps_ones=self._keeps_small_sizes)
        extra = self.found.extra_inputs(keeps_small_sizes=self._keeps_small_sizes)
        tensors, keywords = tuple(to_torch(array.copy()) for array in arrays), {host.FOUND: extra} if extra else {}
        dynamic_shapes = {"tensors": hints} | {name: ({0: torch.export.Dim.AUTO},) * len(extra) for name in keywords}
        with quiet(), torch.no_grad(), tf32.in_cudnn(True), host.small_sizes(self._is_exact):
            shapes = dynamic_shapes if self.axes.axes or extra else None
            if shapes and not tensors:
                del shapes["tensors"]
            return torch.export.export(self, tensors, keywords, dynamic_shapes=shapes, strict=False)

    def _finds_sizes(self, flat: FlatModel, example: Sequence[Array], inputs: Sequence[TensorSpec]) -> bool:
        """Runs the model for the sizes that depend on its data, unless that was done. Tells whether it found any."""
        if self.takes_over_calls or self.found.examples:
            return False
        self.takes_over_calls, bind = True, flat.bind
        vars(flat)["bind"] = lambda tensors: functools.partial(_selecting_on_host, self.found, bind(tensors))
        flat.run(example, inputs)
        return bool(self.found.examples)

    def results(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        # By default a node's stack trace has only the functions named `forward`, and a helper's line is lost.
        # A translation's lines are our own, and recording them takes a sixth of its trace.
        tracer = vars(get_proxy_mode())["tracer"]
        tracer._record_forward_stack_traces_only, tracer.record_stack_traces = False, not self._is_translation
        self.axes.constrain(tensors)
        notes, versions = self.notes, [tensor._version for tensor in tensors]
        layers = recurrent.WhileTracing() if self.axes.axes and not self._is_translation else contextlib.nullcontext()
        with state.watching(self.model) as notes.assigned, layers:
            call = self.bind(tensors)
            result = _selecting_on_host(self.found, call) if self.takes_over_calls else call()
            notes.result, leaves = flatten_result(result, notes.constructors)
        notes.changed = tuple(n for n, tensor in enumerate(tensors) if tensor._version != versions[n])
        if not (leaves or notes.changed) or not all(isinstance(leaf, torch.Tensor) for leaf in leaves.values()):
            raise UsageError("The model must return torch tensors, alone or in tuples, lists, dicts and dataclasses.")
        notes.outputs = tuple(TensorSpec.of(name, leaf) for name, leaf in leaves.items())
        return leaves


@dataclass
class _TraceNotes:
    """Holds what a trace finds out. It is separate because torch.export restores the traced module's attributes."""

    result: Tree = field(default_factory=lambda: Tree("tensor"))
    outputs: tuple[TensorSpec, ...] = ()
    changed: tuple[int, ...] = ()
    assigned: set[str] = field(default_factory=set)
    constructors: Constructors = field(default_factory=dict)


def _selecting_on_host(found: FoundSizes, call: Callable[[], Any]) -> Any:
    with SelectingOnHost(found):
        return call()


def _has_unknown_sizes(exported: ExportedProgram) -> bool:
    return any(nodes.is_tensor(node) and nodes.is_data_dependent(node) for node in exported.graph.nodes)


def _updated_statistics(exported: ExportedProgram) -> Iterator[int]:
    """Yields the inputs that a batch or instance norm updates as running statistics, which `_version` misses."""
    positions = {name: position for position, name in enumerate(exported.graph_signature.user_inputs)}
    for node in exported.graph.nodes:
        if not isinstance(op := node.target, torch._ops.OpOverload):
            continue
        named = nodes.arguments(node)
        if op._schema.is_mutable or named.get("training") or named.get("use_input_stats"):
            statistics = (named.get(name) for name in ("running_mean", "running_var"))
            yield from (positions[item.name] for item in statistics if item is not None and item.name in positions)


def flatten_result(result: Any, constructors: Constructors) -> tuple[Tree, dict[str, torch.Tensor]]:
    leaves: dict[str, torch.Tensor] = {}
    return flatten(result, "", leaves, constructors), leaves


def _explain_failure(
    error: Exception, flat: FlatModel, example: Sequence[Array], inputs: Sequence[TensorSpec]
) -> RunnerError:
    """Runs the model eagerly, to tell inputs that it rejects from a model that cannot be traced."""
    buffers = {name: buffer.clone() for name, buffer in flat.named_buffers()}
    try:
        with torch.no_grad():
            torch.func.functional_call(flat, buffers, tuple(to_torch(array.copy()) for array in example))
    except Exception as rejection:  # noqa: BLE001
        return rejected(rejection, inputs)
    return advice.untraceable(error)


def rejected(error: Exception, inputs: Sequence[TensorSpec]) -> UsageError:
    return UsageError(
        f"The model fails in PyTorch on the inputs ({', '.join(map(str, inputs))}): {summarize(error)}\n"
        "Check their names, shapes, dtypes and values."
    )


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides the partial graph and the traceback that PyTorch prints when tracing fails. Our own error says enough."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
