"""Replaces each heavy component of a pipeline with a compiled stage. The scheduler and the rest stay in PyTorch."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from runner.api.models import compile_or_load
from runner.api.result import CompileResult
from runner.core import spans
from runner.core.interface.tree import flatten
from runner.core.options.table import FLAGS, MODEL, QUANTIZED, Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.watch import WeightWatcher
from runner.perf.bench import in_torch
from runner.runtime.model import CompiledModel

DENOISERS = ("transformer", "unet")
DECODER = "vae"

_ENCODER = "text_encoder"
_CHECKPOINT_FLAGS = ("seed", "trust_remote_code")


@dataclass
class Stage:
    """Stands in for one method of a component, and compiles it whenever it is called with new shapes."""

    name: str
    component: torch.nn.Module
    method: str
    options: Options
    builds: list[CompileResult] = field(default_factory=list)
    build_s: float = 0.0
    calls_s: list[float] = field(default_factory=list)
    _ready: dict[object, Callable[..., Any]] = field(default_factory=dict)
    _watch: WeightWatcher | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("generator", None)  # Every decoder is passed one, but a model that samples would be refused.
        leaves: dict[str, Any] = {}
        key = flatten((args, kwargs), self.name, leaves, {}), *((x.shape, x.dtype) for x in leaves.values())
        with self._lock:
            self._forget_if_changed()
            if key not in self._ready:
                start = time.perf_counter()
                self._ready[key] = self._build(args, kwargs)
                self.build_s += time.perf_counter() - start
            ready = self._ready[key]
        start = time.perf_counter()
        with spans.span(self.name, spans.ANNOTATION):
            result = ready(*args, **kwargs)
        self.calls_s.append(time.perf_counter() - start)
        return result

    def _build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        plain = copy.copy(self.component)
        delattr(plain, self.method)
        method, mode = _Method(plain, self.method, self.name), self.options.compile_export_mode
        if mode == "disabled":
            return method
        if mode == "compile":
            (traced := in_torch.through_our_backend(method, self.options))(*args, **kwargs)
            return traced
        with torch.inference_mode(False):
            self.builds.append(compile_or_load(method, Arguments(args, kwargs, accepts_any_example=True), self.options))
        return CompiledModel(self.builds[-1].model)

    def _forget_if_changed(self) -> None:
        """Drops the builds if the weights have changed, as they do when the pipeline loads a LoRA.

        They are watched as frozen weights, because reading gigabytes of them would take longer than a step on a GPU.
        """
        weights = [*self.component.parameters()]
        if not self._watch or self._watch.has_changed(weights):
            self._watch, self._ready, self.builds = WeightWatcher(weights, frozen=True), {}, []


class _Method(torch.nn.Module):
    def __init__(self, component: torch.nn.Module, method: str, name: str) -> None:
        super().__init__()
        self.component, self.method, self.__name__, self.training = component, method, name, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.component, self.method)(*args, **kwargs)


def compiled_for(pipeline: Any, example: Arguments, options: Options) -> Any:
    if example.dynamic_shapes is not None:
        raise UsageError("A pipeline is compiled for each size as that comes.\nLeave out dynamic_shapes.")
    clone, _ = compiled(pipeline, options)
    if not example.is_empty:
        clone(*example.args, **example.kwargs)
    return clone


def compiled(pipeline: Any, options: Options) -> tuple[Any, list[Stage]]:
    """Returns a copy of the pipeline that shares its weights, and its stages. Only the denoiser gets an 8-bit dtype."""
    for name in sorted(options.given):
        if FLAGS[name].group == MODEL and name not in _CHECKPOINT_FLAGS:
            raise UsageError(f"A pipeline makes its components' inputs itself.\nLeave out --{name}.")
    clone, stages = copy.copy(pipeline), []
    clone.__dict__["_internal_dict"] = copy.copy(pipeline.config)
    clone.__dict__["scheduler"] = copy.deepcopy(getattr(pipeline, "scheduler", None))
    others = replace(options, dtype=None, quant_file=None) if options.dtype in QUANTIZED else options
    for name, original in _in_order_of_use(pipeline.components):
        method = "decode" if name == DECODER else "forward"
        if method in vars(original):
            raise UsageError(
                f"The pipeline's {name} is already compiled, or has hooks for offloading or caching.\n"
                "Compile the pipeline as it was loaded."
            )
        clone.__dict__[name] = component = copy.copy(original)
        stages.append(Stage(name, component, method, options if name in DENOISERS else others))
        setattr(component, method, stages[-1])
    if not any(stage.name in DENOISERS for stage in stages):
        raise UsageError(f"This {type(pipeline).__name__} has neither a `transformer` nor a `unet` to compile.")
    return clone, stages


def _in_order_of_use(components: dict[str, Any]) -> list[tuple[str, torch.nn.Module]]:
    return [
        (name, component)
        for role in (_ENCODER, *DENOISERS, DECODER)
        for name, component in sorted(components.items())
        if name.startswith(role) and isinstance(component, torch.nn.Module)
    ]
