"""IREE devices: one for each distinct set of settings, shared by all models and never destroyed."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import threading
from dataclasses import dataclass
from typing import Any

from runner.core import toolchain
from runner.core.options import rules
from runner.core.options.table import Options
from runner.core.targets import backends, cpu, cuda
from runner.core.targets.faults import device_error
from runner.errors import UsageError
from runner.runtime import cores, numa
from runner.runtime.binding import iree, keep_forever, status_of

UNKNOWN_WORK = 2**40
"""That of a program whose sizes are not known. See `Description.work`."""

# Below this much work (see `Description.work`), waking the workers takes longer than doing it.
_INLINE_WORK = 100_000
# Room for a kernel's scratch. IREE's default is the size of the L2 cache, where it can find that out.
_WORKER_MEMORY = 2**20
_ROOMY_CACHE = "caching:device_local=*;*;65536,host_local=*;*;1024"


@dataclass(frozen=True)
class DeviceSettings:
    driver: str
    threads: int
    allocators: tuple[str, ...]
    flags: tuple[str, ...]
    index: int | None = None
    """Of a GPU."""
    numa_node: int | None = None
    plays: bool = False
    """Whether a cuda program's commands are played, if it has them, and not left to IREE's runtime."""
    overlaps: bool = True
    """See `Player`."""

    @property
    def uri(self) -> str:
        """A lone GPU needs no path, so that a script which has this runs on another machine too."""
        if self.index is None or backends.why_no_device(self.driver, 1):
            return self.driver
        return f"{self.driver}://{backends.find_gpu(self.driver, self.index).path}"

    @property
    def name(self) -> str:
        """The hardware, as a verification records it."""
        return cpu.host_name() if self.index is None else str(backends.find_gpu(self.driver, self.index))

    @classmethod
    def choose(cls, options: Options, work: int) -> DeviceSettings:
        threads, flags = options.task_topology_max_group_count, options.additional_runtime_args
        if counts := re.findall(r"--task_topology_(?:max_)?group_count=([1-9][0-9]*)", " ".join(flags)):
            if threads not in (None, int(counts[-1])):
                raise UsageError("--threads and --additional_runtime_args contradict each other.\nGive only one count.")
            threads = int(counts[-1])
        rules.warn_of_runtime_flags(options)
        if options.backend != "cpu":
            return cls._for_gpu(options, threads or cores.usable_cores(), is_static=work < UNKNOWN_WORK)
        if options.numa_node_id >= 0:
            return cls._on_node(options, threads)
        is_left_to_us = options.device == "cpu" and threads is None and not flags
        if options.device == "cpu-sync" or (is_left_to_us and work < _INLINE_WORK):
            return cls("local-sync", 1, options.device_allocator, flags)
        return cls("local-task", threads or cores.usable_cores(), options.device_allocator, flags)

    @classmethod
    def _on_node(cls, options: Options, threads: int | None) -> DeviceSettings:
        node, cpus = options.numa_node_id, numa.cpus_of(options.numa_node_id)
        if (threads or 1) > (most := cores.physical_cores(cpus)):
            raise UsageError(f"This process may use {most} cores of NUMA node {node}.\nAsk for no more --threads.")
        count = threads or cores.usable_cores(cpus)
        return cls("local-task", count, options.device_allocator, options.additional_runtime_args, numa_node=node)

    @classmethod
    def _for_gpu(cls, options: Options, threads: int, *, is_static: bool) -> DeviceSettings:
        """The threads are for peers. The device may be missing, if the program is only to be built."""
        backend, index, allocators = options.backend, options.device_index, options.device_allocator
        if index is None:
            index = 0 if backends.why_no_device(backend, None) else backends.find_gpu(backend, None).index
        if backend == "cuda":
            # IREE's own pool gives its memory back after every call, and none of it can be passed to torch.
            flags = ["--cuda_async_allocations=false"]
            # Its caching allocator keeps a buffer only for the very same size, and frees twice what it evicts.
            is_cached = is_static or "device_allocator" in options.given
            allocators = tuple(_ROOMY_CACHE if name == "caching" else name for name in allocators if is_cached)
        else:
            flags = [f"--{name}=true" for name in rules.VULKAN_SWITCHES if getattr(options, name)]
            allocators = ()
        plays = backend == "cuda" and not options.additional_runtime_args and "device_allocator" not in options.given
        return cls(backend, threads, allocators, (*flags, *options.additional_runtime_args), index, plays=plays)


_devices: dict[DeviceSettings, Any] = {}
_lock = threading.Lock()


def get(settings: DeviceSettings) -> Any:
    with _lock:
        if settings not in _devices:
            _devices[settings] = _create(settings)
        return _devices[settings]


@functools.cache
def vm_instance() -> Any:
    instance = iree.VmInstance()
    keep_forever(instance)
    return instance


def _forget_after_fork() -> None:
    """A forked child has none of its parent's workers, and would wait for them for ever."""
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()
    _devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


