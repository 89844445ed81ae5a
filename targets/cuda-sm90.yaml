description: NVIDIA Hopper, such as H100
architecture: x86_64
cpu: x86-64-v2
features: [pni, ssse3, sse4_1, sse4_2, popcnt]
vector_bits: 128
vector_registers: 16
l2_cache_kib: 256
libc: glibc
link: dynamic
accelerator:
  compute_capability: 90
  multiprocessors: 132
proven: compiled
