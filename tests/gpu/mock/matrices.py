"""Emulates the tensor cores' instructions.

In an 8-row fragment of a matrix, lane 4 * g + t of a warp holds the t-th 32 bits of row g.
"""

import re

import numpy as np

from tests.gpu.mock.ptx import TYPES
from tests.gpu.mock.scalars import instruction
from tests.gpu.mock.threads import WARP

_WARPGROUP = 4 * WARP
_SWIZZLE_BYTES = (16, 128, 64, 32)
_UNIT = 16


@instruction("ldmatrix")
def load_fragments(t, i):
    """Each eight lanes give the addresses of one fragment's rows."""
    registers, place = i.operands
    rows = t.load("shared", t.address(place), _UNIT, where=t.read("%laneid", "u32") < 8 * len(registers))
    for register, fragment in zip(registers, _turned(i, rows).swapaxes(0, 1), strict=False):
        t.write(register, fragment.reshape(-1, 2))


@instruction("stmatrix")
def store_fragments(t, i):
    place, registers = i.operands
    words = np.stack([t.each_of(registers[n % len(registers)], "b32").reshape(-1, WARP) for n in range(4)], 1)
    gives_a_row = t.read("%laneid", "u32") < 8 * len(registers)
    t.active = gives_a_row if t.active is None else gives_a_row & t.active
    t.store("shared", t.address(place), _turned(i, words))


def _turned(i, data):
    fragments = data.view(np.uint16).reshape(-1, 4, 8, 8)
    return fragments.swapaxes(2, 3) if i.has("trans") else fragments


@instruction("mma")
def multiply_in_a_warp(t, i):
    (d, a, b, c), (result, left, right, addend) = i.operands, i.types
    product = _operand(t, a, left, 16) @ _operand(t, b, right, 8).swapaxes(1, 2)
    _write_sums(t, d, result, product + _sums(t, c, addend))


@instruction("wgmma")
def multiply_in_four_warps(t, i):
    if not i.has("mma_async"):
        return
    (d, a, b, adds, *flags), (result, left, right) = i.operands, i.types
    columns = int(re.fullmatch(r"m64n(\d+)k\d+", i.modifiers[3])[1])
    signs, turned = int(flags[0]) * int(flags[1]), [flag == "1" for flag in ("0", "0", *flags[2:])][-2:]
    rows = _operand(t, a, left, 16) if isinstance(a, tuple) else _in_shared(t, a, left, 64, turned[0])
    product = rows.reshape(t.count // _WARPGROUP, 64, -1) @ _in_shared(t, b, right, columns, turned[1]).swapaxes(1, 2)
    earlier = np.where(t.each_of(adds, "pred")[::WARP, None, None], _sums(t, d, result), 0)
    _write_sums(t, d, result, signs * product.reshape(earlier.shape) + earlier)


def _in_shared(t, descriptor, kind, rows, is_turned):
    """Returns the rows, each 32 bytes along K, that each warpgroup's descriptor stands for."""
    words, size = t.each_of(descriptor, "s64")[::_WARPGROUP], TYPES[kind].itemsize
    if t.active is not None:
        words = np.where(is_active := t.active[::_WARPGROUP], words, words[is_active.argmax()])
    start = (words & 0x3FFF)[:, None, None] * _UNIT
    leading, stride = ((int(words[0]) >> shift & 0x3FFF) * _UNIT for shift in (16, 32))
    width = _SWIZZLE_BYTES[int(words[0]) >> 62 & 3]
    # Eight lines of `width` bytes lie together. A line runs along K, or if turned, along the rows.
    lines, length = (32 // size, rows * size) if is_turned else (rows, 32)
    line, byte = np.ogrid[:lines, :length:_UNIT]
    if is_turned and width == _UNIT:
        leading, stride = stride, leading
    address = start + line // 8 * stride + line % 8 * width + byte // width * leading + byte % width
    address ^= (address >> 7 & width // _UNIT - 1) << 4
    matrix = _numbers(t.gather_shared(address, _UNIT, np.s_[::_WARPGROUP, None, None]), kind)
    return matrix.swapaxes(1, 2) if is_turned else matrix


def _operand(t, registers, kind, rows):
    """Returns each warp's matrix, from fragments that go down it and then across."""
    words = np.stack([t.each_of(register, "b32") for register in registers]).reshape(
        -1, rows // 8, t.count // WARP, 8, 4
    )
    return _numbers(words.transpose(2, 1, 3, 0, 4).reshape(t.count // WARP, rows, -1), kind)


def _numbers(data, kind):
    data = np.ascontiguousarray(data)
    return (data.view(np.int32) & -(2**13) if kind == "tf32" else data).view(TYPES[kind]).astype(np.float32)


def _sums(t, registers, kind):
    """Two registers of float32 stand in the place of one of float16."""
    if kind == "f16":
        return _operand(t, registers, kind, 16)
    values = np.stack([t.each_of(register, kind) for register in registers]).reshape(-1, 2, 2, t.count // WARP, 8, 4)
    return values.transpose(3, 1, 4, 0, 5, 2).reshape(t.count // WARP, 16, -1)


def _write_sums(t, registers, kind, sums):
    pairs = sums.astype(TYPES[kind]).reshape(t.count // WARP, 2, 8, -1, 4, 2)
    values = pairs.transpose(3, 1, 0, 2, 4, 5) if kind == "f16" else pairs.transpose(3, 1, 5, 0, 2, 4)
    for register, value in zip(registers, values.reshape(len(registers), t.count, -1), strict=True):
        t.write(register, value)
