// The stages of the three operators. Each queues kernels, and every table in its problem is on the device.
#pragma once

#include "backend/ctc_problem.h"
#include "cuda/device.h"
#include "gpu/ctc/workspace.h"

namespace seqkern::cuda {

inline constexpr int kMostAlignThreads = 256;
inline constexpr gpu::GroupSizes kAlignGroups{.unit = 32, .most = kMostAlignThreads};

// Checks each item, and lists its labels. The loss also gets its slots and counts.
void read_labels(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace);
void read_labels(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& workspace);

// Also sets the references, and gives all of each frame's occupancy to the blank.
void gather_emissions(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace);

// Runs the recursion in each direction, for the checkpoints and the totals.
void sweep(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace);

// Moves the labels' shares of each frame's occupancy to their slots.
void find_occupancies(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace);

// Sets each feasible item's path, which is all -1 if none has a probability.
void find_paths(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& workspace);

// One pass over the logits, for the costs and either the gradient or the references.
void normalise_frames(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace);
void normalise_frames(const Queue& queue, const CtcAlignProblem& problem,
                      const gpu::AlignWorkspace& workspace);

// Sums the costs into the loss or the score. Overwrites the results of an item with none, or out of range.
void finish_items(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace);
void finish_items(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& workspace);

// `best` has room for a class per item and frame.
void decode_greedily(const Queue& queue, const CtcDecodeProblem& problem, int32_t* best);

}  // namespace seqkern::cuda
