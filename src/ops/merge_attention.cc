// The checks and messages of merge_attention.
#include <vector>

#include "backend/attention_problem.h"
#include "ops/checks.h"
#include "ops/plan.h"
#include "ops/reduction.h"
#include "seqkern/attention.h"

namespace seqkern {
namespace {

struct NoOptions {};

}  // namespace

template <>
struct Operator<MergeAttentionTensors> : OperatorDefaults<MergeAttentionProblem> {
  static constexpr Checker kCheck{"merge_attention"};

  static std::vector<Argument> arguments(const MergeAttentionTensors& tensors) {
    std::vector<Argument> all;
    for (const ConstTensor& out : tensors.outs) all.emplace_back("a part of outs", Argument::kInput, out);
    for (const ConstTensor& lse : tensors.lses) all.emplace_back("a part of lses", Argument::kInput, lse);
    all.emplace_back("out", Argument::kOutput, tensors.out);
    all.emplace_back("lse", Argument::kOutput, tensors.lse);
    return all;
  }

  static void check(const MergeAttentionTensors& tensors, NoOptions /*options*/) {
    kCheck.value(!tensors.outs.empty(), "outs is empty, expected at least one part");
    kCheck.value(tensors.lses.size() == tensors.outs.size(), "lses has ", tensors.lses.size(),
                 " parts, expected the ", tensors.outs.size(), " of outs");
    const Layout& first = tensors.outs.front();
    check_floating(kCheck, "outs[0]", first);
    kCheck.value(first.rank() == 4, "outs[0] has shape ", first.shape,
                 ", expected rank 4: (batch, heads, queries, channels)");
    const auto check_pair = [&](const char* out_name, const Layout& out, const char* lse_name,
                                const Layout& lse) {
      check_dtype(kCheck, out_name, out, first.dtype, "as outs[0]");
      check_shape(kCheck, out_name, out, first.shape, "as outs[0]");
      check_dtype(kCheck, lse_name, lse, accumulator_of(first.dtype), "the type of the sums of outs");
      check_shape(kCheck, lse_name, lse, {first.size(0), first.size(1), first.size(2)}, "one per query");
    };
    for (size_t part = 0; part < tensors.outs.size(); ++part) {
      check_pair("a part of outs", tensors.outs[part], "a part of lses", tensors.lses[part]);
    }
    check_pair("out", tensors.out, "lse", tensors.lse);
  }

  static Problem reduce(const MergeAttentionTensors& tensors, NoOptions /*options*/) {
    const Layout& out = tensors.out;
    return {.batch = out.size(0),
            .heads = out.size(1),
            .q_len = out.size(2),
            .value_dim = out.size(3),
            .outs = tensors.outs,
            .lses = tensors.lses,
            .out = heads_view(with_address(tensors.out)),
            .lse = heads_view(with_address(tensors.lse))};
  }

  static bool is_empty(const Problem& problem) { return problem.batch * problem.heads * problem.q_len == 0; }
};

void merge_attention(const Context& context, const MergeAttentionTensors& tensors) {
  run_once(context.backend(), tensors, NoOptions{});
}

}  // namespace seqkern
