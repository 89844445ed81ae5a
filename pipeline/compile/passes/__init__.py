"""The passes that take a converted graph to one that kernels can compute, in their order."""

from ...graph import Graph
from ..machine import Machine
from .choose_kernels import choose_kernels
from .collect_guards import collect_guards
from .fold_batch_norm import fold_batch_norm
from .simplify import simplify
from .transpose_early import transpose_early


def optimise(graph: Graph, machine: Machine) -> Graph:
    """`lift_weights` and `fuse` follow: their results are more than a graph."""
    graph = collect_guards(graph)
    graph = transpose_early(graph, machine)
    graph = simplify(graph)
    graph = fold_batch_norm(graph)
    return choose_kernels(graph, machine)
