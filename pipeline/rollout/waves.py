"""Counts and percentages of a fleet."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeVar

T = TypeVar("T")


def _devices(share: int | str, total: int) -> Fraction:
    return Fraction(share) if isinstance(share, int) else Fraction(share.removesuffix("%")) * total / 100


def allowance(share: int | str, total: int) -> int:
    """The most devices that stay within a share."""
    return math.floor(_devices(share, total))


def split(devices: Sequence[T], shares: Sequence[int | str]) -> list[Sequence[T]]:
    """A wave for each share, and one more unless the last is 100%. Only the last waves can be empty.

    A share is how many devices are done when its wave ends, but each wave takes at least one more.
    """
    is_complete = isinstance(shares[-1], str) and _devices(shares[-1], 1) == 1
    waves, done = [], 0
    for share in shares if is_complete else [*shares, "100%"]:
        end = max(done + 1, math.ceil(_devices(share, len(devices))))
        waves.append(devices[done:end])
        done = end
    return waves
