"""The graph that conversion makes and compilation takes: a few exactly specified tensor operations."""

from .ir import Graph, Guard, Node, Origin, originating_from
from .sizes import Shape, Size

__all__ = ["Graph", "Guard", "Node", "Origin", "Shape", "Size", "originating_from"]
