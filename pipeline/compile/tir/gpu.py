"""Launching GPU threads, and what they do together."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from ...graph.sizes import Size, ceil_div
from .body import current, nested
from .control import when
from .index import Index, size_value
from .value import Value

_THREADS = 256


@contextmanager
def _threads_along(tag: str, count: Size) -> Iterator[Index]:
    extent = size_value(count).to("int32")
    axis = tirx.IterVar((0, extent.expr), tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
    with nested(lambda body: tirx.AttrStmt(axis, "thread_extent", extent.expr, body)):
        yield Index.of(Value(axis.var, "int32").to(current().index_dtype))


@contextmanager
def launch(blocks: Size, threads: int) -> Iterator[tuple[Index, Index]]:
    with _threads_along("blockIdx.x", blocks) as block, _threads_along("threadIdx.x", threads) as thread:
        yield block, thread


@contextmanager
def one_thread_each(count: Size) -> Iterator[Index]:
    with launch(ceil_div(count, _THREADS), _THREADS) as (block, thread):
        index = block * _THREADS + thread
        with when(index.value() < size_value(count)):
            yield index
