"""Noticing that weights have changed since they were compiled."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_SAMPLE_BYTES = 64


class Watch:
    """Tells whether weights have changed. A write through `.data` leaves no mark, so their bytes are sampled too."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._counted = [weight.detach() for weight in weights if not weight.is_inference()]
        self._samples = [
            memory[start : start + _SAMPLE_BYTES]
            for memory in (_memory_of(weight) for weight in weights if weight.is_cpu)
            for start in (0, len(memory) // 2, max(0, len(memory) - _SAMPLE_BYTES))
        ]
        self._first = self._state()

    @property
    def has_changed(self) -> bool:
        return self._state() != self._first

    def _state(self) -> object:
        return [weight._version for weight in self._counted], b"".join(self._samples)


def _memory_of(weight: torch.Tensor) -> memoryview:
    """From its first element to its last. Several weights may share one storage."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    start = int(weight.storage_offset()) * weight.element_size()
    storage = torch.empty(0, dtype=torch.uint8).set_(weight.untyped_storage()).numpy()
    return storage[start : start + span * weight.element_size()].data
