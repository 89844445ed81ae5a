"""Sizes of axes: integers, or SymPy expressions over the names of the dynamic axes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import sympy

# An int, or an expression of symbols, +, *, FloorDiv, sympy.Max and sympy.Min.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]


class FloorDiv(sympy.Function):  # type: ignore[misc]
    """Integer division. SymPy's own `floor` would bring fractions into a size."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: Size, divisor: Size) -> Size:
        if dividend.is_Integer and divisor.is_Integer:
            return dividend // divisor
        quotient = sympy.cancel(dividend / divisor)
        return quotient if sympy.denom(sympy.together(quotient)) == 1 else None


def symbol(axis_name: str) -> Size:
    return sympy.Symbol(axis_name, integer=True, positive=True)


def normal(size: Size) -> Size:
    """The one spelling of a size, so that `==` compares sizes."""
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def floor_div(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    return normal(FloorDiv(dividend, divisor))


def ceil_div(dividend: Size, divisor: Size) -> Size:
    return floor_div(dividend + divisor - 1, divisor)


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def evaluate(size: Size, axes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return int(size.subs({symbol(name): value for name, value in axes.items()}))
