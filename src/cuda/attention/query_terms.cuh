// A query's terms, and the weights that they give back, for every family's backward.
#pragma once

#include "backend/attention/query_terms.h"
#include "cuda/attention/pieces.h"
#include "cuda/attention/span.h"
#include "cuda/element.cuh"
#include "cuda/exponential.cuh"
#include "cuda/lanes.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda {

using Terms = QueryTerms<float>;

// No weight passes 1, also where the terms came from a kernel that rounds its scores otherwise.
__device__ __forceinline__ float not_positive(float exponent) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(exponent));
  return exponent;
}

// For a score less its shift. `to_log2` is the late factor times log2(e).
__device__ __forceinline__ float recomputed_weight(float shifted, float log_sum, float to_log2) {
  return fast_exp2(not_positive(fmaf(shifted, to_log2, -log_sum)));
}

// Two channels of dout times those of out with their remainders.
template <class T>
__device__ __forceinline__ float dot(uint32_t dout, uint32_t out, uint32_t remainders) {
  const float2 rest = unpack<BFloat16>(remainders);
  return unpack<T>(dout).x * (unpack<T>(out).x + rest.x) + unpack<T>(dout).y * (unpack<T>(out).y + rest.y);
}

// The same for the 8 channels from `channel` on, of 16-bit rows in whole pieces.
template <class T>
__device__ __forceinline__ float dot_of_piece(const AttentionBackwardProblem& problem, int origin, int head,
                                              int query, int channel) {
  const auto piece_of = [&](const ConstHeadsView& view) {
    return reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(view.data) +
                                          view.offset(origin, head, query) + channel);
  };
  const uint4 dout = *piece_of(problem.dout);
  const uint4 out = __ldcs(piece_of(problem.out));
  const uint4 rest = problem.out_remainder ? __ldcs(piece_of(problem.out_remainder)) : uint4{};
  return dot<T>(dout.x, out.x, rest.x) + dot<T>(dout.y, out.y, rest.y) + dot<T>(dout.z, out.z, rest.z) +
         dot<T>(dout.w, out.w, rest.w);
}

inline bool has_terms_in_pieces(const AttentionBackwardProblem& problem) {
  return problem.out.element_size == 2 && has_whole_pieces(problem.out, problem.value_dim) &&
         has_whole_pieces(problem.out_remainder, problem.value_dim) &&
         has_whole_pieces(problem.dout, problem.value_dim);
}

// For any type and strides. kLanes neighbouring lanes share a query, and whole warps call this.
template <int kLanes>
__device__ __forceinline__ float dout_dot_out(const AttentionBackwardProblem& problem, bool in_pieces,
                                              int origin, int head, int query) {
  float sum = 0;
  if (in_pieces) {
#pragma unroll 2
    for (int channel = threadIdx.x % kLanes * 8; channel < problem.value_dim; channel += kLanes * 8) {
      sum += problem.dtype == DType::kF16 ? dot_of_piece<Float16>(problem, origin, head, query, channel)
                                          : dot_of_piece<BFloat16>(problem, origin, head, query, channel);
    }
  } else {
#pragma unroll 4
    for (int channel = threadIdx.x % kLanes; channel < problem.value_dim; channel += kLanes) {
      const auto element_of = [&](const ConstHeadsView& view) {
        return load(view, view.offset(origin, head, query, channel));
      };
      sum += element_of(problem.dout) *
             (element_of(problem.out) + (problem.out_remainder ? element_of(problem.out_remainder) : 0));
    }
  }
  return sum_over_lanes(sum, kLanes);
}

// The forward's lse of a row, and its gradient.
struct RowLse {
  float value = -INFINITY;
  float gradient = 0;

  RowLse() = default;
  __device__ __forceinline__ RowLse(const AttentionBackwardProblem& problem, int origin, int head, int query)
      : value(*static_cast<const float*>(problem.lse.at(origin, head, query))),
        gradient(problem.dlse ? *static_cast<const float*>(problem.dlse.at(origin, head, query)) : 0) {}
};

// After the refining pass. Beside 16-bit inputs only a coarse row needs a shift, and no other has one.
__device__ __forceinline__ Terms terms_of(const AttentionBackwardProblem& problem, float late, int origin,
                                          int head, int query, RowLse lse, float dout_dot_out) {
  const Refinement refinement(problem);
  const bool needs_no_shift = problem.q.element_size == 2 && !refinement.is_coarse(lse.value);
  const float log_sum = lse.value * kLog2e;
  if (needs_no_shift && !refinement.refines(lse.value))
    return lse.value == -INFINITY ? Terms::of_empty_row() : Terms{log_sum, dout_dot_out - lse.gradient, 0};
  const Terms terms = refinement.terms(lse.value, late, dout_dot_out, lse.gradient, [&] {
    return static_cast<const Terms*>(problem.refined_terms)[row_index(problem, origin, head, query)];
  });
  return needs_no_shift ? Terms{log_sum, terms.delta, 0} : terms;
}

// Every family calls it for every row.
__device__ __forceinline__ void write_sink_gradient(const AttentionBackwardProblem& problem, float late,
                                                    int origin, int head, int query, RowLse lse,
                                                    const Terms& terms) {
  if (!problem.sink_gradients) return;
  problem.sink_gradients[row_index(problem, origin, head, query)] =
      terms.sink_gradient(static_cast<float>(problem.sinks.real(head)), lse.value, lse.gradient, late);
}

inline constexpr int kLanesPerQuery = 8;

__device__ __forceinline__ Terms terms_of(const AttentionBackwardProblem& problem, float late, bool in_pieces,
                                          int origin, int head, int query) {
  const RowLse lse(problem, origin, head, query);
  return terms_of(problem, late, origin, head, query, lse,
                  dout_dot_out<kLanesPerQuery>(problem, in_pieces, origin, head, query));
}

// Several groups of lanes may take the same query.
__device__ __forceinline__ void write_query_terms(const AttentionBackwardProblem& problem, float late,
                                                  bool in_pieces, Terms* terms, int origin, int head,
                                                  int query) {
  const Terms own = terms_of(problem, late, in_pieces, origin, head, query);
  if (threadIdx.x % kLanesPerQuery != 0) return;
  terms[row_index(problem, origin, head, query)] = own;
  write_sink_gradient(problem, late, origin, head, query, {problem, origin, head, query}, own);
}

}  // namespace seqkern::cuda
