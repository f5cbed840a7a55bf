"""From a rewritten graph to MLIR: fused ops become our dispatches, and the rest the torch dialect."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow, util
from iree.compiler.extras.fx_importer import TORCH_DTYPE_TO_MLIR_TYPE_ASM, FxImporter, GraphNodeImporter
from torch.fx import Graph, Node

from runner.errors import BuildError, summarize
from runner.graph.nodes import describe, shape, value
from runner.kernels import cpu
from runner.ops.fused import FusedOp
from runner.runtime.artifact import ENTRY_POINT, WEIGHTS_SCOPE
from runner.targets.cpu import VectorUnit


def lower(graph: Graph, unit: VectorUnit) -> str:
    """The module's text. It has no source locations, so that equal graphs compile to equal bytes."""
    ops = dict.fromkeys(node.target for node in graph.nodes if isinstance(node.target, FusedOp))
    kernels = {op: f"{op.__name__}_{number}" for number, op in enumerate(ops)}
    declarations = [cpu.generate(op, name, unit) for op, name in kernels.items()]
    declarations += [_declare_weight(node) for node in graph.nodes if node.op == "get_attr"]

    class Importer(_Importer):
        kernel_names = kernels

    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)  # Its pool would outlive the build in the user's process.
        module = ir.Module.parse("\n".join(declarations))
        # The importer's check of its configuration logs through the root logger, which would configure the host's.
        importer = FxImporter(module=module, config_check=False, graph_node_importer_cls=Importer)
        importer.import_stateless_graph(graph, func_name=ENTRY_POINT)
        return str(module)


def _tensor_type(node: Node) -> str:
    element = TORCH_DTYPE_TO_MLIR_TYPE_ASM[value(node).dtype].removeprefix("s").removeprefix("u")
    return f"tensor<{'x'.join([*map(str, shape(node)), element])}>"


def _declare_weight(node: Node) -> str:
    parameter = f'#flow.parameter.named<"{WEIGHTS_SCOPE}"::"{node.name}">'
    return f"util.global private @weight.{node.name} = {parameter} : {_tensor_type(node)}"


class _Importer(GraphNodeImporter):  # type: ignore[misc]
    kernel_names: dict[FusedOp, str]

    def import_nodes(self, nodes: Iterable[Node], **options: Any) -> None:
        nodes = list(nodes)
        super().import_nodes([node for node in nodes if node.op == "placeholder"], **options)
        for node in nodes:
            try:
                if node.op == "get_attr" or isinstance(node.target, FusedOp):
                    with ir.InsertionPoint(self._b):
                        self._import_own(node)
                elif node.op != "placeholder":
                    super().import_nodes([node], **options)
            except Exception as error:
                raise BuildError(f"IREE's importer cannot take {describe(node)}: {summarize(error)}") from error

    def _import_own(self, node: Node) -> None:
        result_type = ir.Type.parse(_tensor_type(node))
        if isinstance(node.target, FusedOp):
            name = self.kernel_names[node.target]
            operands = [self._as_builtin(source) for source in node.args if isinstance(source, Node)]
            entry_points = ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])])
            result = flow.DispatchOp([result_type], [], entry_points, operands, [], []).result
        else:
            result = util.GlobalLoadOp(result_type, f"weight.{node.name}").result
        converted = ir.Operation.create("torch_c.from_builtin_tensor", [self._cc.node_val_to_type(node)], [result])
        self.bind_node_value(node, converted.result)

    def _as_builtin(self, node: Node) -> Any:
        result_type = ir.Type.parse(_tensor_type(node))
        return ir.Operation.create("torch_c.to_builtin_tensor", [result_type], [self.resolve_node_value(node)]).result
