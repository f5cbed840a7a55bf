"""Chooses the device and the settings for the peers that run in PyTorch."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from runner.core.interface.arrays import to_numpy
from runner.core.options.table import FLAGS, MODEL, Options
from runner.perf.bench import torch_gpu
from runner.perf.bench.engines import PreparedEngine, Workload

if TYPE_CHECKING:
    from runner.frontend.tracing import FlatModel


@dataclass(frozen=True)
class TorchPlacement:
    gpu: str | None
    threads: int
    allows_tf32: bool
    bytes_before: int

    @classmethod
    def of(cls, work: Workload) -> TorchPlacement:
        import torch

        if gpu := torch_gpu.device_of(work.model.settings):
            torch.cuda.init()  # The allocator has no statistics to reset before this.
            torch.cuda.reset_peak_memory_stats(gpu)
        return cls(gpu, work.threads, work.options.enable_tf32, torch.cuda.memory_allocated(gpu) if gpu else 0)

    def copy_of(self, flat: FlatModel, inputs: Sequence[Any]) -> tuple[FlatModel, list[Any]]:
        if not self.gpu:
            return flat, list(inputs)
        return copy.deepcopy(flat).to(self.gpu), [tensor.to(self.gpu) for tensor in inputs]

    def ready(self, call: Callable[[], Any], flattened: Callable[[], Any], flat: FlatModel) -> PreparedEngine:
        import torch

        return PreparedEngine(
            torch_gpu.synchronized(call, self.gpu),
            lambda: [to_numpy(output) for output in flattened()],
            sum(tensor.nbytes for tensor in (*flat.parameters(), *flat.buffers())),
            self._mode,
            is_on_cpu=not self.gpu,
            device_bytes=(lambda: torch.cuda.max_memory_allocated(self.gpu) - self.bytes_before) if self.gpu else None,
        )

    @contextlib.contextmanager
    def _mode(self) -> Iterator[None]:
        import torch

        with torch.inference_mode(), matching_settings(self.threads, self.gpu, allows_tf32=self.allows_tf32):
            yield


@contextlib.contextmanager
def matching_settings(threads: int, gpu: str | None, *, allows_tf32: bool) -> Iterator[None]:
    """Gives PyTorch the same thread count and TF32 setting as the compiled model."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch_gpu.tf32(allows_tf32) if gpu else contextlib.nullcontext():
            yield
    finally:
        torch.set_num_threads(before)


def through_dynamo(model: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Wraps the model in torch.compile.

    Each model gets a new code object, since Dynamo caches graphs on it and runs eagerly once it holds a few.
    """
    import torch

    forward = types.FunctionType(_forward.__code__.replace(), globals())
    return functools.partial(torch.compile(forward, dynamic=False, **settings), model)


def through_our_backend(model: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """Wraps the model in our torch.compile backend, without the options that have already made the model and inputs."""
    defaults = {name: FLAGS[name].default for name in FLAGS if FLAGS[name].group == MODEL and name != "seed"}
    return through_dynamo(model, backend="tankrun", options=replace(options, **defaults))


def _forward(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)
