"""A group of fused nodes, and how its kernel reads and writes their elements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...graph import Node, ops
from ...graph.sizes import Shape
from ..machine import Machine
from ..storage import VIEWS, in_memory_order, matching_axes, order_of
from ..tir.body import once
from ..tir.index import Index, flatten, size_value, unflatten
from ..tir.memory import Memory
from ..tir.value import Value, select
from . import arithmetic, casts

Indices = Sequence[Index]

# Roughly, in instructions.
_COSTS = {**dict.fromkeys(ops.FLOAT_FUNCTIONS, 20), "pow": 20, "atan2": 20, "gather": 8, "cast": 4, "div": 4}


@dataclass(frozen=True)
class Group:
    root: Node  # the one node that is stored
    anchor: Node | None  # the one whose family writes the loops
    members: tuple[Node, ...]
    operands: tuple[Node, ...]  # the stored nodes that the members read

    def key(self) -> str:
        """Equal for groups that one kernel can serve."""
        number = {node: index for index, node in enumerate((*self.operands, *self.members))}
        operands = [(node.shape, node.dtype, order_of(node)) for node in self.operands]
        members = [(n.op, n.shape, n.dtype, n.attrs, [number[x] for x in n.inputs]) for n in self.members]
        return repr((operands, members))


class Kernel:
    """A group's kernel while it is being written."""

    def __init__(self, group: Group, machine: Machine, memories: Mapping[Node, Memory]) -> None:
        self.group, self.machine, self._memories = group, machine, memories
        self.node = group.anchor or group.root
        self.output = memories[group.root]
        self._result: Value | None = None

    def read(self, node: Node, indices: Indices) -> Value:
        if node is self.group.anchor:
            assert self._result is not None
            return self._result
        return once((node, *indices), lambda: self._compute(node, indices))

    def write(self, indices: Indices, result: Value) -> None:
        """Take the anchor's result at these indices through the fused nodes, and store the root's."""
        self._result = result
        for view in self._views_after_anchor:
            indices = _indices_after(view, indices)
        self.store(indices, self.read(self.group.root, indices))

    def store(self, indices: Indices, value: Value) -> None:
        self.output[offset_of(self.group.root, indices)] = value

    def address(self, node: Node, indices: Indices) -> tuple[Memory, Index]:
        """Where an element of an operand, or of a view of one, lies."""
        while node not in self.group.operands:
            node, indices = node.inputs[0], _indices_before(node, indices)
        return self._memories[node], offset_of(node, indices)

    @cached_property
    def cost(self) -> int:
        """The work for each element, apart from the anchor's own."""
        return sum(
            _COSTS.get(node.op, 1) for node in self.group.members if node.op not in VIEWS | {"constant"}
        )

    @cached_property
    def _views_after_anchor(self) -> list[Node]:
        views: dict[Node, list[Node]] = {self.node: []}
        for node in self.group.members:
            for source in views.keys() & node.inputs:
                views[node] = [*views[source], node] if node.op in VIEWS else views[source]
        return views[self.group.root]

    def _compute(self, node: Node, indices: Indices) -> Value:
        if 0 in node.shape:  # reached only by an index that a guard reports, or by padding
            return casts.constant(0, node.dtype)
        if node in self.group.operands:
            return self._memories[node][offset_of(node, indices)]
        if node.op in VIEWS:
            return self.read(node.inputs[0], _indices_before(node, indices))
        match node.op:
            case "constant":
                return casts.constant(node.attrs["value"], node.dtype)
            case "size":
                return size_value(node.attrs["value"]).to("int64")
            case "iota":
                return indices[0].value().to("int64")
            case "pad":
                return self._padded(node, indices)
            case "gather":
                return self.read(node.inputs[0], self.indexed(node.inputs[0], node.inputs[1:], indices))
        operands = [self.read(source, broadcast(indices, source.shape)) for source in node.inputs]
        match node.op:
            case "copy":
                return operands[0]
            case "where":
                return select(*operands)
            case "cast":
                return casts.cast(operands[0], node.inputs[0].dtype, node.dtype)
            case "bitcast":
                return casts.bitcast(operands[0], node.dtype)
        return arithmetic.apply(node.op, *operands)

    def _padded(self, node: Node, indices: Indices) -> Value:
        (source, filler), inside, inner = node.inputs, [], []
        for index, size, ends in zip(indices, source.shape, node.attrs["padding"], strict=True):
            if ends != (0, 0):
                inside.append((index - ends[0]).within(size))
                index = (index - ends[0]).clamped(size)
            inner.append(index)
        return select(arithmetic.every(inside), self.read(source, inner), self.read(filler, []))

    def indexed(self, table: Node, index_nodes: Sequence[Node], indices: Indices) -> list[Index]:
        """The element of the table that a gather, or a scatter, touches at these indices."""
        split = len(indices) - (table.rank - len(index_nodes))
        chosen = []
        for node, size in zip(index_nodes, table.shape, strict=False):
            wanted = self.read(node, broadcast(indices[:split], node.shape))
            last = size_value(size - 1).to("int64")
            chosen.append(
                Index.of(
                    arithmetic.apply("max", arithmetic.apply("min", wanted, last), casts.constant(0, "int64"))
                )
            )
        return [*chosen, *indices[split:]]


def offset_of(node: Node, indices: Indices) -> Index:
    return flatten(in_memory_order(node, broadcast(indices, node.shape)), in_memory_order(node, node.shape))


def broadcast(indices: Indices, shape: Shape) -> list[Index]:
    last = indices[len(indices) - len(shape) :]
    return [Index() if size == 1 else index for index, size in zip(last, shape, strict=True)]


def with_index(indices: Indices, axis: int, index: Index) -> list[Index]:
    return [*indices[:axis], index, *indices[axis + 1 :]]


def _reshaped(indices: Indices, old: Shape, new: Shape) -> list[Index]:
    result = [Index()] * len(new)
    for old_axes, new_axes in matching_axes(old, new):
        flat = flatten([indices[axis] for axis in old_axes], tuple(old[axis] for axis in old_axes))
        for axis, index in zip(new_axes, unflatten(flat, tuple(new[axis] for axis in new_axes)), strict=True):
            result[axis] = index
    return result


def _indices_before(view: Node, indices: Indices) -> list[Index]:
    source, attrs = view.inputs[0], view.attrs
    match view.op:
        case "reshape":
            return _reshaped(indices, view.shape, source.shape)
        case "permute":
            return [indices[attrs["axes"].index(axis)] for axis in range(view.rank)]
        case "slice":
            return with_index(indices, attrs["axis"], indices[attrs["axis"]] * attrs["step"] + attrs["start"])
        case "window":
            index = indices[attrs["axis"]] * attrs["step"] + indices[-1] * attrs["dilation"]
            return with_index(indices[:-1], attrs["axis"], index)
    assert view.op == "expand", view
    return broadcast(indices, source.shape)


def _indices_after(view: Node, indices: Indices) -> list[Index]:
    if view.op == "permute":
        return [indices[axis] for axis in view.attrs["axes"]]
    return _reshaped(indices, view.inputs[0].shape, view.shape)
