description: NVIDIA Jetson Orin
architecture: aarch64
cpu: cortex-a78ae
features: [asimd]
vector_bits: 128
vector_registers: 32
l2_cache_kib: 256
libc: glibc
link: dynamic
accelerator:
  compute_capability: 87
  multiprocessors: 8
proven: compiled
