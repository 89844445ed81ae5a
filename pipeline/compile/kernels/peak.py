"""A kernel of nothing but multiply-adds: the speed that the others are measured against."""

from ...graph import Node
from ..machine import Machine
from ..tir.control import loop
from ..tir.index import Index
from ..tir.memory import Variable
from ..tir.value import multiply_add
from .group import Kernel

_ROUNDS = 100_000


def peak_node(machine: Machine) -> Node:
    """It has a vector for each register that can hold a sum."""
    return Node("peak", (), (machine.registers - 4, machine.lanes("float32")), "float32")


def peak_operations(node: Node) -> int:
    return int(2 * _ROUNDS * node.shape[0] * node.shape[1])


def peak(kernel: Kernel) -> None:
    count, lanes = kernel.node.shape
    lane = Index().widened(lanes)
    # Values that differ from lane to lane and from sum to sum, so that LLVM can merge no work.
    growth = 1 / _ROUNDS / (lane + 2).value().to("float32")
    totals = [Variable(growth + float(index)) for index in range(count)]
    with loop(_ROUNDS):
        for total in totals:
            # The sum is the addend too, as that is the register which NEON overwrites.
            total.set(multiply_add(total.get(), growth, total.get()))
    for index, total in enumerate(totals):
        kernel.store([Index.of(index), lane], total.get())
