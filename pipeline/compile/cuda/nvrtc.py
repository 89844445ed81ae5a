"""NVIDIA's runtime compiler, which needs neither a GPU nor a driver.

It is that of CUDA 12: its code loads on drivers of CUDA 12, such as JetPack 6's, and on all later ones.
"""

import ctypes
import importlib.metadata
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...errors import ToolError

_PACKAGE = "nvidia-cuda-nvrtc-cu12"


@dataclass(frozen=True)
class DeviceCode:
    cubin: bytes
    ptx: bytes  # ends in a zero byte; a driver compiles it for cards that are newer than the cubin


def _distribution() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(_PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        raise ToolError(
            "a CUDA target needs NVIDIA's compiler, which is not installed\n"
            f'  Install it with `pip install "{_PACKAGE}"`, or install edgeship with its `cuda` extra.'
        ) from None


def version() -> str:
    return _distribution().version


@cache
def _library() -> ctypes.CDLL:
    folder = Path(str(_distribution().locate_file("nvidia/cuda_nvrtc/lib")))
    # NVRTC opens its built-ins by name alone, and finds them only if they are loaded already.
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.12.*"))))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_cuda(source: str, compute_capability: int) -> DeviceCode:
    nvrtc, program = _library(), ctypes.c_void_p()
    # A multiply and an add are fused only where a kernel says so; division and roots are exact by default.
    flags = [f"--gpu-architecture=sm_{compute_capability}".encode(), b"--fmad=false", b"--disable-warnings"]

    def result(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return content.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"model.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)) != 0:
            log = result("ProgramLog").decode(errors="replace").rstrip("\0")
            raise ToolError(f"NVRTC could not compile for sm_{compute_capability}:\n{log[:4000]}")
        return DeviceCode(result("CUBIN"), result("PTX"))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
