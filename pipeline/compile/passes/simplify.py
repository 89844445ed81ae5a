"""Merge chains of views, and compute what the model repeats only once."""

from collections.abc import Hashable

from ...graph import Graph, Node, ops


def simplify(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}

    def rule(node: Node, _: Node) -> Node:
        node = _merge_views(node)
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        return first.setdefault((node.op, node.inputs, node.shape, node.dtype, repr(node.attrs)), node)

    return graph.rewrite(rule)


def _merge_views(node: Node) -> Node:
    if node.op not in ("reshape", "permute") or node.inputs[0].op != node.op:
        return node
    inner = node.inputs[0]
    if node.op == "reshape":
        return ops.reshape(inner.inputs[0], node.shape)
    return ops.permute(inner.inputs[0], [inner.attrs["axes"][axis] for axis in node.attrs["axes"]])
