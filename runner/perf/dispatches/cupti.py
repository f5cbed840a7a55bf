"""Times dispatches on cuda, where IREE has no profiler. It uses CUPTI through torch's profiler, in this process."""

from __future__ import annotations

import time
import timeit
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from runner.core.interface.arrays import Array, to_torch
from runner.errors import UsageError
from runner.perf.bench import torch_gpu
from runner.perf.dispatches.events import DISPATCH, CallEvents, Event, by_call
from runner.perf.dispatches.results import Peaks
from runner.runtime.artifact import PROGRAM, WEIGHTS, Artifact
from runner.runtime.devices import DeviceSettings
from runner.runtime.session import Session

_SIDE = 8192
_BYTES = 2**29
_TRIES = 5
# These are prefixes of names, since in a CUDA graph the driver uses kernels of its own, such as memcpy32_post.
_TRANSFERS = {"memcpy": "copy", "memset": "fill"}


class CuptiRecorder:
    def __init__(self, artifact: Artifact, inputs: Sequence[Array], settings: DeviceSettings, function: str) -> None:
        self._torch, signature = _torch_with_cuda(), artifact.description.signature
        serial = replace(settings, overlaps=False)  # Otherwise a kernel's time includes waiting for the last.
        self._function = function
        self._session = Session(artifact.path(PROGRAM), artifact.path(WEIGHTS), signature, serial)
        self._index = settings.index
        self._inputs = [to_torch(array.copy()).cuda(settings.index) for array in inputs]

    def record(self, calls: int, warmup: int) -> list[CallEvents]:
        profiler = self._torch.profiler
        for _ in range(warmup):
            self._session.run(self._inputs, self._function)
        self._torch.cuda.synchronize(self._index)
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as recording:
            origin_ns = time.monotonic_ns()
            for _ in range(calls):
                self._session.run(self._inputs, self._function)
                self._torch.cuda.synchronize(self._index)
        return by_call(events_of(recording.events(), origin_ns), calls)


def events_of(recorded: Iterable[Any], origin_ns: int) -> list[Event]:
    """Converts those of torch's events that ran on the GPU. Their times are microseconds from about `origin_ns`."""
    events = []
    for event in (event for event in recorded if event.device_type.name == "CUDA"):
        kind = _TRANSFERS.get(event.name[:6].lower(), DISPATCH)
        start, length = (round(1e3 * value) for value in (event.time_range.start, event.time_range.elapsed_us()))
        events.append(Event(kind, event.name, origin_ns + start, length, 0))
    return events


def peaks(settings: DeviceSettings, gemm_dtype: str) -> Peaks:
    """Measures the peaks with torch. cuBLAS at the model's GEMM dtype gets as near the hardware's as any code does."""
    torch, gpu = _torch_with_cuda(), f"cuda:{settings.index}"
    dtype = torch.float32 if gemm_dtype == "tf32" else getattr(torch, gemm_dtype)
    matrix, stream = torch.randn(_SIDE, _SIDE, dtype=dtype, device=gpu), torch.ones(_BYTES // 4, device=gpu)

    def best_ns(work: Any) -> float:
        call = torch_gpu.synchronized(work, gpu)
        return 1e9 * min(timeit.repeat(call, setup=lambda: torch.cuda.synchronize(gpu), repeat=_TRIES, number=1))

    with torch_gpu.tf32(gemm_dtype == "tf32"):
        return Peaks(2 * _SIDE**3 / best_ns(lambda: matrix @ matrix), _BYTES / best_ns(stream.sum))


def _torch_with_cuda() -> Any:
    import torch

    if not torch.cuda.is_available():
        remedy = "Install one, or use --dispatch_benchmarks."
        raise UsageError(f"Profiling on cuda needs a build of torch with CUDA.\n{remedy}")
    return torch
