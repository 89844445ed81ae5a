"""Which bundles may be published or rolled out."""

from collections.abc import Sequence

from .results import Validation


def objection(validations: Sequence[Validation], validated: bool) -> str | None:
    """Why a bundle with these validations may not go out. `validated` is its target's `validate`."""
    if failed := [each.device for each in validations if each.status == "failed"]:
        return f"it failed on {', '.join(failed)}"
    if validated and not any(each.passed for each in validations):
        return "no device has passed it"
    return None
