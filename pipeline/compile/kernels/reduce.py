"""Sums, products and extremes over axes. Pooling is one of these, over a view of windows."""

import itertools
from collections.abc import Callable
from functools import partial

from ...graph.sizes import Size, is_static, product
from ..machine import Machine
from ..storage import long_axes, order_of
from ..tir.control import loops
from ..tir.index import Index
from ..tir.memory import Variable
from ..tir.value import Value, fold_lanes
from . import arithmetic
from .group import Indices, Kernel, with_index
from .sweeps import each_element, each_vector_once, fitting_lanes

# Independent sums that hide the latency of an addition.
_VECTORS = 4
# A float32 sum of more terms than this, one after another, drifts from PyTorch's.
_LONGEST_FLOAT32_SUM = 4096
_MOST_UNROLLED = 9


def accumulator_dtype(machine: Machine, combine: str, dtype: str, terms: Size) -> str:
    is_long = dtype == "float32" and combine == "add" and machine.most(terms) > _LONGEST_FLOAT32_SUM
    return "float64" if is_long else dtype


def reduce_row(
    machine: Machine, combine: str, dtype: str, length: Size, element: Callable[[Index], Value]
) -> Value:
    """Combine the elements along an axis that lies side by side in memory. Each is asked for once."""
    lanes = fitting_lanes(machine, length, machine.lanes(dtype))
    wider = lanes * _VECTORS
    if isinstance(length, int) and length % wider == 0:
        lanes = wider
    wide = accumulator_dtype(machine, combine, dtype, length // lanes if isinstance(length, int) else length)
    operation = partial(arithmetic.apply, combine)
    totals = {count: Variable(arithmetic.identity(combine, wide), count) for count in (lanes, 1)}

    def visit(index: Index) -> None:
        total = totals[index.lanes]
        total.set(operation(total.get(), element(index).to(wide)))

    each_vector_once(length, lanes, visit)
    total = fold_lanes(totals[lanes].get(), operation)
    return (total if lanes == 1 else operation(total, totals[1].get())).to(dtype)


def reduce(kernel: Kernel) -> None:
    node, machine = kernel.node, kernel.machine
    source, combine = node.inputs[0], node.attrs["combine"]
    axes = [axis for axis in order_of(source) if axis in node.attrs["axes"]]
    work = product([kernel.cost, *(source.shape[axis] for axis in axes)])
    row_axis = axes.pop() if axes[-1] == long_axes(source)[-1] else None
    lengths = tuple(source.shape[axis] for axis in axes)
    wide = accumulator_dtype(machine, combine, node.dtype, product(lengths))

    def element(indices: Indices) -> Value:
        if row_axis is None:
            return kernel.read(source, indices)

        def along_row(index: Index) -> Value:
            return kernel.read(source, with_index(indices, row_axis, index))

        return reduce_row(machine, combine, node.dtype, source.shape[row_axis], along_row)

    def visit(indices: Indices) -> None:
        total = Variable(arithmetic.identity(combine, wide), max(index.lanes for index in indices))

        def add(position: Indices) -> None:
            inner = dict(zip(axes, position, strict=True))
            value = element([inner.get(axis, index) for axis, index in enumerate(indices)])
            total.set(arithmetic.apply(combine, total.get(), value.to(wide)))

        if row_axis is None and is_static(lengths) and product(lengths) <= _MOST_UNROLLED:
            for position in itertools.product(*map(range, lengths)):
                add([Index.of(index) for index in position])
        else:
            with loops(lengths) as counters:
                add(counters)
        kernel.write(indices, total.get().to(node.dtype))

    lanes = machine.lanes(node.dtype) * _VECTORS if row_axis is None and not machine.gpu else 1
    each_element(machine, node.shape, order_of(node), visit, lanes=lanes, work=work)
