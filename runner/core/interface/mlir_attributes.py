"""Writes and reads the annotations in our MLIR, which let an artifact be profiled without the original model.

The PyTorch module that an op came from goes in a comment, because an attribute would stop equal ops being merged.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from runner.core.interface.sizes import evaluate, names_in

FLOPS_ATTRIBUTE = "tankrun.flops"
"""Each of our kernels has this attribute. It gives the FLOPs of one call as a formula of the call's dynamic sizes."""
FORMULA_ATTRIBUTE = "tankrun.formula"
"""A function that computes a size has its formula here. Its arguments are the formula's dimensions, sorted by name."""

_MODULE_COMMENT = re.compile(r'  // in ("(?:[^"\\]|\\.)*")$')
_ALIAS = re.compile(r'(#loc\d*) = loc\("(\w+)"\)')
_COMPUTE_OP = re.compile(r" = (?:flow\.dispatch|torch\.(?!constant|prim\.))[^\n]* loc\((#loc\d*)\)$")


def with_modules(text: str, located: str, modules: Mapping[str, str]) -> str:
    """Comments each op with its module. `located` is `text` with MLIR locations, which are the keys of `modules`."""
    by_alias = {alias: modules.get(name) for alias, name in _ALIAS.findall(located)}
    located_lines = (line for line in located.split("\n") if not line.startswith("#loc"))
    lines = []
    for line, located_line in zip(text.split("\n"), located_lines, strict=True):
        module = by_alias.get(found[1]) if (found := _COMPUTE_OP.search(located_line)) else None
        lines.append(f"{line}  // in {json.dumps(module)}" if module else line)
    return "\n".join(lines)


def split(line: str) -> tuple[str, str | None]:
    """Splits a line of MLIR into its code and the module that its comment names, if any."""
    found = _MODULE_COMMENT.search(line)
    return (line[: found.start()], json.loads(found[1])) if found else (line, None)


def over_workload(formula: str, dimensions: Sequence[str]) -> str:
    """Rewrites a formula to name a kernel's dimensions by position, as `size0`, `size1` and so on."""
    names = {name: f"size{dimensions.index(name)}" for name in dimensions}
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)


def at_workload(formula: str, workload: Sequence[int | None]) -> int | None:
    known = {f"size{position}": size for position, size in enumerate(workload) if size is not None}
    return int(evaluate(formula, known)) if names_in(formula) <= known.keys() else None
