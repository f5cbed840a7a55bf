"""What our MLIR tells a reader beyond the program, so that an artifact can be profiled without its original.

An op's module is a comment, because an attribute would keep equal ops from being merged.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from runner.core.interface.sizes import evaluate, names_in

FLOPS_ATTRIBUTE = "tankrun.flops"
"""On each of our executables: the arithmetic in one call, as a formula of its workload."""
FORMULA_ATTRIBUTE = "tankrun.formula"
"""On a function that computes a size. Its arguments are the formula's dimensions, in the order of their names."""

_REMARK = re.compile(r'  // in ("(?:[^"\\]|\\.)*")$')
_ALIAS = re.compile(r'(#loc\d*) = loc\("(\w+)"\)')
_COMPUTING = re.compile(r" = (?:flow\.dispatch|torch\.(?!constant|prim\.))[^\n]* loc\((#loc\d*)\)$")


def with_modules(text: str, located: str, modules: Mapping[str, str]) -> str:
    """`located` is the same text with locations, whose names are the keys of `modules`."""
    by_alias = {alias: modules.get(name) for alias, name in _ALIAS.findall(located)}
    twins = (line for line in located.split("\n") if not line.startswith("#loc"))
    lines = []
    for line, twin in zip(text.split("\n"), twins, strict=True):
        module = by_alias.get(found[1]) if (found := _COMPUTING.search(twin)) else None
        lines.append(f"{line}  // in {json.dumps(module)}" if module else line)
    return "\n".join(lines)


def split(line: str) -> tuple[str, str | None]:
    """A line's code, and its module."""
    found = _REMARK.search(line)
    return (line[: found.start()], json.loads(found[1])) if found else (line, None)


def over_workload(formula: str, dimensions: Sequence[str]) -> str:
    """Names each of a kernel's dimensions by its position."""
    return re.sub(
        r"\w+", lambda word: f"size{dimensions.index(word[0])}" if word[0] in dimensions else word[0], formula
    )


def at_workload(formula: str, workload: Sequence[int | None]) -> int | None:
    known = {f"size{position}": size for position, size in enumerate(workload) if size is not None}
    return int(evaluate(formula, known)) if names_in(formula) <= known.keys() else None
