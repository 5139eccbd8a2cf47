#include "cuda/attention/mma/parameters.h"
#include "cuda/attention/query_terms.cuh"
#include "cuda/launch.cuh"

namespace seqkern::cuda::mma {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerBlock = kThreads / kLanesPerQuery;

__global__ void __launch_bounds__(kThreads)
    query_terms_kernel(const __grid_constant__ AttentionBackwardProblem problem, float late, bool in_pieces,
                       Terms* terms) {
  const auto runs = static_cast<unsigned>(ceil_div(problem.q_len, kRowsPerBlock));
  const unsigned matrix = blockIdx.x / runs;
  const unsigned item = matrix / static_cast<unsigned>(problem.q_heads);
  const unsigned head = matrix % static_cast<unsigned>(problem.q_heads);
  const int own = blockIdx.x % runs * kRowsPerBlock + threadIdx.x / kLanesPerQuery;
  write_query_terms(problem, late, in_pieces, terms, item, head, lesser(own, problem.q_len - 1));
}

}  // namespace

void launch_query_terms(const Queue& queue, const AttentionBackwardProblem& problem, Terms* terms) {
  const int64_t blocks = stored_items(problem) * problem.q_heads * ceil_div(problem.q_len, kRowsPerBlock);
  launch(queue, query_terms_kernel, {blocks, kThreads}, problem, score_rule_of(problem).late,
         has_terms_in_pieces(problem), terms);
}

}  // namespace seqkern::cuda::mma
