"""Describes the GPU work of one call as plain data, which a program carries in one of its reflection attributes.

Each integer that may depend on an input's shape is a `Number`, which is an index into the results of `arithmetic`.
"""

from __future__ import annotations

import base64
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from runner.core.interface.sizes import towards_zero

ATTRIBUTE = "tankrun.commands.1"

Number: TypeAlias = int

# The names are MLIR's. An operation whose name ends in `ui` or begins with `u` reads its operands as unsigned.
OPERATIONS: Mapping[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "select": lambda condition, yes, no: yes if condition else no,
    "align": lambda size, multiple: -(-size // multiple) * multiple,
    "divsi": towards_zero,
    "remsi": lambda a, b: a - b * towards_zero(a, b),
    "remui": operator.mod,
    **dict.fromkeys(("floordivsi", "divui"), operator.floordiv),
    **dict.fromkeys(("ceildivsi", "ceildivui"), lambda a, b: -(-a // b)),
    **dict.fromkeys(("shrsi", "shrui"), operator.rshift),
    **dict.fromkeys(("minsi", "minui"), min),
    **dict.fromkeys(("maxsi", "maxui"), max),
    **dict.fromkeys(("index_cast", "index_castui", "extsi", "extui", "trunci"), int),
    "eq": operator.eq,
    "ne": operator.ne,
    **{sign + name: getattr(operator, name) for sign in "su" for name in ("lt", "le", "gt", "ge")},
}


class InputDimension(Struct, tag="Dimension", frozen=True):
    input: int
    axis: int


class Operation(Struct, tag=True, frozen=True):
    name: str
    operands: tuple[Number, ...]
    operand_bits: int
    bits: int


class DeviceBuffer(Struct, frozen=True):
    """Names a buffer on the GPU. The next call may reuse a scratch buffer, but the caller keeps the results."""

    kind: Literal["input", "weight", "scratch", "results"]
    which: int | str
    """This is an input's position, a weight's name, or else the `Number` that gives the size in bytes."""


class BufferOffset(Struct, array_like=True, frozen=True):
    buffer: int
    offset: Number


class CudaKernel(Struct, frozen=True):
    module: int
    name: str
    block: tuple[int, int, int]
    shared_bytes: int


class KernelLaunch(Struct, tag="Dispatch", frozen=True):
    places: tuple[BufferOffset, ...]
    kernel: int
    grid: tuple[Number, ...]
    constants: tuple[Number, ...]


class Copy(Struct, tag=True, frozen=True):
    places: tuple[BufferOffset, BufferOffset]
    """The source comes first, and then the destination."""
    size: Number


class Fill(Struct, tag=True, frozen=True):
    places: tuple[BufferOffset]
    size: Number
    pattern: Number
    bits: int


Command: TypeAlias = KernelLaunch | Copy | Fill


class ResultTensor(Struct, frozen=True):
    place: BufferOffset
    size: Number
    shape: tuple[Number, ...]


class Commands(Struct):
    modules: list[str] = []
    """Each module is stored as PTX text."""
    kernels: list[CudaKernel] = []
    arithmetic: list[int | InputDimension | Operation] = []
    conditions: dict[Number, str] = {}
    """IREE asserts that each of these numbers is not zero, and gives this message if it is."""
    buffers: list[DeviceBuffer] = []
    commands: list[Command] = []
    """Each command may start when the previous one has ended."""
    results: list[ResultTensor] = []

    def numbers(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        numbers: list[int] = []
        for step in self.arithmetic:
            if isinstance(step, Operation):
                numbers.append(_apply(step, [numbers[operand] for operand in step.operands]))
            else:
                numbers.append(shapes[step.input][step.axis] if isinstance(step, InputDimension) else step)
        for condition, message in self.conditions.items():
            if not numbers[condition]:
                raise RuntimeError(message)
        return numbers

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(msgspec.json.encode(self))).decode()

    @classmethod
    def decode(cls, text: str) -> Commands:
        return msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=cls)


def signed(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def _apply(step: Operation, operands: list[int]) -> int:
    if step.name.endswith("ui") or step.name.startswith("u"):
        operands = [operand % (1 << step.operand_bits) for operand in operands]
    return signed(OPERATIONS[step.name](*operands), step.bits)
