description: 32-bit Arm with NEON and VFPv4, such as Cortex-A7
architecture: armv7
cpu: cortex-a7
features: [neon, vfpv3, vfpv4]
vector_bits: 128
vector_registers: 16
l2_cache_kib: 256
emulator_cpu: cortex-a7
proven: emulation
