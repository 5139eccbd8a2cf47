#include "cuda/longformer/mma_rows.h"

#include <algorithm>

#include "cuda/attention/mma/operands.h"
#include "cuda/longformer/early_rows.h"
#include "cuda/longformer/gathered_rows.h"

namespace seqkern::cuda {
namespace longformer {
namespace {

using mma::Pass;

template <class Problem>
bool fits_ampere(const Problem& problem) {
  return mma::fits_ampere_tiles(problem) && problem.head_dim <= kMostChannels;
}

TokenPass band_pass(const AttentionInputs& ordinary, const TokenIndex& index, bool visits_globals) {
  return {.index = index,
          .is_ordinary = true,
          .visits_tokens = true,
          .visits_globals = visits_globals,
          .reach = static_cast<int>(lesser(ordinary.visibility.left, index.length))};
}

TokenPass gathered_pass(const TokenIndex& index, bool is_ordinary, bool compact_q) {
  return {.index = index,
          .is_ordinary = is_ordinary,
          .gathers_rows = true,
          .visits_tokens = true,
          .reach = index.length,
          .compact_q = compact_q};
}

void launch(const Queue& queue, const mma::Variant& variant, const mma::ForwardParameters& parameters,
            const TokenPass& pass) {
  mma::with_format(variant.format, [&](auto format) {
    launch_forward<decltype(format)::value>(queue, variant, parameters, pass);
  });
}

void launch(const Queue& queue, const mma::Variant& variant, const mma::BackwardParameters& parameters,
            const TokenPass& pass) {
  mma::with_format(variant.format, [&](auto format) {
    launch_backward<decltype(format)::value>(queue, variant, parameters, pass);
  });
}

// Runs a pass whose rows are all tokens.
template <class Parameters>
void launch_over_tokens(const Queue& queue, Pass kind, CudaPath path, Parameters parameters,
                        const TokenPass& pass) {
  const AttentionInputs& inputs = parameters.problem;
  const mma::Variant variant = mma::variant_of(kind, path, inputs);
  parameters.work = mma::work_of(variant, inputs, inputs.batch, inputs.k_len, inputs.head_dim);
  launch(queue, variant, parameters, pass);
}

// Each tile of rows reads all keys, so beyond two narrow tiles a wide one is faster.
constexpr int kMostNarrowRows = 32;

// With this many blocks to a head, a narrow pass always splits its keys, and so writes only slots.
constexpr int kFewestEarlySplits = 4;

// Whether a pass starts beside the Hopper kernel of the ordinary rows. Short heads are not worth their slots.
bool starts_early(Pass kind, CudaPath path, const AttentionInputs& inputs) {
  return kind == Pass::kDecode && path == CudaPath::kHopper &&
         inputs.k_len >= int64_t{kFewestEarlySplits} * 256;
}

// A pass whose rows are the global tokens: one wave of blocks, with slots for the results of each.
class GatheredPass {
 public:
  GatheredPass(Pass kind, CudaPath path, const AttentionInputs& inputs, const DeviceInfo& device,
               std::byte* workspace = nullptr)
      : is_early_(starts_early(kind, path, inputs)),
        variant_(mma::variant_of(kind, path, inputs)),
        work_(mma::work_of(variant_, inputs, inputs.batch, 1, inputs.head_dim)) {
    const mma::Tiling tiling = variant_.tiling();
    const int64_t blocks = mma::resident_blocks(variant_, device) * device.multiprocessors / work_.blocks();
    const int64_t most = lesser(ceil_div(inputs.k_len, tiling.columns), mma::SplitResults::kMaxCount);
    splits_.count = static_cast<int>(clamped(blocks, is_early_ ? kFewestEarlySplits : 1, most));
    splits_.width = mma::SplitResults::width_for(inputs.head_dim);
    work_.tiles = Divisor(splits_.count);
    if (splits_.count == 1) return;
    WorkspaceCarver carver(workspace);
    const int64_t slots = inputs.batch * inputs.q_heads * splits_.count * tiling.rows();
    splits_.values = carver.take<float>(slots, splits_.width);
    if (kind == Pass::kForward || kind == Pass::kDecode)
      splits_.rows = carver.take<mma::SplitResults::Row>(slots);
    if (kind == Pass::kKeyGradient) dv_slots_ = carver.take<float>(slots, splits_.width);
    workspace_size_ = carver.size();
  }

  size_t workspace_size() const { return workspace_size_; }

