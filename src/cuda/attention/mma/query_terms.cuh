// One query's terms, for any type and strides.
#pragma once

#include "cuda/attention/dot_product.cuh"
#include "cuda/attention/mma/parameters.h"
#include "cuda/element.cuh"
#include "cuda/lanes.cuh"

namespace seqkern::cuda::mma {

inline constexpr int kLanesPerQuery = 8;

// A lane's share of the dot product of two rows of 16-byte pieces.
template <class T>
__device__ __forceinline__ float dot_of_pieces(const void* first, const void* second, int channels) {
  float sum = 0;
#pragma unroll 2
  for (int piece = threadIdx.x % kLanesPerQuery; piece < channels / 8; piece += kLanesPerQuery) {
    sum += dot<T>(static_cast<const uint4*>(first)[piece], static_cast<const uint4*>(second)[piece]);
  }
  return sum;
}

// Neighbouring lanes share a query, and whole warps call this.
__device__ __forceinline__ QueryTerms terms_of(const AttentionBackwardProblem& problem, bool in_pieces,
                                               int item, int head, int query) {
  const float lse = *static_cast<const float*>(problem.lse.at(item, head, query));

  float delta = 0;
  if (in_pieces) {
    const void* dout = problem.dout.at(item, head, query);
    const void* out = problem.out.at(item, head, query);
    delta = problem.dtype == DType::kF16 ? dot_of_pieces<Float16>(dout, out, problem.value_dim)
                                         : dot_of_pieces<BFloat16>(dout, out, problem.value_dim);
  } else {
#pragma unroll 4
    for (int channel = threadIdx.x % kLanesPerQuery; channel < problem.value_dim; channel += kLanesPerQuery) {
      delta += load(problem.dout, problem.dout.offset(item, head, query, channel)) *
               load(problem.out, problem.out.offset(item, head, query, channel));
    }
  }
  delta = sum_over_lanes(delta, kLanesPerQuery);
  if (problem.dlse) delta -= *static_cast<const float*>(problem.dlse.at(item, head, query));
  return lse == -INFINITY ? QueryTerms{INFINITY, 0} : QueryTerms{lse, delta};
}

// Several groups of lanes may take the same query.
__device__ __forceinline__ void write_query_terms(const AttentionBackwardProblem& problem, bool in_pieces,
                                                  QueryTerms* terms, int item, int head, int query) {
  const QueryTerms own = terms_of(problem, in_pieces, item, head, query);
  if (threadIdx.x % kLanesPerQuery == 0) terms[(item * problem.q_heads + head) * problem.q_len + query] = own;
}

}  // namespace seqkern::cuda::mma
