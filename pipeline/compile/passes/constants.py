"""Which nodes have the same value in every call."""

from functools import cache

from ...graph import Node
from ...graph.ir import in_order
from ...graph.sizes import is_static


class Constants:
    """Answers `node in constants`, for new nodes too."""

    def __init__(self, nodes: list[Node]) -> None:
        self._is_constant = cache(self._find)
        for node in in_order(nodes):  # from the inputs on, so that no later question recurses far
            self._is_constant(node)

    def __contains__(self, node: Node) -> bool:
        return self._is_constant(node)

    def _find(self, node: Node) -> bool:
        padding = [amount for ends in node.attrs.get("padding", ()) for amount in ends]
        sizes = [*node.shape, node.attrs.get("start", 0), *padding]
        sources = [self._is_constant(source) for source in node.inputs]
        return node.op not in ("input", "size") and is_static(sizes) and all(sources)