  void run(const Queue& queue, mma::ForwardParameters parameters, const TokenPass& pass) const {
    parameters.work = work_;
    parameters.splits = splits_;
    if (is_early_) {
      launch_early_forward(queue, variant_, parameters, pass);
    } else {
      launch(queue, variant_, parameters, pass);
    }
    const AttentionProblem& problem = parameters.problem;
    merge_gathered_rows(
        queue, problem, pass,
        {splits_, variant_.tiling().rows(), parameters.scaling.late, problem.out, problem.lse, false});
  }

  void run(const Queue& queue, mma::BackwardParameters parameters, const TokenPass& pass) const {
    parameters.work = work_;
    parameters.splits = splits_;
    parameters.dv_slots = dv_slots_;
    launch(queue, variant_, parameters, pass);
    const AttentionBackwardProblem& problem = parameters.problem;
    const auto add_up = [&](float* slots, const HeadsView& gradient, bool is_compact) {
      merge_gathered_rows(queue, problem, pass,
                          {{splits_.count, splits_.width, nullptr, slots},
                           variant_.tiling().rows(),
                           1,
                           gradient,
                           {},
                           is_compact});
    };
    if (variant_.pass != Pass::kKeyGradient) return add_up(splits_.values, problem.dq, pass.compact_q);
    add_up(splits_.values, problem.dk, false);
    add_up(dv_slots_, problem.dv, false);
  }

 private:
  bool is_early_;
  mma::Variant variant_;
  mma::Work work_;
  mma::SplitResults splits_{};
  float* dv_slots_ = nullptr;
  size_t workspace_size_ = 0;
};

// The workspace of a backward holds the queries' terms, and then the slots of a gathered pass.
struct BackwardPlan {
  WorkspaceCarver carver;
  mma::QueryTerms* terms;
  mma::BackwardParameters parameters;

  explicit BackwardPlan(const AttentionBackwardProblem& problem, std::byte* workspace = nullptr)
      : carver(workspace),
        terms(carver.take<mma::QueryTerms>(problem.batch * problem.q_heads, problem.q_len)),
        parameters{problem, mma::scaling_of(problem), {}, terms, {}, {}, {}} {}
};

template <CudaPath kPath>
void run_ordinary_forward(const Queue& queue, const AttentionProblem& problem, const TokenIndex& index,
                          std::byte* /*workspace*/) {
  launch_over_tokens(queue, Pass::kForward, kPath,
                     mma::ForwardParameters{problem, mma::scaling_of(problem), {}, {}},
                     band_pass(problem, index, true));
}

template <CudaPath kPath>
void run_ordinary_backward(const Queue& queue, const AttentionBackwardProblem& problem,
                           const TokenIndex& index, std::byte* workspace) {
  if (!problem.dq && !problem.dk && !problem.dv) return;
  const BackwardPlan plan(problem, workspace);
  mma::launch_query_terms(queue, problem, plan.terms);
  if (problem.dq)
    launch_over_tokens(queue, Pass::kQueryGradient, kPath, plan.parameters, band_pass(problem, index, true));
  if (problem.dk || problem.dv) {
    launch_over_tokens(queue, Pass::kKeyGradient, kPath, plan.parameters, band_pass(problem, index, false));
    GatheredPass(Pass::kKeyGradient, kPath, problem, queue.device, workspace + plan.carver.size())
        .run(queue, plan.parameters, gathered_pass(index, true, false));
  }
}

template <CudaPath kPath>
RowsKernel<AttentionBackwardProblem> ordinary_backward(const AttentionBackwardProblem& problem,
                                                       const DeviceInfo& device) {
  return {cuda_path_name(kPath).data(),
          BackwardPlan(problem).carver.size() +
              GatheredPass(Pass::kKeyGradient, kPath, problem, device).workspace_size(),
          run_ordinary_backward<kPath>};
}

// The passes that can compute the global rows, or their dq. Only the device knows which one an item needs.
struct GlobalQueries {
  Pass narrow;
  Pass wide;

  size_t workspace_size(const AttentionInputs& global, const DeviceInfo& device) const {
    const auto size_of = [&](Pass kind, CudaPath path) {
      return GatheredPass(kind, path, global, device).workspace_size();
    };
    return std::max({size_of(wide, CudaPath::kPlain),
                     global.head_dim > kMostChannels
                         ? 0
                         : std::max(size_of(narrow, CudaPath::kHopper), size_of(wide, CudaPath::kAmpere))});
  }

