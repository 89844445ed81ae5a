"""TorchScript modules, which torch.export cannot trace as they are."""

from collections.abc import Mapping
from typing import Any

import torch

from .binding import Binding, forward_signature


def as_traceable(
    module: torch.nn.Module, binding: Binding, example: Mapping[str, torch.Tensor]
) -> torch.nn.Module:
    if not isinstance(module, torch.jit.ScriptModule):
        return module
    return _Rebuilt(module, binding, example)


class _Built(Exception):
    """Carries the FX module out of PyTorch's converter."""


class _Rebuilt(torch.nn.Module):
    """The script's graph as an FX module, which takes every argument by position."""

    def __init__(
        self, script: torch.nn.Module, binding: Binding, example: Mapping[str, torch.Tensor]
    ) -> None:
        from torch._export.converter import TS2EPConverter

        class Converter(TS2EPConverter):
            def retrace_as_exported_program(self, gm: Any, *unused: Any, **more: Any) -> Any:
                raise _Built(gm)  # its own export, which comes next, would fix every size

        super().__init__()
        self.signature = forward_signature(script)
        arguments = binding.call(self._positional, example)
        try:
            Converter(script, arguments).convert()  # type: ignore[arg-type]
        except _Built as built:
            self.script: Any = built.args[0]

    def _positional(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.script(*self._positional(*args, **kwargs))
