"""Makes TorchScript traceable, whether it came from torch.jit.script, torch.jit.trace or torch.jit.load.

Its interpreter calls each op through PyTorch's dispatcher, so torch.export can trace it as it runs. But torch.export
cannot replace its parameters, so it is given a plain function, whose weights it finds as they are used.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._fuser import optimized_execution

from runner.errors import ModelError

_METHODS: tuple[Any, ...] = (torch.jit.ScriptFunction, torch.ScriptMethod)
_REFUSED = {
    "prim::SetAttr": "assigns to an attribute of its module, and a compiled model keeps no state",
    "prim::fork": "forks a task, which cannot be traced",
}


def as_traceable(model: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model that contains TorchScript in a plain function, and returns any other model unchanged."""
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    entries = [model, *(getattr(module, "forward", None) for module in modules)]
    if not (methods := [entry for entry in entries if isinstance(entry, _METHODS)]):
        return model
    for method in methods:
        for kind, reason in _REFUSED.items():
            if method.inlined_graph.findAllNodes(kind):
                raise ModelError(f"The TorchScript of `{method.name}` {reason}.\nRemove that, and script it again.")

    if isinstance(model, torch.nn.Module):
        # While it is exported, a module that torch.jit.script made calls its Python code with the wrong arguments.
        # A copy has no link to that code.
        with torch.no_grad():
            model = copy.deepcopy(model).cpu()

    def call(*args: Any, **kwargs: Any) -> Any:
        with optimized_execution(False):  # A fused kernel would not go through the dispatcher.
            return model(*args, **kwargs)

    is_training = any(getattr(module, "training", False) for module in modules)  # A frozen module has no such flag.
    vars(call).update(__signature__=_signature_of(model), training=is_training)
    return call


def _signature_of(model: Any) -> inspect.Signature:
    entry = model.forward if isinstance(model, torch.nn.Module) else model
    if not isinstance(entry, _METHODS):
        return inspect.signature(entry)
    empty, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = entry.schema.arguments[isinstance(entry, torch.ScriptMethod) :]
    defaults = {item.name: item.default_value if item.has_default_value() else empty for item in arguments}
    return inspect.Signature([inspect.Parameter(name, kind, default=value) for name, value in defaults.items()])
