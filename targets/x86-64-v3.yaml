description: x86-64 with AVX2, from Haswell and Zen on
architecture: x86_64
cpu: x86-64-v3
features: [pni, ssse3, sse4_1, sse4_2, popcnt, avx, avx2, fma, f16c, bmi1, bmi2]
vector_bits: 256
vector_registers: 16
l2_cache_kib: 256
emulator_cpu: max  # qemu warns at each start about the named AVX2 models
proven: hardware
