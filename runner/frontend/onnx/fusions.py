"""Joins the runs of ONNX nodes that translate better as one. The joined ops are in a domain of our own."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnx import NodeProto, TensorProto, helper

OWN_DOMAIN = "tankrun"

_PAIRS = {
    ("MatMul", "Add"): "MatMulAdd",  # Sibling linear layers can merge only once each has its bias.
    ("ScaledMatMulInteger", "Add"): "ScaledMatMulInteger",
    ("ReduceSum", "Log"): "ReduceSumLog",  # This keeps the result's accuracy.
}
_SCALED_INPUTS = 6


def fused(nodes: Sequence[NodeProto], read_once: Collection[str]) -> list[NodeProto]:
    """Returns the nodes with the last of each run replaced. The others of that run are then unused."""
    producers: dict[str, NodeProto] = {}

    def only_source(name: str) -> NodeProto | None:
        producer = producers.get(name) if name in read_once else None
        return producer if producer and producer.domain in ("", OWN_DOMAIN) else None

    def pair(node: NodeProto, first: NodeProto, others: Sequence[str]) -> NodeProto | None:
        op_type = _PAIRS.get((first.op_type, node.op_type))
        return _joined(op_type, first, others, node) if op_type and len(first.input) <= _SCALED_INPUTS else None

    def scaled_product(node: NodeProto, cast: NodeProto, others: Sequence[str]) -> NodeProto | None:
        """Matches what dynamic quantization writes: integer sums, times the input's scale and the weight's."""
        if (cast.op_type, node.op_type) != ("Cast", "Mul") or helper.get_node_attr_value(
            cast, "to"
        ) != TensorProto.FLOAT:
            return None
        product, scales = only_source(cast.input[0]), producers.get(others[0])
        if not product or product.op_type not in ("MatMulInteger", "ConvInteger") or not scales:
            return None
        quantizer = producers.get(product.input[0])
        if scales.op_type != "Mul" or not quantizer or quantizer.op_type != "DynamicQuantizeLinear":
            return None
        if quantizer.output[1] not in scales.input:
            return None
        ordered = sorted(scales.input, key=lambda name: name != quantizer.output[1])
        return _joined(f"Scaled{product.op_type}", product, [*[""] * (4 - len(product.input)), *ordered], node)

    def fuse(node: NodeProto) -> NodeProto:
        for position, name in () if node.domain or node.attribute else enumerate(node.input):
            others = [*node.input[:position], *node.input[position + 1 :]]
            if (first := only_source(name)) and (
                own := pair(node, first, others) or scaled_product(node, first, others)
            ):
                return own
        return node

    results = []
    for node in nodes:
        results.append(result := fuse(node))
        producers |= dict.fromkeys(node.output, result)
    return results


def _joined(op_type: str, first: NodeProto, others: Sequence[str], last: NodeProto) -> NodeProto:
    node = helper.make_node(op_type, [*first.input, *others], last.output, first.name, domain=OWN_DOMAIN)
    node.attribute.extend(first.attribute)
    return node
