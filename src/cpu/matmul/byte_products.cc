#include "cpu/matmul/byte_products.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace seqkern::cpu {

#if defined(__x86_64__)

bool has_byte_products() { return __builtin_cpu_supports("avx512vnni"); }

bool has_byte_tiles() {
  // In a virtual machine cpuid takes microseconds.
  static const bool has_them = [] {
    constexpr unsigned kInt8Tiles = 1U << 25;
    unsigned unused = 0;
    unsigned edx = 0;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) != 0 && (edx & kInt8Tiles) != 0;
  }();
  return has_them;
}

#elif defined(__aarch64__)

bool has_byte_products() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

#endif

}  // namespace seqkern::cpu
