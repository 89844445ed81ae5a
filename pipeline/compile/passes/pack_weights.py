"""Convolutions and matrix products for a CPU: channels last, with weights packed for a register tile."""

from ...graph import Node, ops
from ...graph.sizes import ceil_div, is_static, product
from ..kernels.tiles import Tile, choose_tile
from ..machine import Machine
from ..storage import channels_last, compact, copy, row_major

# With fewer channels than this, choosing a row or zeros at each tap costs more than padding the input.
_FEW_CHANNELS = 16
_MOST_UNROLLED_TAPS = 32


def panels(matrix: Node, tile: Tile) -> Node:
    """[…, K, N] as […, N / columns, K, columns], which a tile reads from start to end."""
    *batch, depth, columns = matrix.shape
    count = ceil_div(columns, tile.columns)
    padded = ops.pad(matrix, [*[(0, 0)] * (matrix.rank - 1), (0, count * tile.columns - columns)])
    split = ops.reshape(padded, [*batch, depth, count, tile.columns])
    return copy(ops.permute(split, [*range(len(batch)), len(batch) + 1, len(batch), len(batch) + 2]))


def pack_matmul(node: Node, machine: Machine) -> Node:
    a, b = node.inputs
    # The axes along which b is the same all count as rows.
    shared = next((n for n, size in enumerate(reversed(b.shape[:-2])) if size != 1), node.rank - 2)
    batch_rank = node.rank - 2 - shared
    tile = choose_tile(machine, node.dtype, product(node.shape[batch_rank:-1]), node.shape[-1], a.shape[-1])
    attrs = {"tile": tile, "batch_rank": batch_rank, "order": row_major(node.rank)}
    return Node("packed_matmul", (a, panels(b, tile)), node.shape, node.dtype, attrs)


def pack_conv(node: Node, machine: Machine) -> Node:
    x, kernel = node.inputs
    outputs, inputs, *taps = kernel.shape
    groups, padding, order = node.attrs["groups"], node.attrs["padding"], channels_last(node.rank)
    attrs = {**node.attrs, "taps": tuple(taps), "order": order}
    amounts = [amount for ends in padding for amount in ends]
    if inputs == 1 and groups > 1 and taps[-1] <= _MOST_UNROLLED_TAPS and is_static(amounts):
        return _pack_depthwise(node, attrs)

    if any(amounts) and inputs < _FEW_CHANNELS:
        x, amounts = ops.pad(x, [(0, 0), (0, 0), *padding]), []
        attrs["padding"] = ((0, 0),) * len(taps)
    zeros = [copy(ops.expand(ops.constant(0, x.dtype), [inputs]))] if any(amounts) else []
    if inputs >= _FEW_CHANNELS:
        x = compact(x, order)

    depth, pixels = inputs * product(taps), product((node.shape[0], *node.shape[2:]))
    tile = choose_tile(
        machine,
        node.dtype,
        pixels,
        outputs // groups,
        depth,
        scattered_rows=node.shape[2:] != x.shape[2:] or bool(zeros),
    )
    by_group = ops.reshape(kernel, [groups, outputs // groups, inputs, *taps])
    matrix = ops.reshape(
        ops.permute(by_group, [0, *range(3, by_group.rank), 2, 1]), [groups, depth, outputs // groups]
    )
    return Node(
        "packed_conv", (x, panels(matrix, tile), *zeros), node.shape, node.dtype, attrs | {"tile": tile}
    )


def _pack_depthwise(node: Node, attrs: dict[str, object]) -> Node:
    x, kernel = node.inputs
    batch, channels, *space = x.shape
    outputs, _, *taps = kernel.shape
    if outputs != channels:
        repeated = ops.expand(
            ops.reshape(x, [batch, channels, 1, *space]), [batch, channels, outputs // channels, *space]
        )
        x = ops.reshape(repeated, [batch, outputs, *space])
    by_tap = copy(ops.permute(ops.reshape(kernel, [outputs, *taps]), [*range(1, len(taps) + 1), 0]))
    return Node("depthwise_conv", (compact(x, channels_last(x.rank)), by_tap), node.shape, node.dtype, attrs)
