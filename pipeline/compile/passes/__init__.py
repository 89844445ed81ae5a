"""The passes that take a converted graph to one that kernels can compute, in their order."""

from ...graph import Graph, ops
from ..machine import Machine
from .choose_kernels import choose_kernels
from .collect_guards import collect_guards
from .fold_batch_norm import fold_batch_norm
from .simplify import merge_repeats, simplify
from .transpose_early import transpose_early


def optimise(graph: Graph, machine: Machine) -> Graph:
    """`lift_weights` and `fuse` follow: their results are more than a graph."""
    graph = collect_guards(graph)
    graph = transpose_early(graph, machine)
    graph = simplify(graph)
    graph = fold_batch_norm(graph)
    graph = choose_kernels(graph, machine)
    # Each use of a shared weight has packed it again. Merged elementwise work would have to be stored.
    return merge_repeats(graph, but=ops.ELEMENTWISE)
