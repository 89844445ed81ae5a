"""Decompositions of our own, in plain torch, where PyTorch has none or has one that is not exact."""

from collections.abc import Callable
from typing import Any, TypeVar

REWRITES: dict[Any, Callable[..., Any]] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])
