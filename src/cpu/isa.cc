#include "cpu/isa.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#endif

#include "core/checker.h"
#include "seqkern/context.h"

namespace seqkern {
namespace {

constexpr std::array<std::string_view, 6> kIsaNames{"generic",     "avx2", "avx512",
                                                    "avx512_bf16", "amx",  "neon"};

#ifdef __x86_64__
bool can_use_amx() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0 || (edx & kBf16AndTiles) != kBf16AndTiles)
    return false;
  // Linux saves the tile registers only for a process that has asked.
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<CpuIsa> detect_isas() {
  std::vector<CpuIsa> usable{CpuIsa::kGeneric};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two has F16C as well.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return usable;
  usable.push_back(CpuIsa::kAvx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return usable;
  }
  usable.push_back(CpuIsa::kAvx512);
  if (!__builtin_cpu_supports("avx512bf16")) return usable;
  usable.push_back(CpuIsa::kAvx512Bf16);
  if (can_use_amx()) usable.push_back(CpuIsa::kAmx);
#elif defined(__aarch64__)
  usable.push_back(CpuIsa::kNeon);
#endif
  return usable;
}

const std::vector<CpuIsa>& usable_isas() {
  static const std::vector<CpuIsa> usable = detect_isas();
  return usable;
}

CpuIsa parse_isa(std::string_view name, std::string_view who) {
  const auto* found = std::find(kIsaNames.begin(), kIsaNames.end(), name);
  Checker{who}.value(found != kIsaNames.end(), "the instruction set is '", name,
                     "', expected generic, avx2, avx512, avx512_bf16, amx or neon");
  return static_cast<CpuIsa>(found - kIsaNames.begin());
}

// A cap from the other family of processors leaves only the generic set.
bool is_within(CpuIsa isa, CpuIsa cap) { return cap == CpuIsa::kNeon ? isa == cap : isa <= cap; }

}  // namespace

std::string_view cpu_isa_name(CpuIsa isa) { return kIsaNames.at(static_cast<size_t>(isa)); }

CpuIsa parse_cpu_isa(std::string_view name) { return parse_isa(name, "parse_cpu_isa"); }

std::vector<CpuIsa> supported_cpu_isas() { return usable_isas(); }

CpuIsa effective_cpu_isa(const CpuOptions& options) {
  std::optional<CpuIsa> cap = options.max_isa;
  if (const char* name = cap ? nullptr : std::getenv("SEQKERN_CPU_ISA"); name && *name) {
    cap = parse_isa(name, "SEQKERN_CPU_ISA");
  }
  CpuIsa best = CpuIsa::kGeneric;
  for (const CpuIsa isa : usable_isas()) {
    if (!cap || is_within(isa, *cap)) best = isa;
  }
  return best;
}

namespace cpu {

int64_t l2_cache_bytes() {
  // Arm systems report 0. The upper limit keeps workspaces small where a cache is shared.
  static const auto bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20);
  return bytes;
}

bool streams_best_into_level_1() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace cpu
}  // namespace seqkern
