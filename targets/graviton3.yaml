description: AWS Graviton3
architecture: aarch64
cpu: neoverse-v1
features: [asimd]
vector_bits: 128
vector_registers: 32
l2_cache_kib: 1024
emulator_cpu: neoverse-n1  # qemu 7 has no neoverse-v1
proven: emulation
