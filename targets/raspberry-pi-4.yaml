description: Raspberry Pi 4, 64-bit system
architecture: aarch64
cpu: cortex-a72
features: [asimd]
vector_bits: 128
vector_registers: 32
l2_cache_kib: 1024
emulator_cpu: cortex-a72
proven: emulation
