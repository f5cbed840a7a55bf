"""Extends the emitter for a GPU. The code is that of one thread, in a workgroup of threads that share some memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Buffer, Condition, Index, Offset, Vector, ceil_div, unravel
from runner.core.schedules import Knobs
from runner.graph.sizes import Size, larger, product

LANES = 4
THREADS = 128

_MAX_GROUPS = 65535  # Vulkan guarantees this many workgroups along each axis of the grid.
_STORAGE = "strided<[1], offset: ?>, #hal.descriptor_type<storage_buffer>"


class Shader(Kernel):
    def __init__(self, knobs: Knobs | None = None, *, is_aligned: bool) -> None:
        super().__init__(LANES, knobs)
        self.is_aligned, self.threads = is_aligned, THREADS

    def bind(self, size: Size, element: str | None = None) -> Storage:
        element = element or "f32"
        # IREE can lower a binding only if its type has an offset exactly when the binding does, which it decides later.
        # An offset that it cannot fold away makes sure that the binding always has one.
        zero = self.op(f"util.optimization_barrier {self.index(0)} : index")
        subspan, views = f"stream.binding.subspan %binding{self._bindings}[{zero}] : !stream.binding", []
        for item, count in ((element, size), (f"vector<{LANES}x{element}>", size // LANES)):
            memref = f"memref<?x{item}, {_STORAGE}>"
            views.append(Buffer(self, self.op(f"{subspan} -> {memref}{{{self.index(count)}}}"), memref, element))
        self._bindings += 1
        return Storage(self, views[0].name, views[0].type, element, vectors=views[1])

    def shared(self, vectors: int) -> Shared:
        memref = f"memref<{vectors}x{self.vector_type}, #gpu.address_space<workgroup>>"
        return Shared(self, self.op(f"memref.alloc() : {memref}"), memref)

    def workgroups(self, *counts: Size, threads: int = THREADS) -> tuple[list[Offset], Index]:
        """Makes the dispatch a grid of workgroups. Returns this workgroup's coordinates and this thread's index."""
        total, self.threads = product(counts), threads
        down = larger(1, ceil_div(total, _MAX_GROUPS))
        self.grid = (across := ceil_div(total, down), down)
        x, y = (self.in_grid("id", axis) for axis in (0, 1))
        # The few that are left over repeat the last one's work, since all of a group must reach its barriers.
        position = x if down == 1 else self.min(y * across + x, total - 1)
        return unravel(position, counts), Index(self, self.op("gpu.thread_id x"))

    def tasks(self, *counts: Size) -> list[Offset]:
        """Gives each thread one task, and returns its coordinates. Threads that are left over repeat the last task."""
        total = product(counts)
        (group,), thread = self.workgroups(ceil_div(total, THREADS))
        return unravel(self.min(group * THREADS + thread, total - 1), counts)

    def barrier(self) -> None:
        self.line("gpu.barrier")

    def lanes_from(self, start: Offset, stop: int) -> Offset:
        """Returns the `count` for a vector at `start` in a row of `stop` elements. It is LANES if rows are aligned."""
        if self.is_aligned and stop % LANES == 0:
            return LANES
        return Index(self, self.index(self.min(stop - start, LANES)))

    def choose(self, condition: Condition | bool, yes: Vector | float, no: Vector | float) -> Vector:
        if isinstance(condition, bool):
            return self.vector(yes if condition else no)
        return self.vector_op(f"arith.select {condition}, {self.vector(yes)}, {self.vector(no)}")

    def both(self, a: Condition | bool, b: Condition | bool) -> Condition | bool:
        if isinstance(a, bool) or isinstance(b, bool):
            return a and b if isinstance(a, bool) else b and a
        return Condition(self, self.op(f"arith.andi {a}, {b} : i1"))

    def first_lanes(self, count: Offset) -> str:
        tests = [self.op(f"arith.cmpi slt, {self.index(n)}, {self.index(count)} : index") for n in range(LANES)]
        return self.op(f"vector.from_elements {', '.join(tests)} : {self.mask_type}")

    def lane(self, vector: Vector, number: int) -> str:
        return self.op(f"vector.extract {vector}[{number}] : f32 from {self.vector_type}")

    def exp(self, x: Vector) -> Vector:
        """Uses the GPU's own exp. Its compiler may reassociate sums, which would break the CPU version's rounding."""
        return self.where_less(x, -87.0, 0.0, self.vector_op(f"math.exp {x}"))

    @property
    def translation(self) -> str:
        return f"{super().translation} workgroup_size = [{self.threads}, 1, 1]"


@dataclass(frozen=True, kw_only=True)
class Storage(Buffer):
    """Addresses a storage buffer. An access of all LANES is one instruction, and needs an offset that LANES divides."""

    vectors: Buffer

    def load(self, offset: Offset, count: Offset | None = None) -> Vector:
        """Loads a vector, in which the lanes past `count` repeat the last one that exists."""
        k = self.kernel
        if count is not None and count != LANES:
            return self.gather([offset + k.min(lane, count - 1) for lane in range(LANES)])
        return k.widen(self.stored(offset), self.element)

    def stored(self, offset: Offset) -> str:
        """Loads a whole vector in the type that it is stored in."""
        return self.vectors._element(offset // LANES)

    def gather(self, offsets: Sequence[Offset]) -> Vector:
        k, elements = self.kernel, ", ".join(map(self._element, offsets))
        return k.widen(k.op(f"vector.from_elements {elements} : vector<{LANES}x{self.element}>"), self.element)

    def store(self, offset: Offset, vector: Vector, count: Offset | None = None) -> None:
        if count is None or count == LANES:
            self.kernel.line(f"memref.store {vector}, {self.vectors._at(offset // LANES)} : {self.vectors.type}")
        else:
            self.scatter([offset + lane for lane in range(LANES)], vector, count)

    def scatter(self, offsets: Sequence[Offset], vector: Vector, count: Offset) -> None:
        k = self.kernel
        assert isinstance(k, Shader)
        for lane, offset in enumerate(offsets):
            text = f"memref.store {k.lane(vector, lane)}, {self._at(offset)} : {self.type}"
            k.branch(k.less(lane, count), lambda text=text: k.line(text))  # type: ignore[misc]


@dataclass(frozen=True)
class Shared:
    """Holds vectors in a workgroup's shared memory. A barrier must separate one thread's write from another's read."""

    kernel: Shader
    name: str
    type: str

    def __getitem__(self, position: Offset) -> Vector:
        k = self.kernel
        return Vector(k, k.op(f"memref.load {self.name}[{k.index(position)}] : {self.type}"))

    def __setitem__(self, position: Offset, vector: Vector) -> None:
        self.kernel.line(f"memref.store {vector}, {self.name}[{self.kernel.index(position)}] : {self.type}")


def reduce_group(k: Shader, thread: Index, own: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combines all threads' vectors and returns the result to each, in two steps of about sqrt(threads) terms."""
    width = 1 << (k.threads.bit_length() // 2)
    for first, count, stride in ((thread // width * width, width, 1), (thread % width, k.threads // width, width)):
        shared = k.shared(k.threads)
        shared[thread] = own
        k.barrier()
        own = shared[first]
        for n in range(1, count):
            own = combine(own, shared[first + n * stride])
    return own
