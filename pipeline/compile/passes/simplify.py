"""Merge chains of views, and compute what the model repeats only once."""

from collections.abc import Collection, Hashable

from ...graph import Graph, Node, ops


def simplify(graph: Graph) -> Graph:
    return merge_repeats(graph.rewrite(lambda node, _: _merge_views(node)))


def merge_repeats(graph: Graph, *, but: Collection[str] = ()) -> Graph:
    """The operations in `but` stay apart, and do not keep what follows them from merging."""
    first: dict[Hashable, Node] = {}
    equal: dict[Node, Node] = {}

    def rule(node: Node, _: Node) -> Node:
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = node.op, tuple(equal[x] for x in node.inputs), node.shape, node.dtype, repr(node.attrs)
        equal[node] = first.setdefault(key, node)
        return node if node.op in but else equal[node]

    return graph.rewrite(rule)


def _merge_views(node: Node) -> Node:
    if node.op not in ("reshape", "permute") or node.inputs[0].op != node.op:
        return node
    inner = node.inputs[0]
    if node.op == "reshape":
        return ops.reshape(inner.inputs[0], node.shape)
    return ops.permute(inner.inputs[0], [inner.attrs["axes"][axis] for axis in node.attrs["axes"]])
