"""Defines the entry point that torch.compile calls for each graph.

AOTAutograd makes the graph functional. After each call, it applies the graph's changes to inputs and restores aliases.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import EntryPoint
from typing import Any

import torch
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule

from runner.api.dynamo.builds import Builds
from runner.api.dynamo.split import split
from runner.api.modes import AHEAD_OF_TIME
from runner.core.options.table import Options
from runner.errors import ModelError
from runner.graph.nodes import ASSERTION, aten
from runner.graph.passes import refusals
from runner.graph.passes.decompositions import preconditions
from runner.parser import options_from_keywords


def __getattr__(name: str) -> Any:
    """Serves the entry point `backend`, and works around a race in PyTorch's registry of backends.

    Each thread that asks for "tankrun" while this module is being imported goes on to register it, and all but the
    first would fail with "duplicate name". So the registry is put back as it was before the first.
    """
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    registry._BACKENDS["tankrun"] = EntryPoint("tankrun", f"{__name__}:{name}", "torch_dynamo_backends")
    registry._COMPILER_FNS.pop("tankrun", None)
    return _backend


def _backend(
    graph: GraphModule,
    example: Sequence[Any],
    *,
    options: Mapping[str, Any] | Options | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one graph. `options` are those of `runner.compile`. `mode` is meant for Inductor, and is ignored."""
    settings = options if isinstance(options, Options) else options_from_keywords(options or {})
    settings = replace(settings, compile_export_mode=AHEAD_OF_TIME)  # Each graph is itself built ahead of time.

    def compiler(functional: GraphModule, _: Sequence[Any]) -> Any:
        metadata = torch._guards.TracingContext.get().fw_metadata
        assert metadata
        refusals.check_side_effects(functional.graph)
        core, tail = split(functional)
        builds = Builds(core, set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices), settings)
        return make_boxed_func(lambda *inputs: tail(*inputs, *builds(inputs)))

    _keep_checks(graph)
    with torch.no_grad():
        run = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=False)(graph, list(example))
    needs_gradients = torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in example)
    return functools.partial(_ForwardOnly.apply, run) if needs_gradients else run


def _keep_checks(module: GraphModule) -> None:
    """Keeps two checks that AOTAutograd would drop: that of `one_hot`, and any assertion that has no message."""
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _WITH_CHECKS:
            node.target = _WITH_CHECKS[node.target]
    module.recompile()


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    preconditions.check_classes(tensor, num_classes)
    return aten.one_hot.default(tensor, num_classes)  # type: ignore[no-any-return]


def _assert_async(input: torch.Tensor, assert_msg: str = preconditions.NO_MESSAGE) -> None:
    ASSERTION(input, assert_msg)


_WITH_CHECKS: Mapping[Any, Any] = {torch.nn.functional.one_hot: _one_hot, torch._assert_async: _assert_async}


class _ForwardOnly(torch.autograd.Function):
    """Raises in the backward pass. A partly compiled model would otherwise train with some gradients missing."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *inputs: Any) -> tuple[Any, ...]:
        return tuple(run(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise ModelError("tankrun compiles for inference, and computes no gradients.\nTrain with another backend.")
