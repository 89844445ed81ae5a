// SHA-256 (FIPS 180-4). Every start hashes the weights, so the CPU's instructions are used where it has them.
#include "sha256.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <vector>

#include "cpu_features.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace edgeship {
namespace {

using HashState = std::array<uint32_t, 8>;
using Compress = void (*)(HashState& state, const char* block);
constexpr size_t kHashBlock = 64;

alignas(16) constexpr uint32_t kRoundConstants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

void CompressPortably(HashState& state, const char* block) {
  using std::rotr;
  uint32_t w[64];
  std::memcpy(w, block, kHashBlock);
  for (int i = 0; i < 16; ++i) w[i] = __builtin_bswap32(w[i]);
  for (int i = 16; i < 64; ++i) {
    uint32_t x = w[i - 15], y = w[i - 2];
    w[i] = w[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + w[i - 7] + (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
  }
  auto [a, b, c, d, e, f, g, h] = state;
#pragma unroll 8
  for (int i = 0; i < 64; ++i) {
    uint32_t t1 =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRoundConstants[i] + w[i];
    uint32_t t2 = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
  }
  HashState added{a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; ++i) state[i] += added[i];
}

#if defined(__x86_64__)

__attribute__((target("sha,sse4.1"))) void CompressInHardware(HashState& state, const char* block) {
  auto& [a, b, c, d, e, f, g, h] = state;
  const __m128i first_abef = _mm_set_epi32(a, b, e, f), first_cdgh = _mm_set_epi32(c, d, g, h);
  const __m128i big_endian = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
  __m128i abef = first_abef, cdgh = first_cdgh, w[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i < 4) {
      w[i] = _mm_shuffle_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(block) + i), big_endian);
    } else {
      __m128i partial = _mm_sha256msg1_epu32(w[i - 4], w[i - 3]);
      w[i] = _mm_sha256msg2_epu32(_mm_add_epi32(partial, _mm_alignr_epi8(w[i - 1], w[i - 2], 4)), w[i - 1]);
    }
    __m128i words =
        _mm_add_epi32(w[i], _mm_load_si128(reinterpret_cast<const __m128i*>(kRoundConstants) + i));
    cdgh = _mm_sha256rnds2_epu32(cdgh, abef, words);
    abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(words, 0x0e));
  }
  auto feba = std::bit_cast<std::array<uint32_t, 4>>(_mm_add_epi32(abef, first_abef));
  auto hgdc = std::bit_cast<std::array<uint32_t, 4>>(_mm_add_epi32(cdgh, first_cdgh));
  state = {feba[3], feba[2], hgdc[3], hgdc[2], feba[1], feba[0], hgdc[1], hgdc[0]};
}

Compress FastestCompress() { return CpuHas("sha_ni") ? CompressInHardware : CompressPortably; }

#elif defined(__aarch64__)

__attribute__((target("sha2"))) void CompressInHardware(HashState& state, const char* block) {
  uint32x4_t abcd = vld1q_u32(&state[0]), efgh = vld1q_u32(&state[4]), w[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    w[i] = i < 4
               ? vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(reinterpret_cast<const uint8_t*>(block) + 16 * i)))
               : vsha256su1q_u32(vsha256su0q_u32(w[i - 4], w[i - 3]), w[i - 2], w[i - 1]);
    uint32x4_t words = vaddq_u32(w[i], vld1q_u32(kRoundConstants + 4 * i)), earlier = abcd;
    abcd = vsha256hq_u32(abcd, efgh, words);
    efgh = vsha256h2q_u32(efgh, earlier, words);
  }
  vst1q_u32(&state[0], vaddq_u32(abcd, vld1q_u32(&state[0])));
  vst1q_u32(&state[4], vaddq_u32(efgh, vld1q_u32(&state[4])));
}

Compress FastestCompress() { return CpuHas("sha2") ? CompressInHardware : CompressPortably; }

#else

Compress FastestCompress() { return CompressPortably; }

#endif

}  // namespace

std::string FileDigest(const File& file) {
  constexpr size_t kChunk = 256 << 10;
  const Compress compress = FastestCompress();
  const uint64_t size = file.Size();
  HashState state{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                  0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};

  std::vector<char> chunk;
  for (uint64_t offset = 0; offset <= size; offset += kChunk) {
    chunk.resize(std::min<uint64_t>(kChunk, size - offset));
    file.Read(offset, chunk);
    if (chunk.size() < kChunk) {
      // The padding: a set bit, then zeros, so that the length in bits ends a block.
      chunk.push_back('\x80');
      while (chunk.size() % kHashBlock != kHashBlock - 8) chunk.push_back(0);
      for (int shift = 56; shift >= 0; shift -= 8) chunk.push_back(static_cast<char>(size * 8 >> shift));
    }
    for (size_t i = 0; i < chunk.size(); i += kHashBlock) compress(state, &chunk[i]);
  }

  std::string digest = "sha256:";
  for (uint32_t word : state) {
    char hex[9];
    std::snprintf(hex, sizeof hex, "%08x", word);
    digest += hex;
  }
  return digest;
}

}  // namespace edgeship
