"""Long steps announce themselves here. Nothing is shown unless something, such as the CLI, listens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

# Given a step's description, a listener returns the context that the step runs in. Any thread may call it.
Listener = Callable[[str], AbstractContextManager[object]]

_listeners: list[Listener] = []


@contextmanager
def step(description: str) -> Iterator[None]:
    with ExitStack() as stack:
        for listener in tuple(_listeners):
            stack.enter_context(listener(description))
        yield


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
