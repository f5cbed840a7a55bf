"""Runs PyTorch on the same GPU as a compiled model, for peers and profiles."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from runner.runtime.devices import DeviceSettings


def device_of(settings: DeviceSettings) -> str | None:
    """Returns torch's name for the model's cuda device. It is None unless torch is imported and has CUDA."""
    torch = sys.modules.get("torch")
    return f"cuda:{settings.index}" if settings.driver == "cuda" and torch and torch.cuda.is_available() else None


def synchronized(call: Callable[[], object], gpu: str | None) -> Callable[[], object]:
    """Makes a call wait for the GPU, since it would otherwise return as soon as its work is queued."""
    if gpu is None:
        return call
    torch = sys.modules["torch"]
    wait = torch.cuda.current_stream(gpu).synchronize

    def finished() -> None:
        call()
        wait()

    return finished


@contextlib.contextmanager
def tf32(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32, which cuDNN uses for float32 convolutions by default, and turns on cuDNN's autotuning."""
    from runner.frontend.tf32 import in_cublas, in_cudnn

    cudnn = sys.modules["torch"].backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, True
    try:
        with in_cublas(is_allowed), in_cudnn(is_allowed):
            yield
    finally:
        cudnn.benchmark = before
