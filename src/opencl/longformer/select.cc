// Longformer as sweeps of the attention engine. The first sweep of a result writes all its rows.
#include "opencl/longformer/select.h"

#include <vector>

#include "opencl/attention/engine.h"
#include "opencl/longformer/token_index.h"

namespace seqkern::opencl {
namespace {

using attention::Engine;
using attention::Quantity;
using attention::role_set;
using attention::Selection;
using attention::Sweep;

constexpr int kOrdinary = role_set({TokenRole::kOrdinary});
constexpr int kGlobal = role_set({TokenRole::kGlobal});

// From the queries' side.
constexpr Selection kOrdinaryQueries{kOrdinary, false, kOrdinary, true};
constexpr Selection kGlobalQueries{kGlobal, true, kOrdinary | kGlobal, false};
// From the keys' side: of k and v, which ordinary queries see, and of their global twins.
constexpr Selection kOrdinaryKeys{kOrdinary, false, kOrdinary, false};
constexpr Selection kGlobalKeys{kGlobal, true, kOrdinary, false};
constexpr Selection kKeysOfGlobalQueries{kOrdinary | kGlobal, false, 0, true};
constexpr Selection kNothing{0, false, 0, false};

int64_t compact_rows(const TokenRoles& roles) { return roles.compact_global_q ? roles.global_q_rows : -1; }

std::vector<Sweep> sweeps_of(const LongformerProblem& problem) {
  const AttentionProblem& ordinary = problem.ordinary;
  std::vector<Sweep> sweeps{{&ordinary, Quantity::kOut, ordinary.out, ordinary.lse, {}, kOrdinaryQueries}};
  if (problem.roles.is_global) {
    sweeps.push_back({&problem.global,
                      Quantity::kOut,
                      ordinary.out,
                      ordinary.lse,
                      {},
                      kGlobalQueries,
                      compact_rows(problem.roles)});
  }
  for (Sweep& sweep : sweeps) sweep.remainder = ordinary.out_remainder;
  return sweeps;
}

std::vector<Sweep> sweeps_of(const LongformerBackwardProblem& problem) {
  const AttentionBackwardProblem& ordinary = problem.ordinary;
  const AttentionBackwardProblem& global = problem.global;
  const bool has_globals = static_cast<bool>(problem.roles.is_global);
  std::vector<Sweep> sweeps;
  const auto add = [&](const AttentionBackwardProblem& part, Quantity quantity, const HeadsView& gradient,
                       Selection selection, bool accumulates = false) {
    const int64_t rows = &part == &global ? compact_rows(problem.roles) : -1;
    if ((gradient || quantity == Quantity::kTerms) &&
        (has_globals || !(selection.gathers_rows || accumulates))) {
      sweeps.push_back({&part, quantity, gradient, {}, ordinary.dout, selection, rows, accumulates});
    }
  };
  add(ordinary, Quantity::kTerms, {}, kOrdinaryQueries);
  add(global, Quantity::kTerms, {}, kGlobalQueries);
  add(ordinary, Quantity::kDq, ordinary.dq, kOrdinaryQueries);
  if (!problem.shares_dq) add(global, Quantity::kDq, global.dq, kNothing);
  add(global, Quantity::kDq, global.dq, kGlobalQueries);
  const auto add_for_keys = [&](Quantity quantity, const HeadsView& gradient, const HeadsView& twin,
                                bool is_shared) {
    add(ordinary, quantity, gradient, kOrdinaryKeys);
    add(ordinary, quantity, gradient, kGlobalKeys);
    add(global, quantity, twin, kKeysOfGlobalQueries, is_shared);
  };
  add_for_keys(Quantity::kDk, ordinary.dk, global.dk, problem.shares_dk);
  add_for_keys(Quantity::kDv, ordinary.dv, global.dv, problem.shares_dv);
  return sweeps;
}

template <class Problem>
void run(const Backend& backend, const Problem& problem, std::byte* workspace) {
  const Queue& queue = queue_of(backend);
  WorkspaceCarver carver(workspace);
  const longformer::TokenIndex index(problem.ordinary, problem.roles, carver);
  Engine(queue.device(), problem.ordinary, attention::as_backward(problem.ordinary), sweeps_of(problem),
         carver)
      .run(queue, index.build(queue));
}

template <class Problem>
Kernel<Problem> sweeping_kernel(const char* operator_name, const Problem& problem, const DeviceInfo& device) {
  attention::check_supported(operator_name, problem.ordinary);
  WorkspaceCarver sizer;
  const longformer::TokenIndex index(problem.ordinary, problem.roles, sizer);
  const std::vector<Sweep> sweeps = sweeps_of(problem);
  const Engine layout(device, problem.ordinary, attention::as_backward(problem.ordinary), sweeps, sizer);
  return {"opencl_tiles", sizer.size(), run<Problem>};
}

}  // namespace

Kernel<LongformerProblem> select_kernel(const LongformerProblem& problem, const DeviceInfo& device) {
  return sweeping_kernel("longformer_attention", problem, device);
}

Kernel<LongformerBackwardProblem> select_kernel(const LongformerBackwardProblem& problem,
                                                const DeviceInfo& device) {
  return sweeping_kernel("longformer_attention_backward", problem, device);
}

}  // namespace seqkern::opencl
