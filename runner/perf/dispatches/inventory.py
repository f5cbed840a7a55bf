"""Lists a program's dispatches as the compiler forms them, with their shapes and costs at the sizes of one call.

It works from the MLIR that an artifact keeps, so a cache hit and a bundle serve as well as a fresh build.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree.compiler import ir

from runner.builder.diagnosis.listing import TraceableMlir
from runner.codegen import iree_compile
from runner.core.interface import mlir_attributes
from runner.perf.dispatches import costs, operations
from runner.runtime.artifact import ENTRY_POINT, MLIR, Artifact

Shapes = Sequence[Sequence[int]]

# A pattern matches the name of one of our kernels, or IREE's summary of a dispatch's heaviest op. The first wins.
_CATEGORIES = {
    "attention": "attention",
    "convolution": "conv|depthwise|winograd",
    "matmul": "linear|integer_product|matmul|matvec|vecmat|mmt4d|dot",
    "normalization": "norm",
    "softmax": "softmax",
    "pooling": "pool",
    "reduction": "reduction|^(sum|maximum|minimum)|scan|argmax|arg_compare",
    "sort": "sort|topk",
    "indexing": "gather|scatter",
    "copy": "transpose|interleave|pack|encod|memcpy|copy|pad",
    "elementwise": "elementwise|generic|broadcast|fill",
}


@dataclass(frozen=True)
class DispatchSite:
    """Describes one place in the program that calls a kernel."""

    module: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cost: costs.Cost


@dataclass(frozen=True)
class DispatchKernel:
    name: str
    """IREE's profiler reports the kernel under this name, which is that of its function."""
    executable: str
    is_ours: bool
    sites: list[DispatchSite]

    @property
    def category(self) -> str:
        category = category_of(self.name)
        return "indexing" if category == "elementwise" and self.sites[0].cost.gathers else category


@dataclass(frozen=True)
class DispatchInventory:
    kernels: list[DispatchKernel]
    """The kernels are in the order of their first calls. Those that run only when the model loads are left out."""
    mlir: str
    """This is the program at IREE's flow stage, where dispatches have been formed, with the sizes as constants."""


def category_of(name: str) -> str:
    summary = re.sub(r"^\w+?_dispatch_\d+_", "", name)
    return next((category for category, pattern in _CATEGORIES.items() if re.search(pattern, summary)), "other")


def take(artifact: Artifact, shapes: Shapes, timeout_s: float, entry: str = ENTRY_POINT) -> DispatchInventory:
    artifact.require_function(entry)
    listing = TraceableMlir.of_text(artifact.path(MLIR).read_text("utf-8"))
    flags = [*iree_compile.with_absolute_paths(artifact.description.compiler_flags), "--compile-to=flow"]
    flags += ["--mlir-print-debuginfo", "--mlir-print-op-generic"]
    with tempfile.TemporaryDirectory() as folder, ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        output = Path(folder, MLIR)
        iree_compile.compile_module(listing.mlir, flags, output, timeout_s)
        module = ir.Module.parse(output.read_text("utf-8"))
        symbols = ir.SymbolTable(module.operation)
        _fix_sizes(symbols[entry].operation, shapes)

        kernels: dict[str, DispatchKernel] = {}
        functions = [op for op in module.body.operations if op.operation.name == "util.func"]
        for function in functions if entry == ENTRY_POINT else [symbols[entry]]:
            for dispatch in operations.within(function.operation, "flow.dispatch"):
                executable, name = ir.SymbolRefAttr(dispatch.attributes["entry_points"][0]).value
                definition = symbols[executable].operation
                is_ours = definition.name != "flow.executable"
                kernel = kernels.setdefault(name, DispatchKernel(name, executable, is_ours, []))
                kernel.sites.append(_site(dispatch, definition, listing))
        return DispatchInventory(list(kernels.values()), module.operation.get_asm(print_generic_op_form=True))


def _fix_sizes(function: Any, shapes: Shapes) -> None:
    arguments = list(function.regions[0].blocks[0].arguments)
    queries = [op for op in operations.within(function, "hal.buffer_view.dim") if op.operands[0] in arguments]
    sizes = {op.result: shapes[arguments.index(op.operands[0])][op.attributes["index"].value] for op in queries}
    if sizes:
        operations.specialize(function, sizes)


def _site(dispatch: Any, executable: Any, listing: TraceableMlir) -> DispatchSite:
    workload, count, sizes_in, _ = dispatch.attributes["operandSegmentSizes"]
    operands = list(dispatch.operands)[workload:]
    arguments = operands[:count]
    inputs = operations.tensors(arguments, operands[count : count + sizes_in])
    outputs = operations.tensors(dispatch.results, operands[count + sizes_in :])
    if executable.name == "flow.executable":
        cost = costs.of_executable(executable, [operations.constant(argument) for argument in arguments])
    else:
        flops = None
        if mlir_attributes.FLOPS_ATTRIBUTE in executable.attributes:
            sizes = [operations.constant(size) for size in list(dispatch.operands)[:workload]]
            flops = mlir_attributes.at_workload(executable.attributes[mlir_attributes.FLOPS_ATTRIBUTE].value, sizes)
        cost = costs.Cost(flops, costs.total(tensor.bytes for tensor in (*inputs, *outputs)))
    origin = listing.origin_at(str(dispatch.location))
    return DispatchSite(origin.module if origin else None, tuple(map(str, inputs)), tuple(map(str, outputs)), cost)
