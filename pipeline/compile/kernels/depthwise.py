"""Depthwise convolution: vectors of channels, and a run of pixels that share the inputs they overlap on."""

from contextlib import nullcontext
from math import ceil

from ...graph.sizes import ceil_div, product
from ..tir.control import loop, loops, when
from ..tir.index import Index, unflatten
from ..tir.memory import Variable
from ..tir.value import Value, literal, select
from . import arithmetic
from .conv import inside_padding, tap_position
from .group import Indices, Kernel
from .product import add_product
from .sweeps import block_start, each_vector, is_worth_threads

_LONGEST_RUN = 8


def depthwise_conv(kernel: Kernel) -> None:
    node, machine = kernel.node, kernel.machine
    batch, channels, *heights, width = node.shape
    least = max(int(machine.least(width)), 1)
    run = ceil(least / ceil(least / _LONGEST_RUN))
    tasks = (batch, *heights, ceil_div(width, run))
    parallel = is_worth_threads(machine, product((*node.shape, *node.attrs["taps"])))
    with loop(product(tasks), parallel=parallel) as task:
        image, *row, block = unflatten(task, tasks)
        first = block_start(block, run, width)
        lanes = machine.lanes(node.dtype)
        each_vector(
            machine, channels, lanes, lambda channel: _write_run(kernel, image, channel, row, first, run)
        )


def _write_run(kernel: Kernel, image: Index, channel: Index, row: Indices, first: Index, run: int) -> None:
    node = kernel.node
    x, weights = node.inputs
    *outer_taps, taps = node.attrs["taps"]
    stride, dilation, (before, after) = (node.attrs[key][-1] for key in ("strides", "dilations", "padding"))
    span = (run - 1) * stride + (taps - 1) * dilation + 1
    totals = [Variable(literal(0, node.dtype), channel.lanes) for _ in range(run)]

    def read(position: Indices, offset: int) -> Value:
        column = first * stride + offset - before
        if before <= offset < span - after:  # inside the input, wherever the run is
            return kernel.read(x, [image, channel, *position, column])
        value = kernel.read(x, [image, channel, *position, column.clamped(x.shape[-1])])
        return select(column.within(x.shape[-1]), value, 0)

    with loops(tuple(outer_taps)) as outer:
        position = tap_position(node, row, outer)
        inside = inside_padding(node, position)
        with when(arithmetic.every(inside)) if inside else nullcontext():
            row_weights = [kernel.read(weights, [*outer, Index.of(tap), channel]) for tap in range(taps)]
            uses = [
                (pixel * stride + tap * dilation, pixel, tap) for pixel in range(run) for tap in range(taps)
            ]
            values: dict[int, Value] = {}
            for offset, pixel, tap in sorted(uses):
                if offset not in values:
                    values[offset] = read(position, offset)
                totals[pixel].set(add_product(totals[pixel].get(), values[offset], row_weights[tap]))
    for pixel, total in enumerate(totals):
        kernel.write([image, channel, *row, first + pixel], total.get())
