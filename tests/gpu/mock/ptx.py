"""Parses as much of PTX as Triton and IREE write."""

import functools
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

TYPES = {
    **{
        f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "tf32": np.dtype("f4"),
    "pred": np.dtype(bool),
}
TYPES |= {f"{name}x2": np.dtype((TYPES[name], 2)) for name in ("s16", "u16", "f16", "bf16", "e4m3")}

_ARRAY = r"\.(global|const|shared|local) \.align \d+ \.(\w+)\s+([\w$]+)\[(\d*)\](?: = \{(.*)\})?;"


@dataclass(frozen=True)
class Instruction:
    text: str
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str | tuple[str, ...], ...]
    """An operand that is a vector is a tuple."""

    @functools.cached_property
    def types(self):
        return [word for word in self.modifiers if word in TYPES]

    def has(self, *words):
        """Returns the first of these that the instruction has, or None."""
        return next((word for word in words if word in self.modifiers), None)


@dataclass(frozen=True)
class Array:
    space: str
    content: np.ndarray


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: list[str]
    directives: dict[str, list[int]]
    registers: dict[str, np.dtype]
    arrays: dict[str, Array]
    instructions: list[Instruction]
    labels: dict[str, int]


def read(module, name):
    module = re.sub(r"//.*", "", module)
    parameters, head, body = re.search(
        rf"\.entry {name}\(([^)]*)\)([^{{]*)\{{(.*?)^\}}\n(?=\s*(?:\.[ve]|\Z))", module, re.S | re.M
    ).groups()
    registers, instructions, labels = {}, [], {}
    for statement in body.split(";"):
        text = " ".join(statement.split()).lstrip("{} ")
        while label := re.match(r"([\w$]+): ?[{} ]*", text):
            labels[label[1]], text = len(instructions), text[label.end() :]
        if declared := re.fullmatch(r"\.reg ?\.(\w+) (.*)", text):
            dtype = TYPES["pred" if declared[1] == "pred" else f"b{8 * TYPES[declared[1]].itemsize}"]
            for prefix, count in re.findall(r"([\w%]+)(?:<(\d+)>)?", declared[2]):
                registers |= {f"{prefix}{n}": dtype for n in (range(int(count)) if count else [""])}
        elif text and not text.startswith("."):
            instructions.append(_instruction(text))
    directives = {key: [*map(int, sizes.split(","))] for key, sizes in re.findall(r"\.(\w+) ([\d, ]+)", head)}
    used = {*re.findall(r"[\w$]+", body)}
    arrays = {found[2]: _array(*found) for found in re.findall(_ARRAY, module) if found[2] in used}
    return Kernel(name, re.findall(r"\w+_param_\d+", parameters), directives, registers, arrays, instructions, labels)


@functools.cache
def literal(text, dtype):
    bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.removesuffix("U"), 0)
    if dtype.kind == "b":
        return np.array([bits != 0])
    return np.array([bits % 256**dtype.itemsize], f"u{dtype.itemsize}").view(dtype)


def _instruction(text):
    guard, words, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
    found = re.findall(r"\{[^}]*\}|[^,{]+", rest.replace(" ", ""))
    operands = (tuple(item[1:-1].split(",")) if item[0] == "{" else item for item in found)
    name, *modifiers = words.split(".")
    return Instruction(text, guard, name, tuple(modifiers), tuple(operands))


def _array(space, kind, _, count, values):
    content, numbers = np.zeros(int(count or 0), TYPES[kind]), [*map(int, re.findall(r"\d+", values))]
    content[: len(numbers)] = numbers
    return Array(space, content.view(np.uint8))
