// Longformer attention, forward or backward, as two passes of the attention kernel `Pass`.
//
// The first takes the ordinary rows over their band, in which the global tokens are masked, and then over the
// gathered global keys. It leaves zeros in the other rows. The second takes the global rows over all keys.
#pragma once

#include "cpu/attention/result_row.h"
#include "cpu/job.h"
#include "cpu/longformer/token_index.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Pass, class Problem>
class Longformer {
  static constexpr bool kIsBackward = std::is_same_v<Problem, LongformerBackwardProblem>;

 public:
  Longformer(const Problem& problem, const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem), threads_(threads), index_(problem.ordinary, problem.roles, carver) {
    // The global tokens are counted only when the kernel runs, so make room for any capacity.
    size_t bytes = 0;
    const int64_t most_globals = problem.roles.is_global ? lesser(problem.roles.global_q_rows, length()) : 0;
    for (int64_t capacity = kLeastCapacity; capacity <= capacity_for(most_globals); capacity *= 2) {
      with_passes(capacity, nullptr,
                  [&](const Pass& /*pass*/, size_t size) { bytes = greater(bytes, size); });
    }
    pass_memory_ = carver.take<std::byte>(static_cast<int64_t>(bytes));
  }

  void run() const {
    const int64_t capacity = capacity_for(index_.build());
    if constexpr (kIsBackward) {
      if (problem_.global.dq && !problem_.shares_dq) clear_global_dq();
    }
    with_passes(capacity, pass_memory_, [](Pass& pass, size_t /*size*/) { pass.run(); });
  }

 private:
  static constexpr int64_t kLeastCapacity = 16;

  static int64_t capacity_for(int64_t globals) {
    int64_t capacity = kLeastCapacity;
    while (capacity < globals) capacity *= 2;
    return capacity;
  }

  int64_t length() const { return problem_.ordinary.k_len; }

  // Calls body(pass, its workspace's size) for each pass in turn. They use the same memory.
  template <class Body>
  void with_passes(int64_t capacity, std::byte* memory, Body body) const {
    const auto with_pass = [&](auto part, ConstHeadsView visible_keys, const Gathering& gathering) {
      part.mask = visible_keys;
      WorkspaceCarver carver(memory);
      Pass pass(part, threads_, carver, gathering);
      body(pass, carver.size());
    };
    const TokenLists globals = index_.globals(capacity);
    with_pass(problem_.ordinary, index_.ordinary_keys(),
              {.extra_keys = globals, .is_live = index_.is_ordinary()});
    Gathering global_rows{.queries = globals, .compact_queries = problem_.roles.compact_global_q};
    if constexpr (kIsBackward) {
      global_rows.adds_to_dk = problem_.shares_dk;
      global_rows.adds_to_dv = problem_.shares_dv;
    }
    with_pass(problem_.global, index_.present_keys(), global_rows);
  }

  // The second pass writes only the rows of global tokens.
  void clear_global_dq() const {
    const auto& part = problem_.global;
    const int64_t heads = part.batch * part.q_heads;
    const int64_t rows = problem_.roles.global_q_rows;
    const int workers = threads_.workers_for(heads, 4 * static_cast<double>(heads * rows * part.head_dim));
    threads_.for_each(workers, heads, [&](int /*worker*/, int64_t task) {
      write_zeros<typename Pass::Real>(part.dq, task / part.q_heads, task % part.q_heads, {0, rows},
                                       part.head_dim);
    });
  }

  const Problem& problem_;
  const Threads& threads_;
  TokenIndex index_;
  std::byte* pass_memory_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
