"""Loops and branches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tvm import tirx

from ...graph.sizes import Shape, Size
from .body import current, nested
from .index import Index, size_value
from .memory import Variable
from .value import Value


@contextmanager
def loop(count: Index | Size, *, parallel: bool = False) -> Iterator[Index]:
    if count == 1:
        yield Index()
        return
    dtype = current().index_dtype
    counter = tirx.Var("i", dtype)
    extent = count.value() if isinstance(count, Index) else size_value(count)
    kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
    with nested(lambda body: tirx.For(counter, size_value(0).expr, extent.expr, kind, body)):
        yield Index.of(Value(counter, dtype))


@contextmanager
def loops(shape: Shape) -> Iterator[list[Index]]:
    with ExitStack() as stack:
        yield [stack.enter_context(loop(size)) for size in shape]


def when(condition: Value) -> AbstractContextManager[None]:
    return nested(lambda body: tirx.IfThenElse(condition.expr, body, None))


@contextmanager
def while_true(condition: Callable[[], Value]) -> Iterator[None]:
    holds = Variable(condition())
    flag = holds.as_expr()
    with nested(lambda body: tirx.While(flag, body)):
        yield
        holds.set(condition())
