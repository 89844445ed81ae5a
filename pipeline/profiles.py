"""Target profiles: what the compiler may assume about a kind of device."""

from typing import Literal

from pydantic import PositiveInt

from .signature import Record

Architecture = Literal["x86_64", "aarch64", "armv7"]


class Gpu(Record):
    """An NVIDIA GPU."""

    compute_capability: PositiveInt  # 86 is sm_86
    multiprocessors: PositiveInt  # of a typical card: it steers tile sizes, never correctness
    shared_memory_per_block: PositiveInt = 49152
    max_threads_per_block: PositiveInt = 1024


class Profile(Record):
    name: str
    description: str = ""
    architecture: Architecture
    cpu: str  # LLVM's name; it steers instruction scheduling
    features: tuple[str, ...] = ()  # as /proc/cpuinfo spells them; the code uses these and no others
    vector_bits: Literal[128, 256, 512]
    vector_registers: PositiveInt
    l2_cache_kib: PositiveInt = 512
    libc: Literal["musl", "glibc"] = "musl"
    link: Literal["static", "dynamic"] = "static"
    accelerator: Gpu | None = None
    threads: PositiveInt | None = None  # None: every core that the process may use
    emulator_cpu: str | None = None  # qemu's -cpu; None where qemu cannot run the code
    proven: Literal["hardware", "emulation", "compiled"] = "compiled"
