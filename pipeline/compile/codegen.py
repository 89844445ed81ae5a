"""Graph → one object file, through TVM."""

import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from ..bundle import Program
from ..graph import Graph
from ..profiles import Profile
from .llvm_target import llvm_target
from .machine import Machine
from .passes import optimise
from .relax_module import build_module
from .toolchain import zig


def _lowering() -> tuple[Any, Any, Any]:
    """Our kernels are flat, vectorised and unrolled already: they lack only TVM's calling convention."""
    passes = [tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()]
    finish_host, finish_device = (
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes_tirx,
    )
    return tvm.transform.Sequential(passes), finish_host, finish_device


compilation_pipeline.register_tir_pipeline("edgeship", _lowering)


def build_executable(graph: Graph, profile: Profile) -> tuple[Any, Program]:
    machine = Machine.of(profile, graph.axes)
    module, parameters = build_module(optimise(graph, machine), machine)
    executable = relax.build(module, llvm_target(profile), tir_pipeline="edgeship", system_lib=True)
    return executable, Program(parameters=parameters, guards=tuple(guard.message for guard in graph.guards))


def compile_graph(graph: Graph, profile: Profile, object_path: Path) -> Program:
    executable, program = build_executable(graph, profile)

    def merge(output: str, objects: list[str]) -> None:
        zig("ld.lld", "--relocatable", "--strip-debug", "-o", output, *objects)

    with tempfile.TemporaryDirectory() as workspace:
        executable.export_library(str(object_path), fcompile=merge, workspace_dir=workspace)
    return program
