"""deploy.yaml, read into a typed Deployment."""

from .places import suggest
from .sections import DynamicAxis, Input, Model, Output, PythonSamples, Source
from .values import Function

__all__ = ["DynamicAxis", "Function", "Input", "Model", "Output", "PythonSamples", "Source", "suggest"]
