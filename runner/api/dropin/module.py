"""Defines `runner.as_module`, and the `nn.Module` that stands in for a compiled model's original."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from runner.errors import UsageError
from runner.runtime.model import CompiledModel

# Each of these keywords of transformers asks for one more field in the result.
_SWITCHES = {"use_cache": "past_key_values", "output_attentions": "attentions", "output_hidden_states": "hidden_states"}


def as_module(model: CompiledModel, original: torch.nn.Module | None = None) -> torch.nn.Module:
    """Wraps a compiled model in an `nn.Module`, which has the attributes and the parameters of `original`.

    It also takes the keywords that transformers' models all have, such as `return_dict`.
    """
    if not isinstance(model, CompiledModel) or not isinstance(original, torch.nn.Module | None):
        raise UsageError(
            f"as_module takes a compiled model and its original, not a {type(model).__name__} and a "
            f"{type(original).__name__}.\nCall it as runner.as_module(runner.compile(model, args), model)."
        )
    if model.signature.functions:
        raise UsageError(
            "A model that generates needs no wrapper.\nCall its `generate`, or compile the whole pipeline."
        )
    return CompiledModule({"forward": _WithUsualKeywords(model)}, original)


class CompiledModule(torch.nn.Module):
    """Runs compiled code in place of some of the original's methods, and reads every other attribute from it.

    The original is not a submodule. So `train` and `to` cannot reach it, and the walks over all submodules that
    sentence-transformers makes in every call stay short.
    """

    def __init__(self, methods: Mapping[str, Callable[..., Any]], original: torch.nn.Module | None) -> None:
        super().__init__()
        self.training = False
        vars(self).update(methods, _original=original, _methods=tuple(methods.values()))
        if original is not None:
            self._parameters.update(original.named_parameters(remove_duplicate=False))
            self._buffers.update(original.named_buffers(remove_duplicate=False))
            self._non_persistent_buffers_set = self._buffers.keys() - original.state_dict().keys()
            for name, method in methods.items():  # Callers read a signature to decide which keywords to pass.
                vars(method)["__signature__"] = inspect.signature(getattr(original, name))

    @property
    def builds(self) -> list[CompiledModel]:
        """Returns the compiled models that its calls have needed so far."""
        return [build for method in vars(self)["_methods"] for build in method.builds]

    def __getattr__(self, name: str) -> Any:
        if name == "generate":
            raise AttributeError('a compiled module has no `generate`: compile the original with task="generate"')
        if (original := vars(self).get("_original")) is not None and not name.startswith("__"):
            return getattr(original, name)
        if name == "device":
            return torch.device("cpu")
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return "" if self._original is None else type(self._original).__name__

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Accepts a call of `to`, `half` or the like only if it would change nothing."""
        for dtype, device in {(x.dtype, x.device) for x in self.parameters()}:
            if ((moved := fn(torch.empty(1, dtype=dtype, device=device))).dtype, moved.device) != (dtype, device):
                raise UsageError(
                    f"A compiled module cannot be changed to {moved.dtype} on {moved.device}.\n"
                    "Compile the original again, with the options `dtype` and `device`."
                )
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            raise UsageError("A compiled module cannot load weights.\nLoad them into the original, and compile that.")


class _WithUsualKeywords:
    """Calls a compiled model, after taking out the keywords that do not change what it computes."""

    def __init__(self, model: CompiledModel) -> None:
        self.builds, signature = [model], model.signature
        self._known, self._fields = dict(signature.arguments), signature.result.keys
        self._defaults = signature.defaults

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wants_tuple = "return_dict" not in self._known and kwargs.pop("return_dict", None) is False
        result = self.builds[0](*args, **{name: x for name, x in kwargs.items() if not self._is_idle(name, x)})
        return tuple(result.values()) if wants_tuple and isinstance(result, Mapping) else result

    def _is_idle(self, name: str, value: Any) -> bool:
        if name in self._known:
            return False
        if name in _SWITCHES:
            return value is None or value is (_SWITCHES[name] in self._fields)
        return value is None and name not in self._defaults
