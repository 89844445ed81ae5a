description: x86-64 with AVX-512, such as Xeon Scalable and Zen 4
architecture: x86_64
cpu: x86-64-v4
features: [pni, ssse3, sse4_1, sse4_2, popcnt, avx, avx2, fma, f16c, bmi1, bmi2,
  avx512f, avx512bw, avx512dq, avx512vl, avx512cd]
vector_bits: 512
vector_registers: 32
l2_cache_kib: 1024
proven: hardware
