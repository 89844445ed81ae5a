description: Raspberry Pi 3 and Zero 2 W, 64-bit system
architecture: aarch64
cpu: cortex-a53
features: [asimd]
vector_bits: 128
vector_registers: 32
l2_cache_kib: 512
emulator_cpu: cortex-a53
proven: emulation
