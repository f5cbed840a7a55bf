"""The entry point that torch.compile calls for each graph.

AOTAutograd makes the graph functional, and afterwards applies its changes to inputs and restores its aliases.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule

from runner.dynamo.builds import Builds
from runner.dynamo.split import split
from runner.errors import ModelError
from runner.options import Options
from runner.parser import options_from_keywords


def backend(
    graph: GraphModule,
    example: Sequence[Any],
    *,
    options: Mapping[str, Any] | Options | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `runner.compile`. `mode` is Inductor's, and changes nothing."""
    settings = options if isinstance(options, Options) else options_from_keywords(options or {})
    settings = replace(settings, compile_export_mode="export_aoti")  # Of each graph that is handed over.

    def compiler(functional: GraphModule, _: Sequence[Any]) -> Any:
        metadata = torch._guards.TracingContext.get().fw_metadata
        assert metadata
        core, tail = split(functional)
        builds = Builds(core, set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices), settings)
        return make_boxed_func(lambda *inputs: tail(*inputs, *builds(inputs)))

    with torch.no_grad():
        run = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=False)(graph, list(example))
    needs_gradients = torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in example)
    return functools.partial(_ForwardOnly.apply, run) if needs_gradients else run


class _ForwardOnly(torch.autograd.Function):
    """Without it, a model that is compiled only in part would train with some of its gradients missing."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *inputs: Any) -> tuple[Any, ...]:
        return tuple(run(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise ModelError("tankrun compiles for inference, and computes no gradients.\nTrain with another backend.")
