// The best path, by the Viterbi recursion in f64.
#include "cuda/ctc/stages.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace seqkern::cuda {
namespace {

using gpu::kChunkFrames;
using Scores = gpu::Pair<double>;

constexpr int kThreadPairs = gpu::AlignWorkspace::kThreadPairs;

// State 2i is the blank of pair i, and 2i + 1 its label. A choice is how many states back the best path came
// from: two bits for the blank, then two for the label.
constexpr int kChoiceBits = 2;

// One item, as a block sees it.
struct Alignment {
  const CtcAlignProblem& problem;
  const gpu::AlignWorkspace& workspace;
  int64_t index;
  gpu::CtcItem item = workspace.items[index];

  __device__ int label(int pair) const {
    const bool exists = pair >= 0 && pair < item.labels;
    return exists ? workspace.labels[index * (workspace.pairs - 1) + pair] : static_cast<int>(problem.blank);
  }

  __device__ float logit(int frame, int64_t of_class) const {
    const ConstFramesView& logits = problem.logits;
    return load_element(logits.data, logits.dtype,
                        logits.offset(frame, index) + of_class * logits.class_stride);
  }

  __device__ float maximum(int frame) const { return workspace.references[index * problem.frames + frame]; }

  // The scores after that span.
  __device__ Scores* checkpoint(int span) const {
    return workspace.checkpoints + (index * (workspace.spans - 1) + span) * workspace.pairs;
  }

