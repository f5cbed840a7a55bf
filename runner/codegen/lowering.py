"""Lowers a rewritten graph to MLIR. Fused ops become dispatches of our kernels, and the rest becomes torch ops."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.dialects import flow, func, tensor, util
from iree.compiler.extras import fx_importer
from iree.compiler.extras.fx_importer import TORCH_DTYPE_TO_MLIR_TYPE_ASM, ContextCache, FxImporter, GraphNodeImporter
from torch.fx import Graph, Node

from runner.codegen.kernels import generation
from runner.codegen.kernels.executable import Executable
from runner.codegen.kernels.formulas import INDEX, Formulas
from runner.core.interface import mlir_attributes
from runner.core.interface.sizes import evaluate, names_in
from runner.core.schedules import SiteConfig, site_of
from runner.core.targets.target import Target
from runner.errors import BuildError, summarize
from runner.graph import edit
from runner.graph.evaluate import outputs_of
from runner.graph.nodes import ASSERTION, arguments, aten, describe, is_tensor, module_of, operand, shape, value
from runner.graph.ops.foreign import FOREIGN
from runner.graph.ops.fused import FusedOp
from runner.graph.passes.state import written_in_place
from runner.graph.sizes import Formula, Size, formulas_in, size_of, substituted
from runner.runtime.artifact import ENTRY_POINT, WEIGHTS_SCOPE

# The importer's tables lack some of torch's dtypes, and number the complex ones wrongly.
fx_importer.TORCH_DTYPE_TO_INT.update({torch.complex64: 9, torch.complex128: 10})
for _dtype, _bits, _code in ((torch.uint16, 16, 27), (torch.uint64, 64, 29)):
    fx_importer.TORCH_DTYPE_TO_MLIR_TYPE_ASM.setdefault(_dtype, f"ui{_bits}")
    fx_importer.TORCH_DTYPE_TO_MLIR_TYPE.setdefault(_dtype, functools.partial(ir.IntegerType.get_unsigned, _bits))
    fx_importer.TORCH_DTYPE_TO_INT.setdefault(_dtype, _code)


def lower(
    graphs: Graph | Mapping[str, Graph],
    target: Target,
    tuning: Sequence[SiteConfig] = (),
    *,
    gemm_dtype: str = "float32",
    named: bool = False,
) -> str:
    """Returns the MLIR text of one graph, or of several by their functions' names, whose nodes have distinct names.

    With `named`, an op's location is its node's name, and else a comment names its module.
    """
    functions = {ENTRY_POINT: graphs} if isinstance(graphs, Graph) else graphs
    nodes = [node for graph in functions.values() for node in graph.nodes]
    configs, default = {tuned.site: tuned.choice for tuned in tuning}, generation.keys_in(nodes, target, gemm_dtype)
    keys = {name: replace(key, config=configs.get(site_of(key.text), ())) for name, key in default.items()}
    kernels = generation.generate(generation.names_of(keys.values()), target)
    declarations = [kernel.text for kernel in kernels.values()]
    declarations += dict.fromkeys(_declare_weight(node) for node in nodes if node.op == "get_attr")

    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)  # Its pool would outlive the build in the user's process.
        module = ir.Module.parse("\n".join(declarations))
        for (key, kernel), declared in zip(kernels.items(), module.body.operations, strict=False):
            flops = mlir_attributes.over_workload(str(key.op.flops), kernel.dimensions)
            declared.attributes[mlir_attributes.FLOPS_ATTRIBUTE] = ir.StringAttr.get(flops)

        class Importer(_Importer):
            executables, body = {name: kernels[key] for name, key in keys.items()}, module.body

        # The importer's check of its configuration logs through the root logger, which would configure the host's.
        importer = FxImporter(module=module, config_check=False, graph_node_importer_cls=Importer)
        importer._cc.__class__ = _Types
        for name, graph in functions.items():
            importer.import_stateless_graph(_for_importer(graph), func_name=name)
        located: str = module.operation.get_asm(enable_debug_info=True)
        if named:
            return located
        modules = {node.name: module_of(node) for node in nodes if node.op == "call_function"}
        return mlir_attributes.with_modules(module.operation.get_asm(), located, modules)


def tensor_type(sizes: Sequence[Size], dtype: torch.dtype) -> str:
    element = TORCH_DTYPE_TO_MLIR_TYPE_ASM[dtype].removeprefix("s").removeprefix("u")
    return f"tensor<{'x'.join([*map(_spelled, sizes), element])}>"


def _formula() -> None:
    """Serves as the target of a node whose value is a formula, since the importer takes numbers only from nodes."""


def _for_importer(graph: Graph) -> Graph:
    """Returns a copy of the graph in which formulas are nodes, and state that is updated in place is no output."""
    graph = edit.copy(graph)
    graph.output_node().args = (tuple(node for node in outputs_of(graph) if node.target is not written_in_place),)

    @functools.cache
    def node_for(formula: Formula) -> Node:
        node = graph.call_function(_formula)
        node.meta["val"] = formula.symbolic
        return node

    for node in list(graph.nodes):
        if not _is_dynamic_reshape(node):
            with graph.inserting_before(node):
                node.args, node.kwargs = substituted((node.args, node.kwargs), node_for)
    return graph


def _is_dynamic_reshape(node: Node) -> bool:
    """Returns whether we lower this reshape ourselves. IREE gives the wrong shape when it merges two dynamic axes."""
    return node.target is aten.reshape.default and bool(formulas_in((shape(node), shape(operand(node)))))


def _tensor_type(node: Node) -> str:
    return tensor_type(shape(node), value(node).dtype)


def _index(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)


def _spelled(size: Size) -> str:
    return str(size) if isinstance(size, int) else "?"


def _declare_weight(node: Node) -> str:
    parameter = f'#flow.parameter.named<"{WEIGHTS_SCOPE}"::"{node.target}">'
    return f"util.global private @weight.{node.target} = {parameter} : {_tensor_type(node)}"


class _Types(ContextCache):  # type: ignore[misc]
    __slots__ = ()

    def format_asm_shape(self, sizes: torch.Size) -> str:
        """Spells a shape. A size that tracing later fixed is still a SymInt, which the importer would call dynamic."""
        return ",".join(_spelled(size_of(size)) for size in sizes)

    def get_node_location(self, node: Node) -> Any:
        return ir.Location.name(node.name, context=self._c)


class _Importer(GraphNodeImporter):  # type: ignore[misc]
    executables: Mapping[str, Executable]
    """This maps the name of each node that calls a kernel to that kernel's executable."""
    body: Any

    def import_nodes(self, nodes: Iterable[Node], **options: Any) -> None:
        nodes = list(nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        super().import_nodes(inputs, **options)
        self._sizes: dict[str, Any] = {}
        with ir.InsertionPoint(self._b):
            self._read_dimensions(inputs)
        for node in nodes:
            try:
                with ir.InsertionPoint(self._b), ir.Location.name(node.name):
                    if node.op != "placeholder" and not self._import_own(node):
                        super().import_nodes([node], **options)
            except Exception as error:
                raise BuildError(f"IREE's importer cannot take {describe(node)}: {summarize(error)}") from error

    def _import_own(self, node: Node) -> bool:
        if node.target is _formula:
            self.bind_node_value(node, self._as_torch_number(node.meta["val"]))
            return True
        if node.target is ASSERTION:  # Only a portable program still has one, and the importer would drop it.
            condition, message = self.resolve_node_value(operand(node)), ir.StringAttr.get(node.args[1])
            holds = ir.Operation.create("torch.aten.Bool.Tensor", [ir.Type.parse("!torch.bool")], [condition])
            ir.Operation.create("torch.runtime.assert", [], [holds.result], {"message": message})
            return True
        if node.target is written_in_place:
            # IREE writes into the caller's buffer wherever an op's result is tied to its operand, so the value only has
            # to be kept alive. Returning it would copy it, and `hal.tensor.alias` may not see that it is there already.
            written = self._as_builtin(operand(node))
            util.OptimizationBarrierOp([written.type], [written])
            return True
        if node.target is FOREIGN:
            self.bind_node_value(node, self._pasted(node))
            return True
        if node.op == "get_attr":
            result = util.GlobalLoadOp(ir.Type.parse(_tensor_type(node)), f"weight.{node.target}").result
        elif isinstance(node.target, FusedOp):
            result = self._dispatch(node, self.executables[node.name])
        elif _is_dynamic_reshape(node):
            source, result_type = self._as_builtin(operand(node)), ir.Type.parse(_tensor_type(node))
            before, after = self._dynamic_sizes([operand(node)]), self._dynamic_sizes([node])
            result = flow.TensorReshapeOp(result_type, source, before, after).result
        else:
            return False
        converted = ir.Operation.create("torch_c.from_builtin_tensor", [self._cc.node_val_to_type(node)], [result])
        self.bind_node_value(node, converted.result)
        return True

    def _pasted(self, node: Node) -> Any:
        """Moves the body of the node's own function to here, and returns the result that the node stands for."""

        def cast(source: Any, kind: Any) -> Any:
            return ir.Operation.create("torch.tensor_static_info_cast", [kind], [source]).result

        named = arguments(node)
        module = ir.Module.parse(named["mlir"])
        (block,) = module.body.operations[0].regions[0].blocks
        for parameter, source in zip(block.arguments, named["inputs"], strict=True):
            parameter.replace_all_uses_with(cast(self.resolve_node_value(source), parameter.type))
        *body, end = block.operations
        for op in body:
            self._b.append(op)
        return cast(end.operands[named["position"]], self._cc.node_val_to_type(node))

    def _dispatch(self, node: Node, executable: Executable) -> Any:
        sources = [source for source in node.args if isinstance(source, Node)]
        dimensions = [self._size(name) for name in executable.dimensions]
        constants = dimensions if executable.constants is None else map(self._as_constant, executable.constants)
        operands = [*constants, *map(self._as_builtin, sources)]
        tied = [_index(len(operands) - 1)] * node.target.is_in_place  # type: ignore[union-attr]
        return flow.DispatchOp(
            [ir.Type.parse(_tensor_type(node))],
            dimensions,
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([executable.name, executable.name])]),
            operands,
            self._dynamic_sizes(sources),
            self._dynamic_sizes([node]),
            tied_operands=ir.ArrayAttr.get(tied) if tied else None,
        ).result

    def _as_constant(self, formula: str) -> Any:
        return ir.Operation.create("arith.index_cast", [ir.Type.parse("i32")], [self._size(formula)]).result

    def _as_builtin(self, node: Node) -> Any:
        result_type = ir.Type.parse(_tensor_type(node))
        return ir.Operation.create("torch_c.to_builtin_tensor", [result_type], [self.resolve_node_value(node)]).result

    def _as_torch_number(self, symbolic: Any) -> Any:
        number = self._size(str(size_of(symbolic)))
        if isinstance(symbolic, torch.SymFloat):
            return ir.Operation.create("torch_c.from_f64", [ir.Type.parse("!torch.float")], [number]).result
        integer = ir.Operation.create("arith.index_cast", [ir.Type.parse("i64")], [number]).result
        return ir.Operation.create("torch_c.from_i64", [ir.Type.parse("!torch.int")], [integer]).result

    def _read_dimensions(self, inputs: Sequence[Node]) -> None:
        axes = [(size, node, axis) for node in inputs if is_tensor(node) for axis, size in enumerate(shape(node))]
        dynamic = [(size.text, node, axis) for size, node, axis in axes if isinstance(size, Formula)]
        for text, node, axis in sorted(dynamic, key=lambda item: not item[0].isidentifier()):
            for name in names_in(text) - self._sizes.keys():
                self._sizes[name] = tensor.DimOp(self._as_builtin(node), self._size(str(axis))).result
                if text != name:  # No input has this dimension itself, but one has a multiple of it.
                    offset, one = (evaluate(text, {name: size}) for size in (0, 1))
                    self._sizes[name] = self._call(f"({name} - {offset}) // {one - offset}")

    def _dynamic_sizes(self, nodes: Sequence[Node]) -> list[Any]:
        return [self._size(formula.text) for formula in formulas_in([shape(node) for node in nodes])]

    def _size(self, formula: str) -> Any:
        if formula not in self._sizes:
            self._sizes[formula] = self._call(formula)
        return self._sizes[formula]

    def _call(self, formula: str) -> Any:
        """Defines a function that computes the formula, and calls it."""
        code, symbol = Formulas(), f"size.{len(self.body.operations)}"
        result, kind = code.compute(formula)
        names = sorted(code.dimensions)
        head = f"func.func private @{symbol}({', '.join(f'%{name}: {INDEX}' for name in names)}) -> {kind}"
        head += f' attributes {{{mlir_attributes.FORMULA_ATTRIBUTE} = "{formula}"}}'
        function = ir.Operation.parse("\n".join([f"{head} {{", *code.lines, f"return {result} : {kind}", "}"]))
        self.body.append(function)
        return func.CallOp([ir.Type.parse(kind)], symbol, [self._sizes[name] for name in names]).result
