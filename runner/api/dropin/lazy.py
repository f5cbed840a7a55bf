"""Compiles a method of a module when it is first called, with that call as the example."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from runner.api.models import compile_or_load
from runner.core.interface.signature import by_name
from runner.core.interface.tree import flatten, replace_tensors
from runner.core.options.table import Options
from runner.frontend import examples, padding
from runner.frontend.arguments import Arguments
from runner.frontend.watch import ModuleWatcher
from runner.runtime.function import Shapes
from runner.runtime.model import CompiledModel, unwrap


class LazyMethod:
    """Keeps a build for each kind of call. Usually there is one, whose batch size and length are dynamic.

    With `hides_padding`, nothing that uses the results looks at their padded positions. See `Arguments.used_by`.
    """

    def __init__(
        self, module: torch.nn.Module, name: str, options: Options, hides_padding: bool, used_by: str = ""
    ) -> None:
        self._module, self._name, self._options, self._hides_padding = module, name, options, hides_padding
        self._used_by = used_by
        self._method = module if name == "forward" else getattr(module, name)
        self._positional = examples.positional_names(self._method)
        # A key-value cache is of use only for generation, and returning it would cost time.
        self._settings = {"use_cache": False} if "use_cache" in examples.default_values(self._method) else {}
        self._builds: dict[object, list[CompiledModel]] = {}
        self._watcher, self._lock = ModuleWatcher(module), threading.Lock()

    @property
    def builds(self) -> list[CompiledModel]:
        return [build for builds in list(self._builds.values()) for build in builds]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named, leaves = self.named(args, kwargs), dict[str, Any]()
        trees = tuple((name, flatten(item, name, leaves, {})) for name, item in named.items())
        kind, shapes = (trees, *(x.dtype for x in leaves.values())), tuple([x.shape for x in leaves.values()])
        if self._watcher.has_changed() or not (build := self._find(kind, shapes)):
            with self._lock:
                if self._watcher.has_changed():
                    self._builds, self._watcher = {}, ModuleWatcher(self._module)
                build = self._find(kind, shapes) or self._compile(kind, named, leaves)
        return _on_device_of(leaves, build(**named))

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments in a fixed order. A pipeline's differs between processes, and so would the key."""
        given = self._settings | by_name(self._positional, args, kwargs)
        return {name: given.pop(name) for name in self._positional if name in given} | dict(sorted(given.items()))

    def request(self, named: Mapping[str, Any]) -> tuple[Any, Arguments, Options]:
        """Returns the model, the example and the options that a call with these arguments is compiled with."""
        options, mask = self._options, named.get(padding.MASK)
        if mask is None or getattr(mask, "ndim", None) != 2:
            options = replace(options, skip_padding=False if options.skip_padding is False else None)
        elif self._hides_padding and options.skip_padding is None:
            options = replace(options, skip_padding=True)
        arguments = Arguments((), named, optional=frozenset(named), accepts_any_example=True, used_by=self._used_by)
        return self._method, arguments, options

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the module and not the builds, which another process finds in the tank."""
        return LazyMethod, (self._module, self._name, self._options, self._hides_padding, self._used_by)

    def _find(self, kind: object, shapes: Shapes) -> CompiledModel | None:
        return next((build for build in self._builds.get(kind, ()) if unwrap(build).accepts(shapes)), None)

    def _compile(self, kind: object, named: Mapping[str, Any], leaves: Mapping[str, Any]) -> CompiledModel:
        """Builds for this call. An axis whose size an earlier build had fixed, such as an image's side, now varies."""
        varying = frozenset(
            (spec.name, axis)
            for build in self._builds.get(kind, ())
            for spec in build.signature.inputs
            for axis, (earlier, size) in enumerate(zip(spec.shape, leaves[spec.name].shape, strict=False))
            if earlier != size
        )
        method, arguments, options = self.request(named)
        with torch.inference_mode(False):
            build = CompiledModel(compile_or_load(method, replace(arguments, varying=varying), options).model)
        self._builds.setdefault(kind, []).append(build)
        return build


def _on_device_of(inputs: Mapping[str, Any], result: Any) -> Any:
    """Moves the results to a GPU that the inputs are on, as the original's would be, whichever device computed them."""
    if (like := next((x for x in inputs.values() if not getattr(x, "is_cpu", True)), None)) is None:
        return result
    outputs: dict[str, Any] = {}
    flatten(result, "", outputs, {})
    return replace_tensors(result, (x.to(like.device) for x in outputs.values()))
