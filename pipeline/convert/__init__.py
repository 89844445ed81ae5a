"""PyTorch to a Graph, with its signature, weights and reference cases."""

from .loading import LoadedModel, load_model
from .stage import convert_model, convert_module, drift_from

__all__ = ["LoadedModel", "convert_model", "convert_module", "drift_from", "load_model"]
