"""Keeps a program's executors, and gives one to each call. They all share one copy of the weights."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from runner.runtime.cuda.graph_executor import CudaGraphExecutor
from runner.runtime.devices import DeviceSettings
from runner.runtime.function import Function, Shapes
from runner.runtime.scheduling import Slot, scheduler_for, with_cores
from runner.runtime.short_calls import ThreadChoice
from runner.runtime.vm_executor import VmExecutor

Executor: TypeAlias = VmExecutor | CudaGraphExecutor


class SerialPool:
    """Has one executor, for which calls take turns. A GPU needs this, since each executor would upload the weights."""

    def __init__(self, settings: DeviceSettings, load: Callable[[Slot], Executor]) -> None:
        self.executor, self._lock = load((settings, 0)), threading.Lock()

    def invoke(self, function: Function, shapes: Shapes, inputs: list[Any], like: Any) -> list[Any]:
        with self._lock:
            return self.executor.invoke(function, shapes, inputs, like)

    def capture(self, function: Function, shapes: Shapes, inputs: list[Any], like: Any) -> list[Any]:
        """Adds the call to the CUDA graph that the caller is capturing."""
        assert isinstance(self.executor, CudaGraphExecutor)
        with self._lock:
            return self.executor.capture(shapes, inputs, like)


class ConcurrentPool:
    """Runs calls at once on the CPU. It loads another executor whenever a call finds none idle on its device."""

    def __init__(self, settings: DeviceSettings, load: Callable[[Slot], Executor]) -> None:
        self._load, self._scheduler = load, scheduler_for(settings)
        self._home: Slot = (settings, 0)
        self._idle = collections.defaultdict[Slot, list[Executor]](list, {self._home: [load(self._home)]})
        self._inline: Slot = (with_cores(settings, 1), 0)
        self._choices = collections.defaultdict[tuple[Function, int], ThreadChoice](ThreadChoice)
        # The scheduler is told how large a call is, from the size of its inputs and the speed of the last call.
        self._core_s_per_element = collections.defaultdict[Function, float](lambda: 1e-6)

    def invoke(self, function: Function, shapes: Shapes, inputs: list[Any], like: Any) -> list[Any]:
        if not self._scheduler:
            return self._invoke_on(self._home, function, shapes, inputs)
        elements = 1 + sum([array.size for array in inputs[: len(function.signature.own_inputs)]])
        if not self._home[0].may_inline:
            return self._on_workers(function, shapes, inputs, elements)
        choice = self._choices[function, elements.bit_length()]
        is_inline, start = choice.is_inline, time.perf_counter()
        if is_inline:
            outputs = self._invoke_on(self._inline, function, shapes, inputs)
        else:
            outputs = self._on_workers(function, shapes, inputs, elements)
        if not choice.is_settled:
            choice.record(is_inline, time.perf_counter() - start, elements)
        return outputs

    def _on_workers(self, function: Function, shapes: Shapes, inputs: list[Any], elements: int) -> list[Any]:
        assert self._scheduler
        lease = self._scheduler.acquire(elements * self._core_s_per_element[function])
        try:
            return self._invoke_on(lease.slot, function, shapes, inputs)
        finally:
            self._core_s_per_element[function] = self._scheduler.release(lease) / elements

    def _invoke_on(self, slot: Slot, function: Function, shapes: Shapes, inputs: list[Any]) -> list[Any]:
        idle = self._idle[slot]
        try:
            executor = idle.pop()
        except IndexError:
            executor = self._load(slot)
        try:
            return executor.invoke(function, shapes, inputs, None)
        finally:
            idle.append(executor)
