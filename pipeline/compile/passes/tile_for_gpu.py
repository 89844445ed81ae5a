"""Convolutions, matrix products and attention for a GPU."""

from dataclasses import replace

from ...graph import Node, ops
from ...graph.sizes import product
from ..kernels.gpu_attention import choose_attention_tile
from ..kernels.gpu_tiles import BlockTile, choose_block_tile
from ..machine import Machine
from ..storage import Order, channels_last, compact, copy, innermost, row_major
from . import expand_composites as expand
from .pack_weights import attention_order, batch_rank_of, conv_matrix, repeat_channels, weights_by_tap


def _split_product(
    op: str, node: Node, inputs: tuple[Node, Node], tile: BlockTile, order: Order, **attrs: object
) -> Node:
    """The splits are added by a reduction, in a fixed order, so results repeat from call to call."""
    attrs |= {"tile": tile, "order": (0, *(axis + 1 for axis in order))}
    parts = Node(op, inputs, (tile.splits, *node.shape), node.dtype, attrs)
    return ops.reshape(ops.reduce(parts, "add", [0]), node.shape)


def matmul(node: Node, machine: Machine) -> Node:
    a, b = node.inputs
    batch_rank = batch_rank_of(node)
    sizes = product(node.shape[:batch_rank]), product(node.shape[batch_rank:-1]), node.shape[-1], a.shape[-1]
    tile = choose_block_tile(machine, node.dtype, *sizes)
    b = b if innermost(b) == b.rank - 1 else copy(b)
    return _split_product("gpu_matmul", node, (a, b), tile, row_major(node.rank), batch_rank=batch_rank)


def conv(node: Node, machine: Machine) -> Node:
    x, kernel = node.inputs
    if kernel.shape[1] == 1 and node.attrs["groups"] > 1:
        return _depthwise(node)
    matrix, order = copy(conv_matrix(node)), channels_last(node.rank)
    groups, depth, outputs = matrix.shape
    tile = choose_block_tile(
        machine, node.dtype, groups, product((node.shape[0], *node.shape[2:])), outputs, depth
    )
    x = compact(x, order) if kernel.shape[1] % 4 == 0 else x
    return _split_product("gpu_conv", node, (x, matrix), tile, order, **node.attrs, taps=kernel.shape[2:])


def _depthwise(node: Node) -> Node:
    """A sum over windows, with a thread for each result."""
    taps, dimensions = node.inputs[1].shape[2:], node.rank - 2
    windows = ops.pad(
        compact(repeat_channels(node), channels_last(node.rank)), [(0, 0), (0, 0), *node.attrs["padding"]]
    )
    for axis, sizes in enumerate(zip(taps, node.attrs["strides"], node.attrs["dilations"], strict=True)):
        windows = ops.window(windows, 2 + axis, *sizes)
    weights = ops.permute(weights_by_tap(node), [dimensions, *range(dimensions)])
    products = ops.apply("mul", windows, ops.reshape(weights, [node.shape[1], *[1] * dimensions, *taps]))
    return ops.reshape(ops.reduce(products, "add", range(node.rank, products.rank)), node.shape)


def attention(node: Node, machine: Machine) -> Node:
    tile = choose_attention_tile(node, machine)
    if tile is None:
        return expand.attention(node)
    return replace(
        node, op="gpu_attention", attrs={**node.attrs, "tile": tile, "order": attention_order(node)}
    )
