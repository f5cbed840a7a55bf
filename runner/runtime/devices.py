"""Creates IREE's devices. All models with the same settings share them, and they are never destroyed."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import threading
from dataclasses import dataclass, field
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
"""This stands in for `Description.work` when a program's sizes are not known."""

# Below this much work (see `Description.work`), waking the workers takes longer than doing it.
_INLINE_WORK = 100_000
# Each worker gets this many bytes for a kernel's scratch. IREE's default is the L2 cache's size, if it can detect that.
_WORKER_MEMORY = 2**20
# On the CPU, only results of over 64 MiB pass through the cache, so it keeps few.
_SMALL_CACHE = "caching:*=*;*;4"
_LARGE_CACHE = "caching:device_local=*;*;65536,host_local=*;*;1024"


@dataclass(frozen=True)
class DeviceSettings:
    """Says which device to create, and how. Saved profiles hold these fields, so their names are a stored format."""

    driver: str
    threads: int
    allocators: tuple[str, ...]
    flags: tuple[str, ...]
    index: int | None = None
    """This selects the GPU, and is None for the CPU."""
    numa_node: int | None = None
    plays: bool = False
    """If true, `CudaGraphExecutor` replays a cuda program's commands, if it has them, in place of IREE's VM."""
    overlaps: bool = True
    """If true, `CudaGraphExecutor` lets a kernel start before the previous one has ended."""
    may_inline: bool = field(default=False, compare=False)
    """If true, a short call may run on its caller's thread. See `short_calls`."""

    @property
    def uri(self) -> str:
        """Returns IREE's name for the device. A sole GPU gets no path, so that scripts run on other machines too."""
        if self.index is None or backends.why_no_device(self.driver, 1):
            return self.driver
        return f"{self.driver}://{backends.find_gpu(self.driver, self.index).path}"

    @property
    def name(self) -> str:
        """Returns the name of the hardware, as a verification records it."""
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
        is_automatic = options.device == "cpu" and threads is None and not flags
        if options.device == "cpu-sync" or (is_automatic and work < _INLINE_WORK):
            return cls("local-sync", 1, options.device_allocator, flags)
        return cls(
            "local-task", threads or cores.usable_cores(), options.device_allocator, flags, may_inline=is_automatic
        )

    @classmethod
    def _on_node(cls, options: Options, threads: int | None) -> DeviceSettings:
        node, cpus = options.numa_node_id, numa.cpus_of(options.numa_node_id)
        if (threads or 1) > (most := cores.physical_cores(cpus)):
            raise UsageError(f"This process may use {most} cores of NUMA node {node}.\nAsk for no more --threads.")
        count = threads or cores.usable_cores(cpus)
        return cls("local-task", count, options.device_allocator, options.additional_runtime_args, numa_node=node)

    @classmethod
    def _for_gpu(cls, options: Options, threads: int, *, is_static: bool) -> DeviceSettings:
        """Chooses settings for a GPU, which may be absent if we only build. `threads` is for a benchmark's peers."""
        backend, index, allocators = options.backend, options.device_index, options.device_allocator
        if index is None:
            index = 0 if backends.why_no_device(backend, None) else backends.find_gpu(backend, None).index
        if backend == "cuda":
            # IREE's stream-ordered pool releases its memory after every call, and its buffers cannot be given to torch.
            flags = ["--cuda_async_allocations=false"]
            # IREE's caching allocator reuses a buffer only for exactly the same size, which suits only static shapes.
            # It also frees twice each buffer that it evicts, as the mock driver's count of double frees shows. So the
            # cache is made too large to fill, and evicts only when a model is dropped. The real driver refuses the
            # second free, unless another thread has just been given that address. An empty --device_allocator is safe.
            is_cached = is_static or "device_allocator" in options.given
            allocators = tuple(_LARGE_CACHE if name == "caching" else name for name in allocators if is_cached)
        else:
            flags = [f"--{name}=true" for name in rules.VULKAN_SWITCHES if getattr(options, name)]
            allocators = ()
        plays = backend == "cuda" and not options.additional_runtime_args and "device_allocator" not in options.given
        return cls(backend, threads, allocators, (*flags, *options.additional_runtime_args), index, plays=plays)


_devices: dict[tuple[DeviceSettings, int], Any] = {}
_lock = threading.Lock()


def get(settings: DeviceSettings, number: int = 0) -> Any:
    """Returns a device. Each `number` is a separate one, with workers of its own."""
    with _lock:
        if (settings, number) not in _devices:
            _devices[settings, number] = _create(settings)
        return _devices[settings, number]


@functools.cache
def vm_instance() -> Any:
    instance = iree.VmInstance()
    keep_forever(instance)
    return instance


def _forget_after_fork() -> None:
    """Drops the devices in a forked child, which lacks their worker threads and would wait for them for ever."""
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()
    _devices.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def _create(settings: DeviceSettings) -> Any:
    """Creates a device. IREE's flags are global and are read at this point, so they are set first and reset after."""
    undo = [_default_of(flag) for flag in settings.flags]
    allocators = [_SMALL_CACHE if (name, settings.index) == ("caching", None) else name for name in settings.allocators]
    try:
        context = cuda.current(settings.index or 0) if settings.driver == "cuda" else contextlib.nullcontext()
        with cores.unbound(), context:
            iree.parse_flags(*runtime_flags(settings))
            driver = iree.create_hal_driver(settings.driver)
            native = driver.create_device_by_uri(settings.uri, allocators=allocators)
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
    # With a group count of 0, IREE counts the workers itself and pins them from the first core up. That is right only
    # if they get every core, because two processes with half of the cores each would share the same half.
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
    """Validates a flag, since IREE accepts a stray word or `abc` for a number, and returns it with its default."""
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
    """Reads each runtime flag's default from IREE's help. A flag that takes a list has `...`, and cannot be reset."""
    command = [str(toolchain.runtime_tool("iree-run-module")), "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=False)
    pairs = re.findall(r"^(?:(--\w+)=(.*)|# (--\w+)=\.\.\.)$", usage.stdout, re.MULTILINE)
    return {name or list_name: default.strip('"') if name else "..." for name, default, list_name in pairs}
