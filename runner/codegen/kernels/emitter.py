"""Writes a kernel as MLIR text, through Python code that reads like the kernel's loop nest.

Sizes and offsets are Python ints wherever they are known, so what is static is folded here.
A dynamic size is a formula, which the kernel computes once, from the dimensions that it is passed.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import torch

from runner.codegen.kernels.executable import Executable
from runner.codegen.kernels.formulas import Formulas
from runner.codegen.kernels.values import Buffer, Condition, Index, Offset, R, Register, Vector, unravel
from runner.core.schedules import Knobs
from runner.graph.sizes import Formula, Size, product

ELEMENTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

SCRATCH_LIMIT = 32 * 1024
"""A task may use this many floats of scratch memory. IREE gives a worker as much as its L2 cache holds."""

WORKERS = "__workers"
"""In a grid's formulas, this name stands for the number of threads that the device has when the program is loaded."""

_WORKERS_QUERY = (
    "%first = arith.constant 0 : index",
    "%device = hal.devices.get %first : !hal.device",
    '%known, %count = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i64 = 1 : i64',
    f"%{WORKERS} = arith.index_cast %count : i64 to index",
)


class Kernel:
    """Builds one dispatch. Its buffers must be bound in the order of the op's operands, with the result last."""

    def __init__(self, lanes: int, knobs: Knobs | None = None, dtypes: Sequence[torch.dtype] = ()) -> None:
        """`dtypes` are those of the buffers, in order. Without them, floats are float32."""
        self.lanes, self.knobs, self.dtypes = lanes, knobs or Knobs(), dtypes
        self.vector_type = f"vector<{lanes}xf32>"
        self.mask_type = f"vector<{lanes}xi1>"
        self.grid: tuple[Size | str, Size | str] = (1, 1)
        self._formulas = Formulas()
        self._bindings = 0
        self._scratch = 0
        self._ids = itertools.count()
        self._constants: dict[str, str] = {}
        self._lines: list[str] = []
        self._indent = 0

    # Memory and tasks

    def bind(self, size: Size, element: str | None = None) -> Buffer:
        element = element or (ELEMENTS[self.dtypes[self._bindings]] if self.dtypes else "f32")
        return Buffer(self, *self.next_binding(size, element), element)

    def next_binding(self, size: Size, element: str) -> tuple[str, str]:
        """Returns the name and the type of the dispatch's next buffer."""
        memref = f"memref<{size if isinstance(size, int) else '?'}x{element}>"
        sized = memref if isinstance(size, int) else f"{memref}{{{self.index(size)}}}"
        name = self.op(f"stream.binding.subspan %binding{self._bindings}[{self.index(0)}] : !stream.binding -> {sized}")
        self._bindings += 1
        return name, memref

    def scratch(self, size: int) -> Buffer:
        """Allocates memory that is private to the worker. Its contents are undefined when a task starts."""
        self._scratch += size
        assert self._scratch <= SCRATCH_LIMIT
        memref = f"memref<{size}xf32, #iree_codegen.workgroup_local>"
        return Buffer(self, self.op(f"memref.alloc() alignment = 64 : {memref}"), memref)

    def tasks(self, *counts: Size) -> list[Offset]:
        """Makes the dispatch a grid of parallel tasks, and returns this task's coordinates in it."""
        self.grid = (product(counts), 1)
        return unravel(self.in_grid("id", 0), counts)

    def in_grid(self, what: Literal["id", "count"], axis: int) -> Index:
        return Index(self, self.op(f"stream.dispatch.workgroup.{what}[{axis}] : index"))

    # Control flow

    @contextmanager
    def loop(self, start: Offset, stop: Offset, step: int = 1, carry: list[R] | None = None) -> Iterator[Offset]:
        """Emits a counted loop. The body may assign to the items of `carry`, which afterwards hold the last values."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield start
            return
        counter, results = Index(self, self._name()), self._name()
        head = f"scf.for {counter} = {self.index(start)} to {self.index(stop)} step {self.index(step)}"
        if carry:
            initial = list(carry)
            carry[:] = [replace(item, name=self._name()) for item in carry]
            pairs = ", ".join(f"{name} = {value}" for name, value in zip(carry, initial, strict=True))
            head = f"{results}:{len(carry)} = {head} iter_args({pairs}) -> ({self._types(carry)})"
        with self._region(head):
            yield counter
            self._yield(carry or [])
        if carry:
            carry[:] = [replace(item, name=f"{results}#{n}") for n, item in enumerate(carry)]

    def branch(
        self,
        condition: Condition | bool,
        then: Callable[[], list[R] | None],
        otherwise: Callable[[], list[R] | None] = lambda: None,
    ) -> list[R]:
        """Emits an if and its else, and returns the vectors of whichever body runs."""
        if isinstance(condition, bool):
            return (then if condition else otherwise)() or []
        head = len(self._lines)
        for opening, body in ((f"scf.if {condition}", then), ("else", otherwise)):
            with self._region(opening):
                self._yield(vectors := body() or [])
        results = self._name()
        if vectors:
            signature = f"{results}:{len(vectors)} = scf.if {condition} -> ({self._types(vectors)})"
            self._lines[head] = self._lines[head].replace(f"scf.if {condition}", signature)
        return [replace(item, name=f"{results}#{n}") for n, item in enumerate(vectors)]

    # Integers

    def index(self, value: Offset) -> str:
        if isinstance(value, Formula):
            return self._formulas.compute(value.text)[0]
        return self.constant(str(value), "index") if isinstance(value, int) else value.name

    def less(self, a: Offset, b: Offset) -> Condition | bool:
        if isinstance(a, int) and isinstance(b, int):
            return a < b
        return Condition(self, self.op(f"arith.cmpi slt, {self.index(a)}, {self.index(b)} : index"))

    def pick(self, condition: Condition | bool, a: Offset, b: Offset) -> Offset:
        if isinstance(condition, bool):
            return a if condition else b
        return Index(self, self.op(f"arith.select {condition}, {self.index(a)}, {self.index(b)} : index"))

    def min(self, a: Offset, b: Offset) -> Offset:
        return self.pick(self.less(a, b), a, b)

    def max(self, a: Offset, b: Offset) -> Offset:
        return self.pick(self.less(a, b), b, a)

    # Vectors

    def vector(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        bits = ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value  # A value beyond float32 becomes an infinity.
        return Vector(self, self.constant(f"dense<0x{bits:08X}>", self.vector_type))

    def to_float(self, number: Offset) -> Vector:
        """Returns a vector with this integer in every lane."""
        integer = self.op(f"arith.index_cast {self.index(number)} : index to i32")
        return self.splat(self.op(f"arith.sitofp {integer} : i32 to f32"))

    def literal(self, values: Sequence[float]) -> Vector:
        """Returns a vector with one of these values in each lane."""
        return Vector(self, self.constant(f"dense<[{', '.join(f'{x:.9e}' for x in values)}]>", self.vector_type))

    def fma(self, a: Vector | float, b: Vector | float, c: Vector | float) -> Vector:
        """Returns a * b + c, which is one instruction where the processor has FMA, and else two."""
        return self.vector_op(f"vector.fma {self.vector(a)}, {self.vector(b)}, {self.vector(c)}")

    def where_less(self, a: Vector | float, b: Vector | float, yes: Vector | float, no: Vector | float) -> Vector:
        """Returns `yes` in the lanes where a < b, and else `no`. A NaN on either side selects `no`."""
        return self.where(self.op(f"arith.cmpf olt, {self.vector(a)}, {self.vector(b)} : {self.vector_type}"), yes, no)

    def where(self, mask: str, yes: Vector | float, no: Vector | float) -> Vector:
        choice = f"arith.select {mask}, {self.vector(yes)}, {self.vector(no)} : {self.mask_type}, {self.vector_type}"
        return Vector(self, self.op(choice))

    def first_lanes(self, count: Offset) -> str:
        """Returns a mask of the first `count` lanes. The count may be below one or above the number of lanes."""
        return self.op(f"vector.create_mask {self.index(count)} : {self.mask_type}")

    def sum_lanes(self, vector: Vector) -> Vector:
        return self.fold_lanes(vector, Vector.__add__)

    def fold_lanes(self, vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Combines all the lanes, and returns the result in every lane."""
        for level in range(self.lanes.bit_length() - 1):
            vector = combine(vector, self.shuffle(vector, vector, [lane ^ (1 << level) for lane in range(self.lanes)]))
        return vector

    def transpose(self, rows: Sequence[R]) -> Sequence[R]:
        """Transposes a square of vectors, by repeatedly interleaving the first half of them with the second."""
        half = self.lanes // 2
        interleavings = [[start + n // 2 + n % 2 * self.lanes for n in range(self.lanes)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [self.shuffle(rows[n], rows[half + n], lanes) for n in range(half) for lanes in interleavings]
        return rows

    def shuffle(self, a: R, b: R, lanes: list[int]) -> R:
        """Returns the given lanes of two vectors. The lanes of `b` are numbered after those of `a`."""
        return replace(a, name=self.op(f"vector.shuffle {a}, {b} {lanes} : {a.type}, {b.type}"))

    def splat(self, scalar: str) -> Vector:
        return Vector(self, self.op(f"vector.broadcast {scalar} : f32 to {self.vector_type}"))

    def widen(self, name: str, element: str) -> Vector:
        if element == "f32":
            return Vector(self, name)
        return Vector(self, self.op(f"arith.extf {name} : vector<{self.lanes}x{element}> to {self.vector_type}"))

    def narrow(self, vector: Vector, element: str) -> str:
        if element == "f32":
            return vector.name
        # IREE would expand `arith.truncf` into integer arithmetic, even where one instruction does it.
        return self.op(f"llvm.fptrunc {vector} : {self.vector_type} to vector<{self.lanes}x{element}>")

    def shift_bits(self, vector: Vector, places: int) -> Vector:
        """Shifts each lane's bit pattern to the left."""
        integers = f"vector<{self.lanes}xi32>"
        bits = self.op(f"arith.bitcast {vector} : {self.vector_type} to {integers}")
        shifted = self.op(f"arith.shli {bits}, {self.constant(f'dense<{places}>', integers)} : {integers}")
        return Vector(self, self.op(f"arith.bitcast {shifted} : {integers} to {self.vector_type}"))

    def exp(self, x: Vector) -> Vector | None:
        """Returns the hardware's own exponential, or None if it has none. See `functions.exp`."""
        return None

    def vector_op(self, text: str) -> Vector:
        return Vector(self, self.op(f"{text} : {self.vector_type}"))

    # Registers of any type. `like` gives the result's type.

    def bitcast(self, register: Register, like: R) -> R:
        return replace(like, name=self.op(f"llvm.bitcast {register} : {register.type} to {like.type}"))

    def intrinsic(self, name: str, like: R, *operands: Register) -> R:
        call = f'llvm.call_intrinsic "llvm.{name}"({", ".join(map(str, operands))})'
        return replace(like, name=self.op(f"{call} : ({self._types(operands)}) -> {like.type}"))

    def pinned(self, register: R) -> R:
        """Hides a value's origin from LLVM, which may reorder a tile's arithmetic until it needs too many registers."""
        call = f'llvm.inline_asm has_side_effects "", "=v,0" {register}'
        return replace(register, name=self.op(f"{call} : ({register.type}) -> {register.type}"))

    def in_place(self, instruction: str, acc: R, *operands: Register) -> R:
        """Emits an x86 instruction that updates the register `$0`. The operands are `$2` and up."""
        call = f'llvm.inline_asm "{instruction}", "=v,0{",v" * len(operands)}" {acc}, {", ".join(map(str, operands))}'
        return replace(acc, name=self.op(f"{call} : ({self._types([acc, *operands])}) -> {acc.type}"))

    def assembly(self, text: str, *numbers: Offset, clobbers: Sequence[str] = ()) -> None:
        """Emits instructions that may read and write memory. They find the numbers in the registers `$0` and up."""
        operands = [self.op(f"arith.index_cast {self.index(number)} : index to i64") for number in numbers]
        constraints = ",".join([*"r" * len(operands), *(f"~{{{name}}}" for name in (*clobbers, "memory"))])
        call = f'llvm.inline_asm has_side_effects "{text}", "{constraints}" {", ".join(operands)}'
        self.line(f"{call} : ({', '.join(['i64'] * len(operands))}) -> ()")

    # Text

    def constant(self, literal: str, type_name: str) -> str:
        return self._constants.setdefault(f"{literal} : {type_name}", f"%c{len(self._constants)}")

    def op(self, text: str) -> str:
        self.line(f"{(name := self._name())} = {text}")
        return name

    def line(self, text: str) -> None:
        self._lines.append("  " * self._indent + text)

    @property
    def translation(self) -> str:
        """Returns the function's translation info. `no_pipeline` has IREE lower the kernel as it is written."""
        return "pipeline = #iree_codegen.no_pipeline"

    def executable(self, name: str) -> Executable:
        grid = Formulas()
        counts = ", ".join(grid.compute(str(count))[0] for count in (*self.grid, 1))
        dimensions = tuple(sorted((grid.dimensions | self._formulas.dimensions) - {WORKERS}))
        workload = [f"%{dimension}: index" for dimension in dimensions]
        bindings = ", ".join([*workload, *(f"%binding{n}: !stream.binding" for n in range(self._bindings))])
        constants = [f"{symbol} = arith.constant {text}" for text, symbol in self._constants.items()]
        count = "\n".join(f"    {line}" for line in [*_WORKERS_QUERY * (WORKERS in grid.dimensions), *grid.lines])
        body = "\n".join(f"      {line}" for line in [*constants, *self._formulas.lines, *self._lines])
        text = f"""stream.executable private @{name} {{
  stream.executable.export public @{name} workgroups({", ".join(workload)}) -> (index, index, index) {{
{count}
    stream.return {counts} : index, index, index
  }}
  builtin.module {{
    func.func @{name}({bindings})
        attributes {{translation_info = #iree_codegen.translation_info<{self.translation}>}} {{
{body}
      return
    }}
  }}
}}
"""
        return Executable(name, text, dimensions)

    def _name(self) -> str:
        return f"%v{next(self._ids)}"

    def _types(self, vectors: Sequence[Register]) -> str:
        return ", ".join(vector.type for vector in vectors)

    def _yield(self, vectors: Sequence[Register]) -> None:
        if vectors:
            self.line(f"scf.yield {', '.join(map(str, vectors))} : {self._types(vectors)}")

    @contextmanager
    def _region(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self._indent += 1
        yield
        self._indent -= 1
        self.line("}")
