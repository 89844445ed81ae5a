// The CPU is asked directly: under an emulator /proc/cpuinfo describes the host, and a jail may have no
// /proc.
#include "cpu_features.h"

#include <sys/auxv.h>

#include <fstream>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace edgeship {
namespace {

#if defined(__x86_64__)

enum CpuidRegister { kEax, kEbx, kEcx, kEdx };

// The registers that the kernel must save for a feature to be usable, as bits of XCR0.
constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe6;

struct CpuFeature {
  std::string_view name;
  unsigned leaf;
  CpuidRegister in;
  int bit;
  unsigned state = 0;
  unsigned subleaf = 0;

  bool Present() const {
    unsigned words[4] = {};
    __get_cpuid_count(leaf, subleaf, &words[kEax], &words[kEbx], &words[kEcx], &words[kEdx]);
    return (words[in] >> bit & 1) && (state == 0 || (SavedState() & state) == state);
  }

  static unsigned SavedState() {
    if (!CpuFeature{"osxsave", 1, kEcx, 27}.Present()) return 0;
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
  }
};

constexpr CpuFeature kCpuFeatures[] = {
    {"sse", 1, kEdx, 25},
    {"sse2", 1, kEdx, 26},
    {"pni", 1, kEcx, 0},
    {"ssse3", 1, kEcx, 9},
    {"fma", 1, kEcx, 12, kAvxState},
    {"cx16", 1, kEcx, 13},
    {"sse4_1", 1, kEcx, 19},
    {"sse4_2", 1, kEcx, 20},
    {"movbe", 1, kEcx, 22},
    {"popcnt", 1, kEcx, 23},
    {"xsave", 1, kEcx, 26},
    {"avx", 1, kEcx, 28, kAvxState},
    {"f16c", 1, kEcx, 29, kAvxState},
    {"bmi1", 7, kEbx, 3},
    {"avx2", 7, kEbx, 5, kAvxState},
    {"bmi2", 7, kEbx, 8},
    {"avx512f", 7, kEbx, 16, kAvx512State},
    {"avx512dq", 7, kEbx, 17, kAvx512State},
    {"avx512cd", 7, kEbx, 28, kAvx512State},
    {"sha_ni", 7, kEbx, 29},
    {"avx512bw", 7, kEbx, 30, kAvx512State},
    {"avx512vl", 7, kEbx, 31, kAvx512State},
    {"avx512vbmi", 7, kEcx, 1, kAvx512State},
    {"avx512_vnni", 7, kEcx, 11, kAvx512State},
    {"avx512_fp16", 7, kEdx, 23, kAvx512State},
    {"avx_vnni", 7, kEax, 4, kAvxState, 1},
    {"avx512_bf16", 7, kEax, 5, kAvx512State, 1},
    {"lahf_lm", 0x80000001, kEcx, 0},
    {"abm", 0x80000001, kEcx, 5},
};

#else

struct CpuFeature {
  std::string_view name;
  int bit;
  unsigned long in = AT_HWCAP;

  bool Present() const { return getauxval(in) >> bit & 1; }
};

// The bits are those of Linux's asm/hwcap.h.
constexpr CpuFeature kCpuFeatures[] = {
#if defined(__aarch64__)
    {"fp", 0},
    {"asimd", 1},
    {"aes", 3},
    {"sha2", 6},
    {"crc32", 7},
    {"atomics", 8},
    {"fphp", 9},
    {"asimdhp", 10},
    {"asimdrdm", 12},
    {"lrcpc", 15},
    {"asimddp", 20},
    {"sve", 22},
    {"asimdfhm", 23},
    {"sve2", 1, AT_HWCAP2},
    {"i8mm", 13, AT_HWCAP2},
    {"bf16", 14, AT_HWCAP2},
#else
    {"half", 1},   {"thumb", 2},  {"vfp", 6},    {"edsp", 7},   {"neon", 12},
    {"vfpv3", 13}, {"vfpv4", 16}, {"idiva", 17}, {"idivt", 18}, {"vfpd32", 19},
#endif
};

#endif

}  // namespace

bool CpuHas(std::string_view name) {
  for (const CpuFeature& feature : kCpuFeatures) {
    if (feature.name == name) return feature.Present();
  }
  // A user's own profile may name any feature that the kernel knows.
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string word; cpuinfo >> word;) {
    if (word == name) return true;
  }
  return false;
}

}  // namespace edgeship
