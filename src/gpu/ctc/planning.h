// What CUDA and OpenCL do alike when they are offered a problem.
#pragma once

#include <cstddef>

#include "gpu/ctc/host_tables.h"
#include "gpu/ctc/workspace.h"
#include "gpu/reject_f64.h"

namespace seqkern::gpu {

struct Names {
  const char* of_operator;
  const char* kernel;
};

template <class Problem>
inline constexpr Names kNames{};
template <>
inline constexpr Names kNames<CtcLossProblem>{"ctc_loss", "wavefront"};
template <>
inline constexpr Names kNames<CtcAlignProblem>{"ctc_align", "viterbi"};
template <>
inline constexpr Names kNames<CtcDecodeProblem>{"ctc_greedy_decode", "argmax"};

// These follow the HostTables in a workspace.
inline LossWorkspace take_arrays(WorkspaceCarver& carver, const CtcLossProblem& problem,
                                 GroupSizes /*groups*/) {
  return LossWorkspace::take(carver, problem);
}

inline AlignWorkspace take_arrays(WorkspaceCarver& carver, const CtcAlignProblem& problem,
                                  GroupSizes groups) {
  return AlignWorkspace::take(carver, problem, groups);
}

// Each frame's best class, (B, T).
inline int32_t* take_arrays(WorkspaceCarver& carver, const CtcDecodeProblem& problem, GroupSizes /*groups*/) {
  return carver.take<int32_t>(problem.batch, problem.frames);
}

template <class Problem>
size_t checked_workspace_size(const char* backend, Problem problem, GroupSizes groups) {
  reject_f64(kNames<Problem>.of_operator, backend, problem.logits.dtype);
  WorkspaceCarver sizes;
  [[maybe_unused]] const HostTables tables(problem, sizes);
  take_arrays(sizes, problem, groups);
  return sizes.size();
}

}  // namespace seqkern::gpu
