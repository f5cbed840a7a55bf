"""Removes the rounding of activations from two of ONNX Runtime's ops, for the translation and the reference alike.

Both keep their quantized weights. ONNX Runtime also rounds their activations to 8 bits for speed, which we do not.
"""

from __future__ import annotations

from onnx import GraphProto, NodeProto, TensorProto, helper

from runner.errors import warn
from runner.frontend.onnx.schedule import subgraphs

_DOMAIN = "com.microsoft"


def apply(graph: GraphProto) -> bool:
    """Edits the graph, and tells whether that changed it."""
    is_changed = False
    for position, node in reversed([*enumerate(graph.node)]):
        is_changed |= any([apply(inner) for inner in subgraphs(node)])  # noqa: C419
        if (node.domain, node.op_type) == (_DOMAIN, "MatMulNBits"):
            for level in (item for item in node.attribute if item.name == "accuracy_level" and item.i > 1):
                level.i, is_changed = 1, True  # The level is only the least precision that the file accepts.
        elif (node.domain, node.op_type) == (_DOMAIN, "DynamicQuantizeLSTM"):
            warn(
                f"DynamicQuantizeLSTM `{node.name}` runs, and is verified, as an LSTM with the same weights. ONNX "
                "Runtime also rounds its state to 8 bits, so its results differ slightly."
            )
            for added in reversed(_as_lstm(node)):
                graph.node.insert(position, added)
            is_changed = True
    return is_changed


def _as_lstm(node: NodeProto) -> list[NodeProto]:
    """Turns the node into an LSTM, and returns the nodes that dequantize its weights and give them an LSTM's layout."""
    prefix, nodes = next(filter(None, node.output)), list[NodeProto]()

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{prefix}.weights{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return str(nodes[-1].output[0])

    def constant(*sizes: int) -> str:
        return add("Constant", value=helper.make_tensor("", TensorProto.INT64, [len(sizes)], sizes))

    for position, scale, zero_point in zip((1, 2), node.input[8::2], node.input[9::2], strict=True):
        codes = add("Cast", add("Transpose", node.input[position], perm=[0, 2, 1]), to=TensorProto.FLOAT)
        scales, zeros = (
            add("Reshape", x, constant(0, -1, 1)) for x in (scale, add("Cast", zero_point, to=TensorProto.FLOAT))
        )
        node.input[position] = add("Mul", add("Sub", codes, zeros), scales)
    del node.input[8:]
    node.op_type, node.domain = "LSTM", ""
    return nodes
