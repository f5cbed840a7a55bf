"""Finds the line of the user's model that a graph node came from."""

from __future__ import annotations

import re
import sysconfig
from pathlib import Path

import torch
from torch.fx import Node

from runner.builder.diagnosis.listing import TraceableMlir
from runner.builder.unit import RewrittenUnit
from runner.codegen.lowering import lower
from runner.core.targets.target import Target
from runner.core.toolchain import PACKAGE_FOLDER
from runner.graph.nodes import module_of
from runner.graph.ops.fused import FusedOp
from runner.runtime.verify.results import OpOrigin

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)(?:\n    (.*))?')
_TORCH = Path(torch.__file__).parent


def origin_of(node: Node) -> OpOrigin:
    op = node.target.__name__ if isinstance(node.target, FusedOp) else str(node.target)
    module = module_of(node) or None
    frames = [frame for frame in _FRAME.finditer(node.meta.get("stack_trace") or "") if not frame[1].startswith("<")]
    # The outermost frames are the tracer's, and the innermost PyTorch's. A model made of torch.nn alone has no others.
    users = [frame for frame in frames if not _is_library(Path(frame[1]))]
    layers = [frame for frame in frames if frame[3] == "forward" and Path(frame[1]).is_relative_to(_TORCH / "nn")]
    if not users and not layers:
        return OpOrigin(op, module)
    file, line, _, code = (users or layers)[-1].groups()
    return OpOrigin(op, module, file, int(line), code)


def listing_of(rewritten: RewrittenUnit, target: Target) -> TraceableMlir:
    if not rewritten.graphs:
        return TraceableMlir.of_text(rewritten.lower(target))
    nodes = {node.name: node for node in rewritten.nodes if node.op == "call_function"}

    def origin_at(location: str) -> OpOrigin | None:
        """Returns the last of the ops at a location, since a fused dispatch gives that op's result."""
        named = [nodes[name] for name in re.findall(r'"(\w+)"', location) if name in nodes]
        return origin_of(max(named)) if named else None

    return TraceableMlir(lower(rewritten.graphs, target, gemm_dtype=rewritten.gemm_dtype, named=True), origin_at)


def _is_library(file: Path) -> bool:
    is_standard = file.parent == Path(sysconfig.get_path("stdlib"))
    return is_standard or file.is_relative_to(_TORCH) or file.is_relative_to(PACKAGE_FOLDER)
