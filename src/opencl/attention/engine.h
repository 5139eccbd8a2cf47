// Runs the sweeps of one call, and lays out their workspace.
#pragma once

#include <span>

#include "backend/workspace.h"
#include "opencl/attention/sweep.h"

namespace seqkern::opencl::attention {

// Throws a BackendError for a type or a size that the kernels cannot serve.
void check_supported(const char* operator_name, const AttentionInputs& inputs);

inline const AttentionBackwardProblem* as_backward(const AttentionProblem& /*problem*/) { return nullptr; }
inline const AttentionBackwardProblem* as_backward(const AttentionBackwardProblem& problem) {
  return &problem;
}

// It refers to its arguments.
class Engine {
 public:
  // `backward` is null in the forward. With a carver that has no memory, the engine only sizes the workspace.
  Engine(const DeviceInfo& device, const AttentionInputs& inputs, const AttentionBackwardProblem* backward,
         std::span<const Sweep> sweeps, WorkspaceCarver& carver);

  void run(const Queue& queue, int32_t* token_index = nullptr) const;

 private:
  const AttentionInputs& inputs_;
  const AttentionBackwardProblem* backward_;
  std::span<const Sweep> sweeps_;
  int64_t* q_offsets_;
  int64_t* kv_lengths_;
  int64_t* q_starts_;
  int64_t* kv_starts_;
  int64_t* sinks_;
  int32_t* pages_;
  MaskMaps maps_;
  int64_t* sent_scales_;
  float* scales_;
  float* query_terms_;
  int32_t* packed_workers_;
  float* partials_;
};

}  // namespace seqkern::opencl::attention
