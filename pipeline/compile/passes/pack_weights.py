"""Convolution, matmul and attention for a CPU: channels last, with weights packed for a register tile."""

from dataclasses import replace

from ...graph import Node, ops
from ...graph.sizes import ceil_div, is_static, product
from ..kernels.tiles import Tile, choose_tile, most_vectors
from ..machine import Machine
from ..storage import Order, channels_last, compact, copy, order_of, row_major
from . import expand_composites as expand

# With fewer channels than this, choosing a row or zeros at each tap costs more than padding the input.
_FEW_CHANNELS = 16
_MOST_UNROLLED_TAPS = 32
# A tile's scores lie on the stack.
_MOST_KEYS = 16384


def panels(matrix: Node, tile: Tile) -> Node:
    """[…, K, N] as […, N / columns, K, columns], which a tile reads from start to end."""
    *batch, depth, columns = matrix.shape
    count = ceil_div(columns, tile.columns)
    padded = ops.pad(matrix, [*[(0, 0)] * (matrix.rank - 1), (0, count * tile.columns - columns)])
    split = ops.reshape(padded, [*batch, depth, count, tile.columns])
    return copy(ops.permute(split, [*range(len(batch)), len(batch) + 1, len(batch), len(batch) + 2]))


def batch_rank_of(matmul: Node) -> int:
    """How many leading axes are a batch. The axes after them, where b is the same, all count as rows."""
    batch_sizes = matmul.inputs[1].shape[:-2]
    shared = next((n for n, size in enumerate(reversed(batch_sizes)) if size != 1), matmul.rank - 2)
    return matmul.rank - 2 - shared


def matmul(node: Node, machine: Machine) -> Node:
    (a, b), batch_rank = node.inputs, batch_rank_of(node)
    tile = choose_tile(machine, node.dtype, product(node.shape[batch_rank:-1]), node.shape[-1], a.shape[-1])
    attrs = {"tile": tile, "batch_rank": batch_rank, "order": row_major(node.rank)}
    return Node("packed_matmul", (a, panels(b, tile)), node.shape, node.dtype, attrs)


def conv_matrix(conv: Node) -> Node:
    """The weights as [groups, taps and inputs, outputs]."""
    kernel, groups = conv.inputs[1], conv.attrs["groups"]
    by_group = ops.reshape(kernel, [groups, kernel.shape[0] // groups, *kernel.shape[1:]])
    by_tap = ops.permute(by_group, [0, *range(3, by_group.rank), 2, 1])
    return ops.reshape(by_tap, [groups, product(kernel.shape[1:]), kernel.shape[0] // groups])


def weights_by_tap(depthwise: Node) -> Node:
    outputs, _, *taps = depthwise.inputs[1].shape
    return copy(
        ops.permute(ops.reshape(depthwise.inputs[1], [outputs, *taps]), [*range(1, len(taps) + 1), 0])
    )


def repeat_channels(depthwise: Node) -> Node:
    """The input, with a channel for each of the result's."""
    x, outputs = depthwise.inputs[0], depthwise.shape[1]
    batch, channels, *space = x.shape
    if outputs == channels:
        return x
    repeated = ops.expand(
        ops.reshape(x, [batch, channels, 1, *space]), [batch, channels, outputs // channels, *space]
    )
    return ops.reshape(repeated, [batch, outputs, *space])


def conv(node: Node, machine: Machine) -> Node:
    x, kernel = node.inputs
    _, inputs, *taps = kernel.shape
    padding, order = node.attrs["padding"], channels_last(node.rank)
    attrs = {**node.attrs, "taps": tuple(taps), "order": order}
    amounts = sum(padding, ())
    if inputs == 1 and node.attrs["groups"] > 1 and taps[-1] <= _MOST_UNROLLED_TAPS and is_static(amounts):
        operands = compact(repeat_channels(node), order), weights_by_tap(node)
        return Node("depthwise_conv", operands, node.shape, node.dtype, attrs)

    zeros = []
    if inputs < _FEW_CHANNELS:
        x, attrs["padding"] = ops.pad(x, [(0, 0), (0, 0), *padding]), ((0, 0),) * len(taps)
    else:
        x = compact(x, order)
        zeros = [copy(ops.expand(ops.constant(0, x.dtype), [inputs]))] if any(amounts) else []

    matrix, pixels = conv_matrix(node), product((node.shape[0], *node.shape[2:]))
    scattered = node.shape[2:] != x.shape[2:] or bool(zeros)
    tile = choose_tile(
        machine, node.dtype, pixels, matrix.shape[2], matrix.shape[1], scattered_rows=scattered
    )
    return Node(
        "packed_conv", (x, panels(matrix, tile), *zeros), node.shape, node.dtype, attrs | {"tile": tile}
    )


def attention_order(node: Node) -> Order:
    """The queries' order, so that heads which were split for free are joined for free."""
    last = node.rank - 1
    return (*(axis for axis in order_of(node.inputs[0]) if axis != last), last)


def attention(node: Node, machine: Machine) -> Node:
    query, key, value, *bias = node.inputs
    length, width = value.shape[-2:]
    if machine.most(length) > _MOST_KEYS or not isinstance(width, int):
        return expand.attention(node)
    value_tile = choose_tile(machine, node.dtype, query.shape[-2], width, 1)
    lanes = machine.lanes(node.dtype)
    vectors = min(most_vectors(machine, node.dtype, value_tile.rows), 4)
    # The fewest panels, and then the least padding.
    needed = ceil_div(machine.typical(length), lanes)
    key_tile = replace(value_tile, vectors=ceil_div(needed, ceil_div(needed, vectors)), lanes=lanes)
    inputs = (query, panels(expand.transposed(key), key_tile), panels(value, value_tile), *bias)
    attrs = {**node.attrs, "tiles": (key_tile, value_tile), "order": attention_order(node)}
    return Node("packed_attention", inputs, node.shape, node.dtype, attrs)
