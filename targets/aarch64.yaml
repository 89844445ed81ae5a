description: Any 64-bit Arm CPU
architecture: aarch64
cpu: generic
features: [asimd]
vector_bits: 128
vector_registers: 32
l2_cache_kib: 512
emulator_cpu: cortex-a53
proven: emulation
