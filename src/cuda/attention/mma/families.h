// What the mma.sync kernels offer.
//
// The Ampere path takes rows that are made of aligned 16-byte pieces, in f32 up to head size 256. The plain
// path takes every stride and head size.
#pragma once

#include <cstddef>

#include "cuda/attention/scheduler.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// Packed sequences with at most this many queries for a key head have kernels of their own.
inline constexpr int kFewPackedRows = 64;

// Whether a key head has so few queries that a kernel for decoding pays.
bool is_decoding(const AttentionInputs& inputs);

// The Ampere path, for those problems alone that need grouped heads or split keys to keep a device busy.
Candidate<AttentionProblem> decoding_attention(const AttentionProblem& problem, const DeviceInfo& device);
Candidate<AttentionProblem> ampere_attention(const AttentionProblem& problem, const DeviceInfo& device);
Candidate<AttentionProblem> plain_attention(const AttentionProblem& problem, const DeviceInfo& device);

// What ampere_attention runs.
void launch_ampere_attention(const Queue& queue, const AttentionProblem& problem, std::byte* workspace);

// Like every family, these leave out the gradients of the mask, the bias and the sinks.
Candidate<AttentionBackwardProblem> ampere_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device);
Candidate<AttentionBackwardProblem> plain_attention_backward(const AttentionBackwardProblem& problem,
                                                             const DeviceInfo& device);

Schedule refining_schedule(Scheduler& scheduler, CudaPath path, const AttentionInputs& inputs);

// Fills in problem.refined_terms for a backward on `path`, and clears `findings` unless that is null. On
// Hopper a kernel that is launched early after it may touch all but those two without waiting.
void refine_terms(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                  const Schedule& schedule, int* findings = nullptr);

// Runs the plain backward if `findings`, on the device, has kHasCoarseRows by then. It needs the workspace
// that plain_attention_backward asks for.
void redo_coarse_backward(const Queue& queue, const AttentionBackwardProblem& problem, const int* findings,
                          std::byte* workspace);

// The gradients of the mask and the distance bias, if wanted, for any problem that a family takes.
size_t modifier_gradients_size(const AttentionBackwardProblem& problem, const DeviceInfo& device);
void launch_modifier_gradients(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                               std::byte* workspace);

}  // namespace seqkern::cuda
