"""Decide which nodes are stored. Each of the others is computed inside the kernel that needs it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...graph import Graph, Node, ops
from ...graph.ir import in_order
from ..kernels import FAMILIES
from ..kernels.group import Group
from ..storage import ARGUMENTS, GENERATORS, VIEWS, innermost

# Bounds the depth of a kernel's expressions, and so its compile time.
_LONGEST_CHAIN = 48


@dataclass(frozen=True)
class Access:
    """One way in which a kernel reads a node."""

    root: Node  # the node that the kernel stores
    path: tuple[object, ...] = ()  # what changes the indices on the way there
    repeats: bool = False  # an element may be read many times
    in_memory: bool = False  # the kernel cannot compute elements as it goes
    one_to_one: bool = True  # each element leads to one of the root's, and vectors stay whole


def fuse(graph: Graph) -> list[Group]:
    nodes, results = graph.nodes(), set(graph.results())
    accesses: dict[Node, set[Access]] = {node: set() for node in nodes}
    depth = dict.fromkeys(nodes, 0)
    stored = {node for node in nodes if node.op in ARGUMENTS}
    anchors: dict[Node, Node] = {}
    scalars = _scalars(nodes)

    for node in reversed(nodes):
        if node.op in ARGUMENTS:
            continue
        reads = accesses[node]
        if node.op in FAMILIES:
            root = _epilogue_root(node, reads, anchors) if node not in results else None
            anchors[root or node] = node
            if root is None:
                stored.add(node)
            reads = {Access(root or node, (node,), one_to_one=False)}
        elif node in results or _must_store(node, reads, depth[node], scalars):
            stored.add(node)
            reads, depth[node] = {Access(node)}, 0
        for source, access in _reads_of_inputs(node, reads):
            accesses[source].add(access)
            depth[source] = max(depth[source], depth[node] + 1)

    roots = [node for node in nodes if node in stored and node.op not in ARGUMENTS]
    return [_group(root, anchors.get(root), stored) for root in roots]


def _scalars(nodes: list[Node]) -> set[Node]:
    """The numbers that follow from literals and sizes."""
    found: set[Node] = set()
    for node in nodes:
        is_plain = node.op in ops.ELEMENTWISE | GENERATORS | VIEWS and all(size == 1 for size in node.shape)
        if is_plain and found.issuperset(node.inputs):
            found.add(node)
    return found


def _epilogue_root(node: Node, reads: set[Access], anchors: dict[Node, Node]) -> Node | None:
    """The stored node that this node's kernel can go on to compute, from its results as they come."""
    if not FAMILIES[node.op].takes_epilogue or len(reads) != 1:
        return None
    (access,) = reads
    return access.root if access.one_to_one and access.root not in anchors else None


def _must_store(node: Node, reads: set[Access], depth: int, scalars: set[Node]) -> bool:
    if node.op == "copy":
        return True
    if node.op in VIEWS:
        return depth > _LONGEST_CHAIN
    if any(access.in_memory for access in reads):
        return True
    if node.op in GENERATORS or node in scalars:
        return depth > _LONGEST_CHAIN and bool(node.inputs)
    repeats = any(access.repeats for access in reads)
    if node.op == "pad":
        # Testing bounds is cheap, unless each lane has to test its own.
        axis = innermost(node)
        repeats = repeats and axis is not None and node.attrs["padding"][axis] != (0, 0)
    return repeats or len(reads) > 1 or depth > _LONGEST_CHAIN


def _reads_of_inputs(node: Node, reads: set[Access]) -> Iterator[tuple[Node, Access]]:
    for position, source in enumerate(node.inputs):
        for access in reads:
            if node.op in FAMILIES:
                in_memory = FAMILIES[node.op].reads_memory
                yield source, replace(access, path=(node, position), in_memory=in_memory)
            elif node.op in (*ops.ELEMENTWISE, "copy") and source.shape == node.shape:
                yield source, access
            else:
                yield source, Access(
                    access.root,
                    (*access.path, node, position),
                    repeats=access.repeats or node.op not in ("reshape", "permute", "slice", "pad"),
                    in_memory=access.in_memory,
                    one_to_one=access.one_to_one and _keeps_vectors(node, source),
                )  # fmt: skip


def _keeps_vectors(view: Node, source: Node) -> bool:
    if view.op != "reshape":
        return view.op == "permute"
    before, after = innermost(source), innermost(view)
    return before is None or after is None or source.shape[before] == view.shape[after]


def _group(root: Node, anchor: Node | None, stored: set[Node]) -> Group:
    members = in_order([root], known=lambda node: node in stored and node is not root)
    operands = dict.fromkeys(source for node in members for source in node.inputs if source in stored)
    return Group(root, anchor, tuple(members), tuple(operands))
