"""A bundle as an OCI image, made with no container engine."""

from .image import unpack_image, write_image
from .references import image_reference

__all__ = ["image_reference", "unpack_image", "write_image"]
