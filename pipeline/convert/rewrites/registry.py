"""The table of rewrites."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

REWRITES: dict[Any, Callable[..., Any]] = {}


def rewrites(names: str) -> Callable[[_Function], _Function]:
    """Register a function for ATen operators, each `name` or `name.overload`. It changes nothing in place."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            packet, _, overload = name.partition(".")
            REWRITES[getattr(getattr(torch.ops.aten, packet), overload or "default")] = function
        return function

    return register


def require(condition: torch.Tensor, problem: str) -> None:
    """Becomes a guard of the graph."""
    torch.ops.aten._assert_async.msg(condition.all(), problem)


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a function such as `sin` of this dtype."""
    return dtype if dtype.is_floating_point else torch.get_default_dtype()
