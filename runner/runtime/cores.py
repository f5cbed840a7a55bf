"""Finds the CPU cores that this process may use, and sets how this thread is scheduled on them."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Callable, Iterator, Set
from pathlib import Path

_MAX_WORKERS = 64
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(among: Set[int] | None = None) -> int:
    """Counts the physical cores in the affinity mask, up to the cgroup's CPU quota and the limit on workers."""
    return max(1, math.floor(min(physical_cores(among), cgroup_quota(), _MAX_WORKERS)))


def physical_cores(among: Set[int] | None = None) -> int:
    return len({_siblings(cpu) for cpu in allowed_cpus() if among is None or cpu in among})


def allowed_cpus() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0) | _openmp_places()


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Frees this thread from OpenMP's CPU binding during the block, so that IREE sees every core."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed_cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def without_preempting(call: Callable[..., None], *arguments: object) -> None:
    """Makes a call that waits for IREE's workers, in such a way that waking this thread takes no core from them.

    The worker that wakes the caller then sets a flag, and the caller spins until it has. If Linux lets the caller
    preempt that very worker, which is pinned to its core, the spin lasts for a whole time slice of a few milliseconds.
    A thread under the policy SCHED_BATCH never preempts another when it wakes.
    """
    is_switched = False
    with contextlib.suppress(AttributeError, OSError):  # Another system or a sandbox may have no such policy.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_switched = True
    try:
        call(*arguments)
    finally:
        if is_switched:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def cgroup_quota(root: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> float:
    """Returns the tightest CPU quota, in cores, of this process's cgroup and its ancestors."""
    groups = {"."}
    with contextlib.suppress(OSError):
        groups |= {line.split(":", 2)[2].lstrip("/") for line in membership.read_text().splitlines()}
    quotas = [math.inf]
    for folder in {parent for group in groups for parent in (Path(group), *Path(group).parents)}:
        version_2 = [root / folder / "cpu.max"]
        version_1 = [root / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def _siblings(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _openmp_places() -> set[int]:
    """Returns OpenMP's CPUs. With OMP_PROC_BIND, importing torch pins this thread, and only OpenMP knows the rest."""
    library, cpus = ctypes.CDLL(None), set[int]()
    if hasattr(library, "omp_get_num_places"):
        for place in range(library.omp_get_num_places()):
            ids = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, ids)
            cpus.update(ids)
    return cpus
