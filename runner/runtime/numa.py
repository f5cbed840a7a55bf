"""Lists the CPUs of a NUMA node, and binds memory to a node."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from runner.core.interface.arrays import Array, address
from runner.core.targets.cpu import HOST_ARCHITECTURE
from runner.errors import UsageError, warn

_NODES = Path("/sys/devices/system/node")
_MBIND = {"x86_64": 237, "aarch64": 235}  # The C library has no wrapper for this system call.
_MPOL_BIND = 2
_MASK_BITS = 1024


def cpus_of(node: int) -> set[int]:
    if not (folder := _NODES / f"node{node}").is_dir():
        known = ", ".join(sorted(path.name.removeprefix("node") for path in _NODES.glob("node[0-9]*"))) or "none"
        raise UsageError(f"There is no NUMA node {node}.\nThis machine has {known}.")
    return {int(path.name.removeprefix("cpu")) for path in folder.glob("cpu[0-9]*")}


def bind(memory: Array, node: int) -> None:
    """Binds memory to a NUMA node. This affects only the pages that have not been touched yet."""
    mask = (ctypes.c_ubyte * (_MASK_BITS // 8)).from_buffer_copy((1 << node).to_bytes(_MASK_BITS // 8, "little"))
    start, size, mode, bits = map(ctypes.c_ulong, (address(memory), memory.nbytes, _MPOL_BIND, _MASK_BITS + 1))
    if ctypes.CDLL(None, use_errno=True).syscall(_MBIND[HOST_ARCHITECTURE], start, size, mode, mask, bits, 0):
        warn(f"The weights are not bound to node {node}: {os.strerror(ctypes.get_errno())}.")
