#include "cuda/attention/select.h"

#include <initializer_list>

#include "backend/attention/by_length.h"
#include "cuda/attention/backward_stages.h"
#include "cuda/attention/hopper/backward.h"
#include "cuda/attention/hopper/forward.h"
#include "cuda/attention/hopper/narrow/decode.h"
#include "cuda/attention/key_gaps.h"
#include "cuda/attention/mask_tiles.h"
#include "cuda/attention/merge.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/page_table.h"
#include "cuda/attention/small_inputs.h"
#include "cuda/attention/warp_decode/decode.h"
#include "gpu/reject_f64.h"

namespace seqkern::cuda {
namespace {

template <class Problem>
struct Family {
  CudaPath path;
  Candidate<Problem> (*offer)(const Problem& problem, const DeviceInfo& device);
};

// The last family takes everything.
template <class Problem>
Kernel<Problem> first_offer(std::initializer_list<Family<Problem>> families, const Problem& problem,
                            const DeviceInfo& device, CudaPath path) {
  Candidate<Problem> kernel;
  for (const Family<Problem>& family : families) {
    if (!kernel && family.path <= path) kernel = family.offer(problem, device);
  }
  return kernel.value();
}

Range few_queries(const AttentionInputs& inputs) {
  return {0, greater(kFewPackedRows / inputs.group_size(), 1) + 1};
}

}  // namespace

void check_support(const char* operator_name, const AttentionInputs& inputs) {
  gpu::reject_f64(operator_name, "cuda", inputs.dtype);
  if (mma::fits_indices(inputs)) return;
  Checker{operator_name}.fail<BackendError>(
      "the cuda back end has no kernel for ", inputs.batch, " items of ", inputs.q_heads, " heads, ",
      inputs.q_len, " queries and ", inputs.k_len,
      " keys, expected fewer than 2^29 keys, 2^29 queries per key head, 2^29 columns of distance_bias, and "
      "2^31 tiles in all");
}

// Among long sequences that attend to themselves, the short ones take no time to speak of.
Candidate<AttentionProblem> select_by_length(const Backend& backend, const AttentionProblem& problem) {
  if (!ByLength<few_queries>::may_need_both(problem) || has_few_rows(problem, kFewPackedRows) ||
      (attends_to_itself(problem) && !problem.batch_invariant &&
       typical_queries(problem) >= few_queries(problem).end))
    return std::nullopt;
  return ByLength<few_queries>::kernel(backend, problem);
}

Kernel<AttentionProblem> select_kernel(const AttentionProblem& problem, const DeviceInfo& device,
                                       CudaPath path) {
  check_support("attention", problem);
  auto kernel = first_offer<AttentionProblem>(
      {
          {CudaPath::kHopper, hopper_decoding},
          {CudaPath::kHopper, warp_decoding<CudaPath::kHopper>},
          {CudaPath::kAmpere, warp_decoding<CudaPath::kAmpere>},
          {CudaPath::kHopper, latent_decoding},
          {CudaPath::kAmpere, decoding_attention},
          {CudaPath::kHopper, hopper_attention},
          {CudaPath::kAmpere, ampere_attention},
          {CudaPath::kPlain, plain_attention},
      },
      problem, device, path);
  kernel.workspace_size += small_inputs_size(problem) + narrow_pages_size(problem) +
                           mask_tiles_size(problem) + spoiled_keys_size(problem);
  return kernel;
}

Kernel<AttentionBackwardProblem> select_kernel(const AttentionBackwardProblem& problem,
                                               const DeviceInfo& device, CudaPath path) {
  check_support("attention_backward", problem);
  const BackwardStages stages(problem);
  auto kernel = first_offer<AttentionBackwardProblem>(
      {
          {CudaPath::kHopper, hopper_attention_backward},
          {CudaPath::kAmpere, ampere_attention_backward},
          {CudaPath::kPlain, plain_attention_backward},
      },
      stages.problem(), device, path);
  kernel.workspace_size = small_inputs_size(problem) + mask_tiles_size(problem) + spoiled_keys_size(problem) +
                          stages.workspace_size(kernel.workspace_size);
  return kernel;
}

Kernel<MergeAttentionProblem> select_kernel(const MergeAttentionProblem& problem) {
  gpu::reject_f64("merge_attention", "cuda", problem.out.dtype);
  return plain_merge_attention(problem);
}

}  // namespace seqkern::cuda
