// A MatmulProblem as the GPU kernels walk it: four flat indices, each of which stands for a nest of loops.
// Every field is 64 bits wide, so that OpenCL C can declare the same structs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/matmul_problem.h"

namespace seqkern::gpu::matmul {

// Distances in x, y, out and the scales, in elements.
struct LoopOffsets {
  int64_t x = 0;
  int64_t y = 0;
  int64_t out = 0;
  int64_t scale = 0;
};

// For n below 2^63, n / value is (the high word of n * multiplier, plus n) >> shift.
struct LoopSize {
  int64_t value = 1;
  uint64_t multiplier = 1;
  int64_t shift = 0;

  LoopSize() = default;
  explicit LoopSize(int64_t size);
};

struct Loop {
  LoopSize size;
  LoopOffsets stride;
};

struct LoopNest {
  Loop inner;
  int64_t count = 1;  // Of the flat index.
  // The range of MatmulLoops::outer that lies around `inner`, innermost first.
  int64_t first = 0;
  int64_t last = 0;
};

// Whether a batch axis along which one operand is shared counts as more rows or columns of the other.
enum class SharedAxes : uint8_t { kFolded, kBatched };

struct MatmulLoops {
  LoopNest batches;
  LoopNest rows;     // Its inner loop is m.
  LoopNest columns;  // n
  LoopNest depth;    // k
  Loop outer[MatmulAxes::kMost];

  explicit MatmulLoops(const MatmulProblem& problem, SharedAxes shared = SharedAxes::kFolded);

  int64_t results() const { return batches.count * rows.count * columns.count; }

  // The same loops with a row-major out of (batches, rows, columns).
  MatmulLoops with_dense_out() const;

  // Whether an operand can be read `width` elements at a time along a nest's inner loop, given an aligned
  // address. Only the last vector of the whole nest may then be incomplete.
  bool has_vectors(int64_t LoopOffsets::*operand, const LoopNest& along, int64_t width) const;

  // The same, with no incomplete vector.
  bool has_whole_vectors(int64_t LoopOffsets::*operand, const LoopNest& along, int64_t width) const {
    return along.inner.size.value % width == 0 && has_vectors(operand, along, width);
  }
};

// Throws the BackendError of a GPU back end for f64 operands.
void reject_f64(const char* backend_name, const MatmulProblem& problem);

// The problem or its transpose, whichever has the closer neighbours in a row of out.
MatmulProblem with_rows_in_order(const MatmulProblem& problem);

// Whether an operand's neighbours along k are closer in memory than those along its other axis, m or n.
bool runs_along_depth(const MatmulAxis& other, const MatmulAxis& k, int64_t MatmulOffsets::*operand);

// The widest load, and what TMA asks of addresses and strides.
inline constexpr int kVectorBytes = 16;

inline bool is_aligned(const void* address, int64_t bytes = kVectorBytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

inline bool scales_terms(const MatmulProblem& problem) {
  return problem.scales && problem.scaled_axis == ScaledAxis::kK;
}

inline DType sum_type_of(const MatmulProblem& problem) {
  return is_floating(problem.x_dtype) ? DType::kF32 : DType::kI32;
}

// A product with too few results to fill a device cuts its sum into parts. Their 32-bit sums go to the
// workspace, and a second kernel adds them in order.
struct DepthSplit {
  static constexpr int64_t kMostBytes = 20 << 20;

  int64_t parts;
  int64_t steps_per_part;

  // Cuts `steps` into at most `wanted` parts, of `least_steps` or more.
  DepthSplit(const MatmulLoops& loops, int64_t steps, int64_t wanted, int64_t least_steps);

  size_t workspace_size(const MatmulLoops& loops) const {
    return parts > 1 ? parts * loops.results() * 4 : 0;
  }

  MatmulPartsProblem addition(const MatmulProblem& problem, const std::byte* workspace) const {
    return {problem, workspace, sum_type_of(problem), parts, nullptr, true, true};
  }
};

}  // namespace seqkern::gpu::matmul
