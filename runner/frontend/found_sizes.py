"""Lets a model be traced although some of its sizes depend on its data.

Each such size comes from the length of an extra input of the trace, so PyTorch treats it like any dynamic size, and has
an example of it to decide by. A run on real tensors comes first, to find those sizes and their examples.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from runner.core.interface.arrays import to_numpy, to_torch
from runner.core.interface.selections import SELECTIONS
from runner.graph import host

# An example of 0 or 1 would lead many of PyTorch's ops down a special path, so these stand in for them at first.
_STAND_INS = {0: 3, 1: 5}


def is_tracing() -> bool:
    return get_proxy_mode() is not None


class FoundSizes:
    """Keeps the sizes that one model finds in its data. A key names the place in the model where one is found."""

    def __init__(self) -> None:
        self.examples: dict[Hashable, int] = {}
        self._symbols: dict[Hashable, Any] = {}
        self._numbers: dict[Hashable, int] = {}

    def extra_inputs(self, *, keeps_small_sizes: bool) -> tuple[Tensor, ...]:
        sizes = (size if keeps_small_sizes else _STAND_INS.get(size, size) for size in self.examples.values())
        return tuple(torch.empty(size + 1, dtype=torch.int8) for size in sizes)

    @contextlib.contextmanager
    def taken_from(self, extra_inputs: Sequence[Tensor]) -> Iterator[None]:
        self._symbols = {key: x.shape[0] - 1 for key, x in zip(self.examples, extra_inputs, strict=False)}
        try:
            yield
        finally:
            self._symbols = {}

    def size(self, key: Hashable, example: int) -> Any:
        """Returns the size that is found at this place. If the trace has no input for it yet, it must be repeated."""
        self.examples.setdefault(key, example)
        return self._symbols.get(key, example)

    def select(self, op: str, key: Hashable, inputs: Sequence[Tensor], shapes: Callable[[Any], Any]) -> list[Tensor]:
        """Runs or traces one of `SELECTIONS`. `shapes` gives the shapes of its int64 results, given the found size."""
        if is_tracing():
            like = [torch.empty(sizes, dtype=torch.int64) for sizes in shapes(self.size(key, 0))]
            return on_host(op, inputs, like)
        results = SELECTIONS[op](*map(to_numpy, inputs))
        self.size(key, len(results[0]))
        return [to_torch(array.copy()) for array in results]

    def number(self, key: Hashable, scalar: Tensor, example: int = 0) -> Any:
        """Returns a tensor's only integer as a size. `example` serves if a run on real tensors did not come here.

        A number that is negative in the example is no size, and is assumed to stay as it is.
        """
        example = self._numbers.setdefault(key, example) if is_tracing() else int(scalar)
        if self._numbers.setdefault(key, example) < 0:
            self.assume(scalar, example)
            return example
        size = self.size(key, example)
        if is_tracing():
            on_host("size", [scalar], [torch.empty(size, dtype=torch.int8)])
        return size

    def assume(self, scalar: Tensor, expected: int) -> None:
        """Makes each call check that a tensor's only element has this value."""
        if is_tracing():
            on_host("size", [scalar != expected], [torch.empty(0, dtype=torch.int8)])


def on_host(op: str, inputs: Sequence[Tensor], like: Sequence[Tensor] = ()) -> list[Tensor]:
    return host.ON_HOST(op, list(inputs), list(like)) or []
