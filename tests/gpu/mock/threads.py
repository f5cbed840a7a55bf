"""Holds the threads of some blocks. A register is an array with an element for each thread, or one for them all."""

import math

import numpy as np

from tests.gpu.mock.ptx import TYPES, literal

WARP = 32
_FRESH = 0xFF
"""Memory and registers that were never written read as NaN."""
_MODULES_OWN = 2**60
"""A kernel's global arrays lie from this address on."""
WINDOWS = {"local": 2**62, "shared": 2**61}
"""For an instruction that names no address space, the spaces begin at these addresses."""


class Fault(Exception):
    """Raised for what would end a kernel on a GPU, or would read what it does not own."""


class Threads:
    def __init__(self, kernel, launch, blocks, heap):
        size = math.prod(launch.block)
        self.each = -(-size // WARP) * WARP
        self.count, self._kernel, self._heap = len(blocks) * self.each, kernel, heap
        self.block, thread = np.divmod(np.arange(self.count), self.each)
        self.live = thread < size
        self.active = None
        """The current instruction runs in these threads. None means all."""
        self.parameters = dict(zip(kernel.parameters, launch.parameters, strict=True))
        self._values = {"%laneid": thread % WARP}
        for name, index, sizes in (("tid", thread, launch.block), ("ctaid", np.array(blocks)[self.block], launch.grid)):
            for n, axis in enumerate("xyz"):
                self._values[f"%{name}.{axis}"] = index // math.prod(sizes[:n]) % sizes[n]
                self._values[f"%n{name}.{axis}"] = np.array([sizes[n]])
        self._own, self._sizes = np.zeros(0, np.uint8), {"shared": 0, "local": 0}
        # Dynamic shared memory, whose array has no size, comes last.
        for name, array in sorted(kernel.arrays.items(), key=lambda pair: not pair[1].content.size):
            if array.space in self._sizes:
                self._values[name] = np.array([self._sizes[array.space]])
                self._sizes[array.space] += _padded(array.content.size)
            else:
                self._values[name] = np.array([_MODULES_OWN + self._own.size])
                self._own = np.concatenate([self._own, np.resize(array.content, _padded(array.content.size))])
        self._sizes["shared"] += launch.shared_bytes
        self._owners = {"shared": self.block, "local": np.arange(self.count)}
        self._spaces = {
            space: np.full((owners[-1] + 1) * _padded(self._sizes[space]), _FRESH, np.uint8)
            for space, owners in self._owners.items()
        }

    def read(self, operand, kind):
        dtype = TYPES[kind]
        if (value := self._values.get(operand)) is None:
            if operand.startswith("!"):
                return ~self.read(operand[1:], kind)
            return literal("-1" if operand in self._kernel.registers else operand, dtype)
        if value.itemsize != dtype.itemsize:
            value = value.astype(f"u{dtype.itemsize}")
        return value.view(dtype)

    def each_of(self, operand, kind):
        value = self.read(operand, kind)
        return value if len(value) == self.count else np.repeat(value, self.count, 0)

    def write(self, register, value):
        """A narrower integer is extended as its sign says. Rows are packed."""
        if register == "_":
            return
        dtype = self._kernel.registers[register]
        if value.ndim == 2 or value.dtype.kind not in "biu":
            value = np.ascontiguousarray(value).view(f"u{value.nbytes // len(value)}").reshape(-1)
        value = value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
        if self.active is not None:
            value = np.where(self.active, value, self._values.get(register, literal("-1", dtype)))
        self._values[register] = value

    def address(self, operand):
        """Returns the address that `[base+offset]` stands for."""
        base, _, offset = operand[1:-1].partition("+")
        value = self._values.get(base, self.read(base, "b64"))
        address = value.view(f"i{value.itemsize}").astype(np.int64, copy=False) + int(offset or 0)
        return np.broadcast_to(address, self.count)

    def load(self, space, address, size, where=None):
        """Returns a row of bytes for each thread, which is arbitrary for one that is not active."""
        active = self.active if where is None else where if self.active is None else where & self.active
        if active is not None:
            if not active.any():
                return np.zeros((self.count, size), np.uint8)
            address = np.where(active, address, address[active.argmax()])
        cells, places = self._locate(space, address, size, slice(None))
        return cells.take(places).view(np.uint8).reshape(self.count, size)

    def store(self, space, address, rows):
        size, threads = rows.nbytes // self.count, slice(None) if self.active is None else self.active
        cells, places = self._locate(space, address[threads], size, threads)
        cells[places] = np.ascontiguousarray(rows).view(_cell(size)).reshape(-1)[threads]

    def gather_shared(self, address, size, threads):
        """Reads many places for each of these threads, as the tensor cores do."""
        cells, places = self._locate("shared", address, size, threads)
        return cells.take(places)

    def _locate(self, space, address, size, threads):
        if not space:
            space = next((name for name, start in WINDOWS.items() if address[0] >= start), "global")
            address = address - WINDOWS.get(space, 0)
        low, high = int(address.min()), int(address.max()) + size
        if np.bitwise_or.reduce(address, None) % size:
            raise Fault(f"an address is no multiple of {size}")
        if space in self._owners:
            memory, start, stop = self._spaces[space], 0, self._sizes[space]
            address = address + self._owners[space][threads] * _padded(stop)
        elif low >= _MODULES_OWN:
            memory, start, stop = self._own, _MODULES_OWN, _MODULES_OWN + self._own.size
            address = address - start
        else:
            memory, (start, stop) = self._heap.memory, self._heap.allocation_at(low)
            address = address - self._heap.base
        if low < start or high > stop:
            raise Fault(f"it reaches bytes {low - start} to {high - start} of {stop - start} in {space} memory")
        return memory.view(_cell(size)), address >> (size.bit_length() - 1)


def _cell(size):
    return np.complex128 if size == 16 else f"u{size}"


def _padded(size):
    return -(-size // 16) * 16
