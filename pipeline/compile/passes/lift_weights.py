"""Take all that is computed from weights alone out of the model, to be done once when it loads."""

from dataclasses import replace

from ...graph import Graph, Node, ops
from ..storage import VIEWS, copy, order_of
from .constants import Constants


def lift_weights(graph: Graph) -> tuple[Graph, list[Node]]:
    """The graph with more inputs, and for each of them the weight, or the node, that gives it."""
    constants = Constants(graph.nodes())
    literals: set[Node] = set()  # cheaper to compute in place than to load
    parameters: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        if original not in constants or node.op in VIEWS | {"constant"}:
            is_literal = original in constants and literals.issuperset(original.inputs)
        elif node.op in ops.ELEMENTWISE and literals.issuperset(original.inputs):
            is_literal = True
        else:
            parameter = Node("input", (), node.shape, node.dtype, {"order": order_of(node)}, node.origin)
            parameters[parameter] = original
            return parameter
        if is_literal:
            literals.add(original)
        return node

    lifted = graph.rewrite(rule)
    used = [node for node in lifted.nodes() if node in parameters]
    outputs = {name: copy(node) if node in parameters else node for name, node in lifted.outputs.items()}
    return replace(lifted, inputs=(*graph.inputs, *used), outputs=outputs), [
        parameters[node] for node in used
    ]
