"""Binds a program's commands to one set of input shapes, so that they are ready for the driver."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from runner.runtime.cuda import driver
from runner.runtime.cuda.commands import BufferOffset, Command, Commands, Copy, KernelLaunch
from runner.runtime.cuda.driver import Handle

_MIN_GRAPH_STEPS = 3

Step = Callable[[Sequence[int], Handle], None]
"""A step puts work on a stream. It is given the addresses of the call's inputs, and then of its result blocks."""

Address = tuple[int | None, int]
"""An address is an index into the call's addresses and a byte offset from there. With None, the offset is absolute."""


@dataclass(frozen=True)
class LoadedKernel:
    handle: Handle
    may_start_early: bool


class BoundCommands:
    """Replays the commands. Consecutive ones that touch only weights and scratch never change, and become a CUDA graph.

    The graphs are made in the second call, because shapes that occur only once would not repay the cost.
    """

    def __init__(self, commands: Commands, shapes: Sequence[Sequence[int]]) -> None:
        self._commands, self._input_count, numbers = commands, len(shapes), commands.numbers(shapes)
        self._numbers, self._calls = numbers, 0
        self._runs: list[tuple[bool, list[Step]]] = []
        self._graphs: list[Handle] = []
        scratch, results = (
            {n: numbers[int(buffer.which)] for n, buffer in enumerate(commands.buffers) if buffer.kind == kind}
            for kind in ("scratch", "results")
        )
        *offsets, self.scratch_bytes = driver.offsets_of(scratch.values())
        self._offsets, self._blocks = dict(zip(scratch, offsets, strict=True)), list(results)
        self.result_bytes = list(results.values())
        self.results: list[tuple[int, int, int, list[int]]] = []
        """Each result has the index of its block, its start and stop in bytes within that block, and its shape."""
        for result in commands.results:
            start, shape = numbers[result.place.offset], [numbers[size] for size in result.shape]
            self.results.append((self._blocks.index(result.place.buffer), start, start + numbers[result.size], shape))

    def bind(
        self, functions: Sequence[LoadedKernel], weights: Mapping[str, int], scratch: int, capture_stream: Handle
    ) -> None:
        """Resolves the addresses of weights and scratch. `capture_stream` must be free for capturing graphs later."""

        def locate(place: BufferOffset) -> Address:
            buffer, offset = self._commands.buffers[place.buffer], self._numbers[place.offset]
            if buffer.kind == "weight":
                return None, weights[str(buffer.which)] + offset
            if buffer.kind == "scratch":
                return None, scratch + self._offsets[place.buffer] + offset
            is_input = buffer.kind == "input"
            return int(buffer.which) if is_input else self._input_count + self._blocks.index(place.buffer), offset

        located = [(command, [*map(locate, command.places)]) for command in self._commands.commands]
        located = [pair for pair in located if not self._is_empty(pair[0])]
        for is_fixed, run in itertools.groupby(located, lambda pair: all(base is None for base, _ in pair[1])):
            self._runs.append((is_fixed, [self._step(command, places, functions) for command, places in run]))
        self._capture_stream = capture_stream

    def replay(self, addresses: Sequence[int], stream: Handle) -> None:
        self._calls += 1
        if self._calls == 2:
            self._runs = [(is_fixed, self._as_graph(steps) if is_fixed else steps) for is_fixed, steps in self._runs]
        for _, steps in self._runs:
            _enqueue(steps, addresses, stream)

    def close(self) -> None:
        """Destroys the CUDA graphs. The driver lets one that is still running finish."""
        while self._graphs:
            driver.call("cuGraphExecDestroy", self._graphs.pop())

    def _as_graph(self, steps: list[Step]) -> list[Step]:
        if len(steps) < _MIN_GRAPH_STEPS:
            return steps
        self._graphs.append(graph := driver.capture(partial(_enqueue, steps, ()), self._capture_stream))
        return [lambda _, stream: driver.call("cuGraphLaunch", graph, stream)]

    def _is_empty(self, command: Command) -> bool:
        extents = command.grid if isinstance(command, KernelLaunch) else [command.size]
        return not all(self._numbers[n] for n in extents)

    def _step(self, command: Command, places: Sequence[Address], functions: Sequence[LoadedKernel]) -> Step:
        if isinstance(command, KernelLaunch):
            return self._launch_step(command, places, functions[command.kernel])
        size = self._numbers[command.size]
        if isinstance(command, Copy):
            source, target = places
            return lambda addresses, stream: driver.copy(_at(source, addresses), _at(target, addresses), size, stream)
        pattern, bits = self._numbers[command.pattern] % (1 << command.bits), command.bits
        return lambda addresses, stream: driver.fill(_at(places[0], addresses), pattern, bits, size, stream)

    def _launch_step(self, command: KernelLaunch, places: Sequence[Address], function: LoadedKernel) -> Step:
        kernel = self._commands.kernels[command.kernel]
        launch = driver.Launcher(
            function.handle,
            [self._numbers[count] for count in command.grid],
            kernel.block,
            kernel.shared_bytes,
            [*(offset for _, offset in places), *(self._numbers[n] % 2**32 for n in command.constants)],
            may_start_early=function.may_start_early,
        )
        per_call = [(n, base, offset) for n, (base, offset) in enumerate(places) if base is not None]

        def step(addresses: Sequence[int], stream: Handle) -> None:
            for n, base, offset in per_call:
                launch.arguments[n] = addresses[base] + offset
            launch(stream)

        return step


def _enqueue(steps: Sequence[Step], addresses: Sequence[int], stream: Handle) -> None:
    for step in steps:
        step(addresses, stream)


def _at(place: Address, addresses: Sequence[int]) -> int:
    base, offset = place
    return offset if base is None else addresses[base] + offset
