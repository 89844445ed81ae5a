"""Proves on a device that a bundle gives PyTorch's outputs, in time."""

from typing import TYPE_CHECKING

from .results import Validation

if TYPE_CHECKING:
    from .validation import validate

__all__ = ["Validation", "validate"]


def __getattr__(name: str) -> object:
    # Reports need only the result types, and should not pay for NumPy.
    if name == "validate":
        from .validation import validate

        return validate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
