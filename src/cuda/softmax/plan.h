// What the host tells a softmax kernel beside the problem.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/softmax_problem.h"
#include "core/integers.h"
#include "cuda/divisor.h"
#include "gpu/softmax/tiling.h"

namespace seqkern::cuda::softmax {

inline constexpr int kMaxThreads = 256;

// Shared memory has a barrier, from here on a table of summaries, and then the inputs.
inline constexpr int kTableStart = 16;

// The scales and dropout's probability, as the kernels apply them.
template <class Real>
struct Factors {
  Real logit = 1;
  Real before_post_ops = 1;
  Real after_post_ops = 1;  // Without post-ops it is part of the former.
  bool drops = false;

  SEQKERN_INLINE static Factors fetch(const SoftmaxCommon& problem, bool has_post_ops) {
    const float p = !problem.has_dropout        ? 0
                    : problem.dropout.p.address ? *problem.dropout.p.address
                                                : problem.dropout.p.value;
    const auto source = static_cast<Real>(problem.src_scale.fetch());
    const auto divisor = static_cast<Real>(problem.dst_scale.fetch());
    const bool valid = divisor != 0 && p >= 0 && p <= 1;
    const Real last = !valid ? NAN : p < 1 ? 1 / ((1 - Real{p}) * divisor) : 0;
    return {static_cast<Real>(problem.logit_scale.fetch()), has_post_ops ? source : source * last,
            has_post_ops ? last : 1, valid && p > 0};
  }
};

// How the parts of a row learn its totals.
enum class Phase : uint8_t {
  kWhole,      // There is one part.
  kCluster,    // Its blocks are a cluster.
  kSummarise,  // They write their sums to the workspace, and a small kernel merges those.
  kFinish,     // They read the totals from there.
};

struct Input {
  Range memory;     // The addresses that may be read.
  int staging = 0;  // Where its vectors start in shared memory, in bytes.
};

struct Plan {
  gpu::SoftmaxTiling tiling;
  Phase phase = Phase::kWhole;
  bool factors_on_device = false;
  bool is_simple = false;  // No padding, one dimension of the axis, one or two of rows, under 2^30 rows.
  int warps_per_row = 1;   // Of one block.
  int part_length = 0;     // In positions.
  Divisor parts;
  Divisor inner_size;  // If simple.
  Input source;
  Input gradient;
  Factors<double> factors;    // Unless they are on the device.
  void* summaries = nullptr;  // For each row of each tile, one per part.
};

static_assert(sizeof(SoftmaxProblem) + sizeof(Plan) <= 4096, "the limit on a kernel's parameters");

// The kernels of one format, for launch_untyped. Each takes a problem and a plan.
struct Kernels {
  const void* along;
  const void* across;
  const void* merge_parts;
};

// If kType has 16 bits it is that of all tensors, there are no post-ops, and the tiling has an advance and a
// full span. Otherwise it is that of the arithmetic, and the kernels take any problem.
template <class Problem, DType kType>
Kernels kernels_for();

// A vector of the widest tensor is 16 bytes.
constexpr int width_of(DType type) { return static_cast<int>(16 / size_of(type)); }

}  // namespace seqkern::cuda::softmax
