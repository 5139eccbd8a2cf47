// What the machine's processor has, and the kernels that were compiled for it.
#pragma once

#include <cstdint>

#include "backend/kernel.h"

namespace seqkern::cpu {

class Threads;

// An operator's kernels are compiled once per instruction set, and specialise that set's `select`.
// clang-format off
namespace generic { template <class Problem> Kernel<Problem> select(const Problem&, const Threads&); }
namespace avx2 { template <class Problem> Kernel<Problem> select(const Problem&, const Threads&); }
namespace avx512 { template <class Problem> Kernel<Problem> select(const Problem&, const Threads&); }
namespace avx512_bf16 { template <class Problem> Kernel<Problem> select(const Problem&, const Threads&); }
namespace amx { template <class Problem> Kernel<Problem> select(const Problem&, const Threads&); }
namespace neon { template <class Problem> Kernel<Problem> select(const Problem&, const Threads&); }
// clang-format on

// The size of a core's level 2 cache.
int64_t l2_cache_bytes();

// Whether prefetches from memory are faster into the level 1 cache than the level 2, as on AMD's cores.
bool streams_best_into_level_1();

// The threads of the CPU back end that chose a kernel.
const Threads& threads_of(const Backend& backend);

}  // namespace seqkern::cpu
