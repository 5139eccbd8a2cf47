// merge_attention. A launch takes four parts. With more, its first is the result so far, which waits in f32.
#include <array>

#include "backend/workspace.h"
#include "gpu/as_const.h"
#include "gpu/reject_f64.h"
#include "opencl/attention/rows.h"
#include "opencl/attention/select.h"

namespace seqkern::opencl {
namespace {

constexpr size_t kParts = 4;

struct Carry {
  HeadsView out;
  std::array<HeadsView, 2> lses;  // In turns: a row's work-items all read the one, and one writes the other.
};

Carry take_carry(const MergeAttentionProblem& problem, WorkspaceCarver& carver) {
  if (problem.outs.size() <= kParts) return {};
  const auto take = [&](int64_t channels) -> HeadsView {
    const int64_t head_size = problem.q_len * channels;
    return {carver.take<float>(problem.batch * problem.heads, head_size),
            DType::kF32,
            sizeof(float),
            problem.heads * head_size,
            head_size,
            channels,
            1};
  };
  return {take(problem.value_dim), {take(1), take(1)}};
}

void merge(const Backend& backend, const MergeAttentionProblem& problem, std::byte* workspace) {
  WorkspaceCarver carver(workspace);
  const Carry carry = take_carry(problem, carver);
  const int64_t rows = problem.batch * problem.heads * problem.q_len;
  for (size_t next = 0, round = 0; next < problem.outs.size(); ++round) {
    std::array<ConstHeadsView, kParts> outs{};
    std::array<ConstHeadsView, kParts> lses{};
    if (round > 0) {
      outs[0] = gpu::as_const(carry.out);
      lses[0] = gpu::as_const(carry.lses[(round - 1) % 2]);
    }
    for (size_t part = round > 0 ? 1 : 0; part < kParts && next < problem.outs.size(); ++part, ++next) {
      outs[part] = heads_view(problem.outs[next]);
      lses[part] = heads_view(problem.lses[next]);
    }
    const bool is_last = next == problem.outs.size();
    attention::launch_on_rows(
        queue_of(backend), "merge_parts", rows * attention::kRowLanes, outs[0], lses[0], outs[1], lses[1],
        outs[2], lses[2], outs[3], lses[3], is_last ? problem.out : carry.out,
        is_last ? problem.lse : carry.lses[round % 2], rows, problem.heads, problem.q_len, problem.value_dim);
  }
}

}  // namespace

Kernel<MergeAttentionProblem> select_kernel(const MergeAttentionProblem& problem) {
  gpu::reject_f64("merge_attention", "opencl", problem.out.dtype);
  WorkspaceCarver sizer;
  take_carry(problem, sizer);
  return {"opencl_merge", sizer.size(), merge};
}

}  // namespace seqkern::opencl