  template <class Parameters>
  void run(const Queue& queue, CudaPath path, const Parameters& parameters, const TokenRoles& roles,
           const TokenIndex& index, std::byte* workspace) const {
    TokenPass pass = gathered_pass(index, false, roles.compact_global_q);
    if (path != CudaPath::kPlain) {
      TokenPass few = pass;
      few.most_globals = kMostNarrowRows;
      GatheredPass(narrow, path, parameters.problem, queue.device, workspace).run(queue, parameters, few);
      pass.fewest_globals = kMostNarrowRows + 1;
    }
    if (roles.global_q_rows < pass.fewest_globals) return;
    GatheredPass(wide, path, parameters.problem, queue.device, workspace).run(queue, parameters, pass);
  }
};

constexpr GlobalQueries kGlobalForward{Pass::kDecode, Pass::kForward};
constexpr GlobalQueries kGlobalGradient{Pass::kDecodeGradient, Pass::kQueryGradient};

template <class Problem>
CudaPath path_for(const Problem& problem, CudaPath cap) {
  return fits_ampere(problem) ? cap : CudaPath::kPlain;
}

}  // namespace
}  // namespace longformer

RowsCandidate<AttentionProblem> ampere_longformer(const AttentionProblem& ordinary,
                                                  const DeviceInfo& /*device*/) {
  if (!longformer::fits_ampere(ordinary)) return std::nullopt;
  return {{"ampere", 0, longformer::run_ordinary_forward<CudaPath::kAmpere>}};
}

RowsCandidate<AttentionProblem> plain_longformer(const AttentionProblem& /*ordinary*/,
                                                 const DeviceInfo& /*device*/) {
  return {{"plain", 0, longformer::run_ordinary_forward<CudaPath::kPlain>}};
}

RowsCandidate<AttentionBackwardProblem> ampere_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& device) {
  if (!longformer::fits_ampere(ordinary)) return std::nullopt;
  return longformer::ordinary_backward<CudaPath::kAmpere>(ordinary, device);
}

RowsCandidate<AttentionBackwardProblem> plain_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                  const DeviceInfo& device) {
  return longformer::ordinary_backward<CudaPath::kPlain>(ordinary, device);
}

size_t global_rows_workspace_size(const LongformerProblem& problem, const DeviceInfo& device) {
  return longformer::kGlobalForward.workspace_size(problem.global, device);
}

size_t global_rows_workspace_size(const LongformerBackwardProblem& problem, const DeviceInfo& device) {
  return longformer::BackwardPlan(problem.global).carver.size() +
         longformer::kGlobalGradient.workspace_size(problem.global, device);
}

int multiprocessors_for_global_rows(const LongformerProblem& problem, const DeviceInfo& device,
                                    CudaPath path) {
  using namespace longformer;
  const AttentionProblem& global = problem.global;
  if (!problem.roles.is_global || !starts_early(kGlobalForward.narrow, path_for(global, path), global))
    return 0;
  // The global rows take as long as this many more keys in every ordinary row would. What they have left at
  // the end runs on the whole device.
  constexpr int64_t kCostInKeys = 78;
  const int64_t keys = lesser(2 * lesser(problem.ordinary.visibility.left, global.k_len), global.k_len) + 128;
  return static_cast<int>(device.multiprocessors * kCostInKeys / (kCostInKeys + keys));
}

void launch_global_rows(const Queue& queue, CudaPath path, const LongformerProblem& problem,
                        const TokenIndex& index, std::byte* workspace) {
  using namespace longformer;
  if (!problem.roles.is_global) return;
  const mma::ForwardParameters parameters{problem.global, mma::scaling_of(problem.global), {}, {}};
  kGlobalForward.run(queue, path_for(problem.global, path), parameters, problem.roles, index, workspace);
}

void launch_global_rows(const Queue& queue, CudaPath path, const LongformerBackwardProblem& problem,
                        const TokenIndex& index, std::byte* workspace) {
  using namespace longformer;
  const AttentionBackwardProblem& global = problem.global;
  const bool has_globals = static_cast<bool>(problem.roles.is_global);
  path = path_for(global, std::min(path, CudaPath::kAmpere));
  const BackwardPlan plan(global, workspace);

  if (has_globals) launch_global_terms(queue, global, index, plan.terms);
  if (global.dq && !problem.shares_dq)
    clear_query_gradient(queue, global, index, problem.roles.global_q_rows);
  if (global.dq && has_globals)
    kGlobalGradient.run(queue, path, plan.parameters, problem.roles, index, workspace + plan.carver.size());
  if ((global.dk && (has_globals || !problem.shares_dk)) ||
      (global.dv && (has_globals || !problem.shares_dv))) {
    launch_over_tokens(queue, Pass::kKeyGradient, path, plan.parameters,
                       {.index = index,
                        .visits_globals = true,
                        .compact_q = problem.roles.compact_global_q,
                        .adds_dk = problem.shares_dk,
                        .adds_dv = problem.shares_dv});
  }
}

}  // namespace seqkern::cuda
