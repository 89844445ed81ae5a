"""Optimised graph → a Relax module whose functions call our TIR kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from tvm import relax, tirx

from ..bundle import Parameter
from ..graph import Graph, Node
from ..graph.sizes import product
from .cuda.kernels import CudaKernels
from .kernels import write_kernel
from .kernels.group import Group, Kernel
from .machine import Machine
from .passes.fuse import fuse
from .passes.lift_weights import lift_weights
from .storage import in_memory_order, lies_in, row_major
from .tir.body import Body, Expr, sequence, writing
from .tir.index import size_expr
from .tir.memory import data_of, memory_at, pointer_to


def build_module(graph: Graph, machine: Machine) -> tuple[Any, tuple[Parameter, ...], CudaKernels]:
    """The module holds `main`, and the functions that prepare its parameters."""
    main, sources = lift_weights(graph)
    builder = _ModuleBuilder(machine)
    parameters = tuple(builder.add_parameter(source) for source in sources)
    builder.add_function("main", main.inputs, fuse(main), list(main.outputs.values()))
    return builder.blocks.get(), parameters, builder.cuda


class _ModuleBuilder:
    """Layers of one shape share their kernels, and the functions that prepare their weights."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.blocks, self.cuda = machine, relax.BlockBuilder(), CudaKernels()
        self._kernels: dict[str, Expr] = {}
        self._preparers: dict[str, str] = {}

    def add_parameter(self, source: Node) -> Parameter:
        graph = Graph((), {"parameter": source})
        weights = [node for node in graph.nodes() if node.op == "weight"]
        names = tuple(weight.attrs["name"] for weight in weights)
        if source.op == "weight":
            return Parameter(function=None, weights=names)
        key = Group(source, None, tuple(n for n in graph.nodes() if n.op != "weight"), tuple(weights)).key()
        if key not in self._preparers:
            self._preparers[key] = f"prepare_{len(self._preparers)}"
            self.add_function(self._preparers[key], weights, fuse(graph), source)
        return Parameter(function=self._preparers[key], weights=names)

    def add_function(
        self, name: str, inputs: Sequence[Node], groups: list[Group], result: Node | list[Node]
    ) -> None:
        axes = {axis.name: tirx.Var(f"axis{n}", "int64") for n, axis in enumerate(self.machine.axes)}
        values = {node: relax.Var(f"argument{n}", _tensor_type(node, axes)) for n, node in enumerate(inputs)}
        # With these, TVM plans one piece of memory for every size.
        limits = {axes[axis.name].name: axis.max for axis in self.machine.axes if axis.max is not None}
        with self.blocks.function(name, list(values.values()), attrs={"tir_var_upper_bound": limits}):
            for group in groups:
                arguments = [*(axes[axis] for axis in _axes_of(group)), *(values[x] for x in group.operands)]
                call = relax.call_tir(self._kernel(group), arguments, _tensor_type(group.root, axes))
                values[group.root] = self.blocks.emit(call)
            self.blocks.emit_func_output(
                values[result] if isinstance(result, Node) else relax.Tuple([values[x] for x in result])
            )

    def _kernel(self, group: Group) -> Expr:
        key = group.key()
        if key not in self._kernels:
            name = f"{(group.anchor or group.root).op}_{len(self._kernels)}"
            self._kernels[key] = self.blocks.add_func(self._prim_func(group, name), name)
        return self._kernels[key]

    def _prim_func(self, group: Group, name: str) -> Any:
        machine, nodes = self.machine, (*group.operands, group.root)
        axes = {axis: tirx.Var("axis", "int64") for axis in _axes_of(group)}
        # Tensors come as bare handles: the VM checks a function's arguments, and a kernel's follow from them.
        tensors = [tirx.Var("tensor", "handle") for _ in nodes]
        pointers = [pointer_to(node.dtype) for node in nodes] if machine.gpu else list(map(data_of, tensors))
        body = Body(_index_dtype(group, machine), axes, on_gpu=machine.gpu is not None)
        with writing(body):
            memories = {
                node: memory_at(pointer, node.dtype) for node, pointer in zip(nodes, pointers, strict=True)
            }
            write_kernel(Kernel(group, machine, memories))
        statement = self.cuda.add(name, body, pointers, tensors) if machine.gpu else sequence(body.statements)
        return tirx.PrimFunc([*axes.values(), *tensors], statement)


def _stored_shape(node: Node, axes: Mapping[str, Expr]) -> list[Expr]:
    shape = node.shape if lies_in(node, row_major(node.rank)) else in_memory_order(node, node.shape)
    return [size_expr(size, axes) for size in shape]


def _tensor_type(node: Node, axes: Mapping[str, Expr]) -> Any:
    return relax.TensorType(_stored_shape(node, axes), node.dtype)


def _axes_of(group: Group) -> list[str]:
    nodes = (*group.operands, *group.members)
    sizes = [(node.shape, [node.attrs.get(key, 0) for key in ("start", "padding")]) for node in nodes]
    sizes += [node.attrs["value"] for node in nodes if node.op == "size"]
    found = {axis for size in sympy.flatten(sizes) if not isinstance(size, int) for axis in size.free_symbols}
    return sorted(axis.name for axis in found)


def _index_dtype(group: Group, machine: Machine) -> str:
    """A GPU is much faster with 32 bits, which serve where no tensor can outgrow them."""
    largest = max(machine.most(product(node.shape)) for node in (*group.operands, *group.members))
    return "int32" if machine.architecture == "armv7" or (machine.gpu and largest < 2**30) else "int64"
