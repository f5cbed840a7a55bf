"""Shares the CPU's cores among the calls that run at the same time, in any of this process's models.

An IREE device runs one call after another, so each running call needs a device to itself. A lone call gets the device
that has every worker. Calls that overlap divide the cores, and one that is left with a single core runs on its caller's
thread. That is also the most efficient way to run, since no worker ever waits for another.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
import time
from dataclasses import dataclass, replace

from runner.runtime.devices import DeviceSettings

# A call gives up no cores for one that has less than this fraction of its own work, which will soon be over.
_NEGLIGIBLE = 1 / 8
# A caller that competed for the cores is expected back within this long, or within half the duration of its call.
_RETURN_S = 0.002

Slot = tuple[DeviceSettings, int]
"""A slot names a device by its settings, and by its number among the devices that have those settings."""


@dataclass(eq=False, slots=True)
class Lease:
    """Grants one call the use of a device."""

    slot: Slot
    work: float
    start: float
    is_contended: bool


class CoreScheduler:
    """Chooses a device for each call. A call waits only behind one that is much shorter."""

    def __init__(self, settings: DeviceSettings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._running: list[Lease] = []
        # Each item is the deadline and the work of a caller that is between two calls. Its cores are kept for it,
        # because a call that took them would then stall on a worker that shares its core with that caller.
        self._returning: list[tuple[float, float]] = []

    def acquire(self, work: float) -> Lease:
        """Starts a call that is expected to need `work` seconds of one core."""
        now = time.perf_counter()
        with self._lock:
            if self._running or self._returning:
                lease = self._share(work, now)
            else:
                lease = Lease((self._settings, 0), work, now, False)
            self._running.append(lease)
        return lease

    def release(self, lease: Lease) -> float:
        """Ends a call, and returns the seconds that it took, multiplied by its threads."""
        now = time.perf_counter()
        with self._lock:
            self._running.remove(lease)
            if lease.is_contended:
                self._returning.append((now + max(_RETURN_S, (now - lease.start) / 2), lease.work))
        return (now - lease.start) * lease.slot[0].threads

    def _share(self, work: float, now: float) -> Lease:
        # This call is taken to be the return of the caller that has been away longest.
        self._returning = [(deadline, size) for deadline, size in self._returning if now < deadline][1:]
        for other in self._running:
            other.is_contended |= work >= _NEGLIGIBLE * other.work
        running = sum(other.work >= _NEGLIGIBLE * work for other in self._running)
        rivals = running + sum(size >= _NEGLIGIBLE * work for _, size in self._returning)
        if not rivals:
            return Lease((self._settings, 0), work, now, False)
        settings, taken = with_cores(self._settings, self._settings.threads // (1 + rivals)), self._taken()
        numbers = itertools.count() if settings.driver == "local-task" else ()
        return Lease((settings, next((n for n in numbers if (settings, n) not in taken), 0)), work, now, running > 0)

    def _taken(self) -> set[Slot]:
        return {lease.slot for lease in self._running}


def scheduler_for(settings: DeviceSettings) -> CoreScheduler | None:
    """Returns the scheduler of a device's workers, or None if all calls must use that device.

    They must if it has no workers, or if the user has placed them with a NUMA node or with IREE's own flags.
    """
    if settings.driver != "local-task" or settings.numa_node is not None or settings.flags:
        return None
    return _schedulers.setdefault(settings, CoreScheduler(settings))


@functools.cache
def with_cores(settings: DeviceSettings, cores: int) -> DeviceSettings:
    return replace(settings, threads=cores) if cores > 1 else replace(settings, driver="local-sync", threads=1)


_schedulers: dict[DeviceSettings, CoreScheduler] = {}
os.register_at_fork(after_in_child=_schedulers.clear)