  __device__ int frames_in(int span) const {
    return min(item.frames - span * workspace.tiling.span, workspace.tiling.span);
  }
};

__device__ __forceinline__ void consider(double candidate, uint32_t move, double& best, uint32_t& choice) {
  if (candidate > best) {
    best = candidate;
    choice = move;
  }
}

// Takes the block's pairs, from `tile_first` on, through a span. Writes their choices, if there is a place.
__device__ __forceinline__ void run_span(const Alignment& alignment, int span, int tile_first,
                                         Scores (&scores)[kThreadPairs], uint32_t* choices) {
  __shared__ double last_labels[2][kMostAlignThreads];
  const int first = tile_first + threadIdx.x * kThreadPairs;
  int labels[kThreadPairs];
  bool differs[kThreadPairs];
#pragma unroll
  for (int own = 0; own < kThreadPairs; ++own) {
    const int pair = first + own;
    labels[own] = alignment.label(pair);
    differs[own] = labels[own] != alignment.label(pair - 1);
    scores[own] = {pair == 0 ? 0 : -INFINITY, -INFINITY};
    if (span > 0 && pair <= alignment.item.labels) scores[own] = alignment.checkpoint(span - 1)[pair];
  }

  const int first_frame = span * alignment.workspace.tiling.span;
  const int frames = alignment.frames_in(span);
  for (int done = 0; done < frames; done += kChunkFrames) {
    float maxima[kChunkFrames];
    float blank_logits[kChunkFrames];
    float label_logits[kChunkFrames][kThreadPairs];
#pragma unroll
    for (int step = 0; step < kChunkFrames; ++step) {
      const int frame = first_frame + min(done + step, frames - 1);
      maxima[step] = alignment.maximum(frame);
      blank_logits[step] = alignment.logit(frame, alignment.problem.blank);
#pragma unroll
      for (int own = 0; own < kThreadPairs; ++own)
        label_logits[step][own] = alignment.logit(frame, labels[own]);
    }

    uint32_t words[kThreadPairs] = {};
#pragma unroll
    for (int step = 0; step < kChunkFrames; ++step) {
      if (done + step >= frames) break;
      last_labels[step % 2][threadIdx.x] = scores[kThreadPairs - 1].label;
      __syncthreads();
      const double maximum = maxima[step];
      double before = threadIdx.x > 0 ? last_labels[step % 2][threadIdx.x - 1] : -INFINITY;
#pragma unroll
      for (int own = 0; own < kThreadPairs; ++own) {
        const Scores old = scores[own];
        Scores best = old;
        uint32_t blank_choice = 0;
        uint32_t label_choice = 0;
        consider(before, 1, best.blank, blank_choice);
        consider(old.blank, 1, best.label, label_choice);
        if (differs[own]) consider(before, 2, best.label, label_choice);
        scores[own] = {best.blank + (blank_logits[step] - maximum),
                       best.label + (label_logits[step][own] - maximum)};
        words[own] |= (blank_choice | label_choice << kChoiceBits) << (2 * kChoiceBits * step);
        before = old.label;
      }
    }
    if (choices) {
      uint32_t* row = choices + int64_t{done / kChunkFrames} * alignment.workspace.tiling.width;
      reinterpret_cast<uint4*>(row)[threadIdx.x] = {words[0], words[1], words[2], words[3]};
    }
  }
}

// A block to a tile of an item. An item's last span is left to the trace.
__global__ void __launch_bounds__(kMostAlignThreads)
    checkpoint_kernel(const __grid_constant__ CtcAlignProblem problem,
                      const __grid_constant__ gpu::AlignWorkspace workspace, int span) {
  const gpu::PairTiling& tiling = workspace.tiling;
  const int tile = blockIdx.x % tiling.tiles;
  const Alignment alignment{problem, workspace, blockIdx.x / tiling.tiles};
  if ((span + 1) * tiling.span >= alignment.item.frames || tiling.first_owned(tile) > alignment.item.labels)
    return;
  Scores scores[kThreadPairs];
  run_span(alignment, span, tiling.first(tile), scores, nullptr);
#pragma unroll
  for (int own = 0; own < kThreadPairs; ++own) {
    const int pair = tiling.first(tile) + threadIdx.x * kThreadPairs + own;
    if (pair >= tiling.first_owned(tile) && pair <= alignment.item.labels)
      alignment.checkpoint(span)[pair] = scores[own];
  }
}

// A block to an item. The path holds states at first, and their classes in the end.
__global__ void __launch_bounds__(kMostAlignThreads)
    trace_kernel(const __grid_constant__ CtcAlignProblem problem,
                 const __grid_constant__ gpu::AlignWorkspace workspace) {
  __shared__ double ends[2];  // Of the last blank and the last label.
  __shared__ int reached;
  const gpu::PairTiling& tiling = workspace.tiling;
  const Alignment alignment{problem, workspace, blockIdx.x};
  const gpu::CtcItem& item = alignment.item;
  if (item.frames == 0) return;
  uint32_t* choices = workspace.choices + alignment.index * (tiling.span / kChunkFrames) * tiling.width;
  const int last_span = (item.frames - 1) / tiling.span;
  int state = 2 * item.labels;
  if (threadIdx.x == 0) ends[1] = -INFINITY;

  for (int span = last_span; span >= 0; --span) {
    const int tile_first = max(state / 2 + 1 - tiling.width, 0);
    Scores scores[kThreadPairs];
    run_span(alignment, span, tile_first, scores, choices);
#pragma unroll
    for (int own = 0; own < kThreadPairs && span == last_span; ++own) {
      const int pair = tile_first + threadIdx.x * kThreadPairs + own;
      if (pair == item.labels) ends[0] = scores[own].blank;
      if (pair == item.labels - 1) ends[1] = scores[own].label;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      if (span == last_span && ends[1] > ends[0]) --state;
      for (int frame = alignment.frames_in(span) - 1; frame >= 0; --frame) {
        problem.path.at(alignment.index, span * tiling.span + frame) = state;
        const uint32_t word = choices[int64_t{frame / kChunkFrames} * tiling.width + state / 2 - tile_first];
        state -= word >> kChoiceBits * (frame % kChunkFrames * 2 + state % 2) & ((1 << kChoiceBits) - 1);
      }
      reached = state;
    }
    __syncthreads();
    state = reached;
  }

  const bool has_path = fmax(ends[0], ends[1]) > -INFINITY;
  for (int frame = threadIdx.x; frame < item.frames; frame += blockDim.x) {
    int32_t& step = problem.path.at(alignment.index, frame);
    step = has_path ? alignment.label(step % 2 == 1 ? step / 2 : -1) : -1;
  }
}

}  // namespace

void find_paths(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& workspace) {
  const int threads = workspace.tiling.width / kThreadPairs;
  for (int span = 0; span + 1 < workspace.spans; ++span) {
    launch(queue, checkpoint_kernel, {problem.batch * workspace.tiling.tiles, threads}, problem, workspace,
           span);
  }
  launch(queue, trace_kernel, {problem.batch, threads}, problem, workspace);
}

}  // namespace seqkern::cuda