def _create(settings: DeviceSettings) -> Any:
    """Runtime flags are global and are read as a driver is made, so they are set just before and undone after."""
    undo = [_default_of(flag) for flag in settings.flags]
    try:
        with (
            cores.unbound(),
            cuda.current(settings.index or 0) if settings.driver == "cuda" else contextlib.nullcontext(),
        ):
            iree.parse_flags(*runtime_flags(settings))
            driver = iree.create_hal_driver(settings.driver)
            native = driver.create_device_by_uri(settings.uri, allocators=list(settings.allocators))
    except (RuntimeError, ValueError) as error:
        if fault := device_error(str(error), settings.uri):
            raise fault from error
        remedy = f"\nIts flags are {' '.join(settings.flags)}: check --additional_runtime_args." * bool(settings.flags)
        raise UsageError(f"IREE could not create the device: {status_of(error)}{remedy}") from error
    finally:
        iree.parse_flags(*filter(None, undo))
    keep_forever(native)
    return native


def runtime_flags(settings: DeviceSettings) -> list[str]:
    if settings.index is not None:
        return list(settings.flags)
    # IREE pins the workers that it counts itself, from the first core up. That is right only if they get
    # every core: two processes with half each would share the same half.
    is_pinned = settings.threads == cores.physical_cores() or any("task_topology" in flag for flag in settings.flags)
    node = settings.numa_node
    return [
        f"--task_topology_group_count={0 if is_pinned or node is not None else settings.threads}",
        f"--task_topology_max_group_count={settings.threads}",
        f"--task_topology_nodes={'all' if node is None else node}",
        f"--task_worker_local_memory={_WORKER_MEMORY}",
        *settings.flags,
    ]


def _default_of(flag: str) -> str | None:
    """The flag at its default value. IREE's own parser lets a stray word or a number like `abc` pass."""
    name, _, value = flag.partition("=")
    default = _flag_defaults().get(name)
    if default is None:
        raise UsageError(
            f"IREE's runtime has no flag {name!r}.\nCheck --additional_runtime_args against iree-run-module --help."
        )
    if re.fullmatch(r"-?\d+", default) and not re.fullmatch(r"-?\d+", value):
        raise UsageError(f"{name} in --additional_runtime_args must be a whole number, not {value!r}.")
    return None if default == "..." else f"{name}={default}"


@functools.cache
def _flag_defaults() -> dict[str, str]:
    """A flag that collects a list shows `...`, and cannot be undone."""
    usage = subprocess.run(
        [toolchain.runtime_tool("iree-run-module"), "--help"], capture_output=True, text=True, check=False
    )
    pairs = re.findall(r"^(?:(--\w+)=(.*)|# (--\w+)=\.\.\.)$", usage.stdout, re.MULTILINE)
    return {name or list_name: default.strip('"') if name else "..." for name, default, list_name in pairs}
