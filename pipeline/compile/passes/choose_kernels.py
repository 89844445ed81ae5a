"""Replace each large operation by the kernels that suit its shape, its inputs' order and the machine."""

from dataclasses import replace

from ...graph import Graph, Node, ops
from ...graph.ir import in_order
from ..machine import Machine
from ..storage import ARGUMENTS, VIEWS, compact, copy, lies_in, long_axes, row_major
from . import expand_composites as expand
from . import pack_weights, tile_for_gpu
from .lay_out import Layouts
from .use_winograd import choose_winograd_sizes, winograd_conv

_CPU_LOWERINGS = {
    "matmul": pack_weights.matmul,
    "conv": pack_weights.conv,
    "attention": pack_weights.attention,
}
_GPU_LOWERINGS = {
    "matmul": tile_for_gpu.matmul,
    "conv": tile_for_gpu.conv,
    "attention": tile_for_gpu.attention,
}


def choose_kernels(graph: Graph, machine: Machine) -> Graph:
    layouts, winograd_sizes = Layouts(), choose_winograd_sizes(graph, machine)

    def settle(node: Node, winograd_size: int | None = None) -> Node:
        """Lower a node whose inputs are settled. What takes its place may need lowering in its turn."""
        lowered = winograd_conv(node, machine, winograd_size) if winograd_size else _lower(node, machine)
        if lowered is node:
            return layouts.lay_out(node)
        settled: dict[Node, Node] = {}
        for new in in_order([lowered], known=layouts.is_laid_out):
            settled[new] = settle(replace(new, inputs=tuple(settled.get(x, x) for x in new.inputs)))
        return settled.get(lowered, lowered)

    def as_result(node: Node) -> Node:
        has_own_memory = node.op not in ARGUMENTS | VIEWS and lies_in(node, row_major(node.rank))
        return node if has_own_memory else layouts.lay_out(copy(node))

    graph = graph.rewrite(lambda node, original: settle(node, winograd_sizes.get(original)))
    return replace(graph, outputs={name: as_result(node) for name, node in graph.outputs.items()})


def _lower(node: Node, machine: Machine) -> Node:
    kernels = _GPU_LOWERINGS if machine.gpu else _CPU_LOWERINGS
    match node.op:
        case "matmul" | "conv" | "conv_transpose" | "attention" if any(0 in x.shape for x in node.inputs):
            return ops.expand(ops.constant(0, node.dtype), node.shape)
        case "matmul" if node.shape[-1] == 1:
            return expand.matrix_times_vector(node)
        case "conv_transpose":
            return expand.conv_transpose(node)
        case op if op in kernels:
            return kernels[op](node, machine)
        case "dilate" if (source := compact(node.inputs[0], row_major(node.rank))) is not node.inputs[0]:
            return replace(node, inputs=(source,))
        case "softmax" if not _are_rows(node.inputs[0], {node.attrs["axis"]}):
            return expand.softmax(node)
        case "normalize" if not _are_rows(node.inputs[0], set(node.attrs["axes"])):
            return expand.normalize(node)
    return node


def _are_rows(x: Node, axes: set[int]) -> bool:
    """Whether the axes are just the innermost one."""
    return [axis for axis in sorted(axes) if x.shape[axis] != 1] == list(long_axes(x)[-1:]) != []
