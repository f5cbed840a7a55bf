"""Emulates every instruction except the tensor cores'. Those that a GPU approximates are exact here."""

import functools
import operator

import numpy as np

from tests.gpu.mock.ptx import TYPES
from tests.gpu.mock.threads import WARP, WINDOWS

INSTRUCTIONS = {}


def instruction(*names):
    def register(function):
        INSTRUCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _divide(a, b):
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


_OF_ONE_TYPE = {
    "add": operator.add,
    "sub": operator.sub,
    "div": _divide,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "fma": lambda a, b, c: a.astype(float) * b.astype(float) + c.astype(float),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a.astype(float) ** -0.5,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_UNSIGNED_ORDERS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _sources(t, i):
    return [t.read(operand, i.types[0]) for operand in i.operands[1:]]


@instruction(*_OF_ONE_TYPE)
def compute(t, i):
    result = _OF_ONE_TYPE[i.name](*(sources := _sources(t, i)))
    t.write(i.operands[0], _rounded(result, sources[0].dtype, i))


def _rounded(exact, dtype, i):
    result = exact.astype(dtype, copy=False)
    if mode := i.has("rm", "rp", "rz"):
        towards = {"rm": -np.inf, "rp": np.inf, "rz": 0}[mode]
        is_beyond = {"rm": result > exact, "rp": result < exact, "rz": abs(result) > abs(exact)}[mode]
        result = np.where(is_beyond, np.nextafter(result, dtype.type(towards)), result)
    return np.nan_to_num(result).clip(0, 1) if i.has("sat") else result


@instruction("mul", "mad")
def multiply(t, i):
    a, b = (t.read(operand, i.types[0]) for operand in i.operands[1:3])
    kind, bits = i.types[0], 8 * a.itemsize
    if i.has("hi"):
        wide = object if bits == 64 else f"{a.dtype.kind}8"
        product = (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype)
    else:
        kind = f"{kind[0]}{2 * bits}" if i.has("wide") else kind
        product = a.astype(TYPES[kind].base, copy=False) * b
    t.write(i.operands[0], product + t.read(i.operands[3], kind) if i.name == "mad" else product)


@instruction("min", "max")
def extreme(t, i):
    function = getattr(np, f"{i.name}imum" if i.has("NaN") else f"f{i.name}")
    t.write(i.operands[0], functools.reduce(function, _sources(t, i)))


@instruction("shl", "shr")
def shift(t, i):
    """NumPy, like PTX, shifts everything out by an amount beyond the width."""
    a, amount = t.read(i.operands[1], i.types[0]), np.minimum(t.read(i.operands[2], "u32"), 64)
    t.write(i.operands[0], (np.left_shift if i.name == "shl" else np.right_shift)(a, amount.astype(a.dtype)))


@instruction("shf")
def funnel_shift(t, i):
    low, high, amount = (source.astype(np.uint64) for source in _sources(t, i))
    both, amount = high << 32 | low, amount % 32 if i.has("wrap") else np.minimum(amount, 32)
    t.write(i.operands[0], (both << amount >> 32 if i.has("l") else both >> amount).astype(np.uint32))


@instruction("bfe")
def extract_bits(t, i):
    a = t.read(i.operands[1], i.types[0])
    start, length = (t.read(operand, "u32").astype(a.dtype) for operand in i.operands[2:])
    rest = 8 * a.itemsize - length
    t.write(i.operands[0], a >> start << rest >> rest)


@instruction("bfi")
def insert_bits(t, i):
    field, a, start, length = _sources(t, i)
    mask = ((1 << length) - 1) << start
    t.write(i.operands[0], a & ~mask | field << start & mask)


@instruction("popc", "clz")
def count_bits(t, i):
    (a,) = _sources(t, i)
    if i.name == "clz":
        a = ~functools.reduce(lambda a, n: a | a >> n, (1, 2, 4, 8, 16, 32), a)
    t.write(i.operands[0], np.bitwise_count(a))


@instruction("prmt")
def permute_bytes(t, i):
    low, high, selector = (source.astype(np.uint64) for source in _sources(t, i))
    result = np.zeros(1, np.uint64)
    for n in range(4):
        byte = (high << 32 | low) >> 8 * (selector >> 4 * n & 7) & 255
        result = result | np.where(selector >> 4 * n & 8, (byte >> 7) * 255, byte) << 8 * n
    t.write(i.operands[0], result.astype(np.uint32))


@instruction("setp")
def compare(t, i):
    (a, b), order = (t.read(operand, i.types[0]) for operand in i.operands[1:3]), i.modifiers[0]
    is_unordered = (a != a) | (b != b)
    if order in ("nan", "num"):
        result = is_unordered == (order == "nan")
    else:
        result = getattr(operator, _UNSIGNED_ORDERS.get(order, order[:2]))(a, b)
        result = result | is_unordered if order.endswith("u") else result & ~is_unordered
    if logic := i.has("and", "or", "xor"):
        result = _OF_ONE_TYPE[logic](result, t.read(i.operands[3], "pred"))
    for register, column in zip(i.operands[0].split("|"), result.reshape(len(result), -1).T, strict=True):
        t.write(register, column)


@instruction("selp")
def select(t, i):
    target, yes, no, condition = i.operands
    t.write(target, np.where(t.read(condition, "pred"), t.read(yes, i.types[0]), t.read(no, i.types[0])))


@instruction("mov")
def move(t, i):
    (target, source), bits = i.operands, 8 * TYPES[i.types[0]].itemsize
    if isinstance(source, tuple):
        t.write(target, np.stack([t.each_of(part, f"b{bits // len(source)}") for part in source], 1))
    elif isinstance(target, tuple):
        parts = np.ascontiguousarray(t.read(source, f"b{bits}")).view(TYPES[f"b{bits // len(target)}"])
        for n, register in enumerate(target):
            t.write(register, parts[n :: len(target)].copy())
    else:
        t.write(target, t.read(source, i.types[0]))


@instruction("cvt")
def convert(t, i):
    """Of two sources, the first goes to the upper half."""
    dtype, sources = TYPES[i.types[0]].base, i.operands[:0:-1]
    value = np.stack([t.each_of(s, i.types[1]) for s in sources], 1) if sources[1:] else t.read(*sources, i.types[1])
    if whole := i.has(*_TO_WHOLE):
        value = _TO_WHOLE[whole](value)
        if dtype.kind in "iu":
            value = np.nan_to_num(value.astype(np.longdouble)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    t.write(i.operands[0], _rounded(value.clip(-448, 448) if i.has("satfinite") else value, dtype, i))


@instruction("cvta")
def convert_address(t, i):
    window = WINDOWS.get(_space(i), 0)
    t.write(i.operands[0], t.read(i.operands[1], "s64") + (-window if i.has("to") else window))


@instruction("ld")
def load(t, i):
    (targets, place), dtype = i.operands, TYPES[i.types[0]]
    if i.has("param"):
        t.write(targets, np.array([t.parameters[place[1:-1]]], np.uint64).view(dtype)[:1])
        return
    targets = targets if isinstance(targets, tuple) else (targets,)
    rows = t.load(_space(i), t.address(place), dtype.itemsize * len(targets)).view(dtype)
    for register, column in zip(targets, rows.T, strict=True):
        t.write(register, np.ascontiguousarray(column))


@instruction("st")
def store(t, i):
    place, sources = i.operands
    columns = [t.each_of(source, i.types[0]) for source in (sources if isinstance(sources, tuple) else [sources])]
    t.store(_space(i), t.address(place), np.stack(columns, 1))


def _space(i):
    return i.has("shared", "local", "global", "const")


@instruction("cp")
def copy_at_once(t, i):
    if i.operands[1:]:
        target, source, size, *given = i.operands
        size = int(size, 0)
        length = t.each_of(given[0], "u32") if given else np.full(t.count, size)
        rows = t.load("global", t.address(source), size, where=length > 0)
        t.store(
            "shared", t.address(target), rows if (length == size).all() else rows * (np.arange(size) < length[:, None])
        )


@instruction("shfl")
def shuffle(t, i):
    (target, *is_valid), lane = i.operands[0].split("|"), t.read("%laneid", "s32")
    value, other, limits = t.each_of(i.operands[1], "b32"), *(t.read(o, "s32") for o in i.operands[2:4])
    segment, other = limits >> 8 & 31, other & 31
    last = lane & segment | limits & 31 & ~segment
    sources = {"bfly": lane ^ other, "idx": lane & segment | other & ~segment, "down": lane + other, "up": lane - other}
    source = sources[i.has(*sources)]
    is_within = source >= last if i.has("up") else source <= last
    t.write(target, value[np.arange(t.count) // WARP * WARP + np.where(is_within, source, lane)])
    for register in is_valid:
        t.write(register, is_within)


@instruction("bar", "barrier", "fence", "griddepcontrol", "prefetch")
def nothing(t, i):
    """Every access is done at once, and the scheduler holds threads at a barrier."""
