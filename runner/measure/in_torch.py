"""What the peers that are PyTorch share: where they run, and under which settings."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.interface.arrays import to_numpy
from runner.measure import torch_gpu
from runner.measure.engines import Ready, Workload

if TYPE_CHECKING:
    from runner.sources.tracing import FlatModel


@dataclass(frozen=True)
class Place:
    gpu: str | None
    threads: int
    allows_tf32: bool
    bytes_before: int

    @classmethod
    def of(cls, work: Workload) -> Place:
        import torch

        if gpu := torch_gpu.device_of(work.model._loaded.settings):
            torch.cuda.reset_peak_memory_stats(gpu)
        return cls(gpu, work.threads, work.options.enable_tf32, torch.cuda.memory_allocated(gpu) if gpu else 0)

    def copy_of(self, flat: FlatModel, inputs: Sequence[Any]) -> tuple[FlatModel, list[Any]]:
        if not self.gpu:
            return flat, list(inputs)
        return copy.deepcopy(flat).to(self.gpu), [tensor.to(self.gpu) for tensor in inputs]

    def ready(self, call: Callable[[], Any], flattened: Callable[[], Any], flat: FlatModel) -> Ready:
        import torch

        return Ready(
            torch_gpu.to_its_end(call, self.gpu),
            lambda: [to_numpy(output) for output in flattened()],
            weights_bytes_of(flat),
            self._mode,
            is_on_cpu=not self.gpu,
            device_bytes=(lambda: torch.cuda.max_memory_allocated(self.gpu) - self.bytes_before) if self.gpu else None,
        )

    @contextlib.contextmanager
    def _mode(self) -> Iterator[None]:
        import torch

        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.inference_mode(), torch_gpu.tf32(self.allows_tf32) if self.gpu else contextlib.nullcontext():
                yield
        finally:
            torch.set_num_threads(before)


def weights_bytes_of(flat: FlatModel) -> int:
    return sum(tensor.nbytes for tensor in (*flat.parameters(), *flat.buffers()))
