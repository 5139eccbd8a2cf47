// Longformer attention, forward and backward: its checks, and its reduction to two attention problems.
#include "seqkern/longformer.h"

#include <array>

#include "backend/longformer_problem.h"
#include "ops/attention.h"
#include "ops/checks.h"
#include "ops/plan.h"
#include "ops/reduction.h"

namespace seqkern {
namespace {

bool is_bool_or_integer(DType dtype) { return dtype == DType::kBool || is_integer(dtype); }

AttentionOptions global_options(const LongformerOptions& options) {
  return {.scale = options.scale, .dropout = options.dropout, .deterministic = options.deterministic};
}

AttentionOptions ordinary_options(const LongformerOptions& options) {
  AttentionOptions band = global_options(options);
  band.window = {options.window, options.window};
  return band;
}

AttentionTensors ordinary_part(const LongformerTensors& tensors) {
  return {.q = tensors.q,
          .k = tensors.k,
          .v = tensors.v,
          .out = tensors.out,
          .lse = tensors.lse,
          .out_remainder = tensors.out_remainder};
}

AttentionBackwardTensors ordinary_part(const LongformerBackwardTensors& tensors) {
  AttentionBackwardTensors part{tensors.dout, tensors.q,    tensors.k,  tensors.v,  tensors.out,
                                tensors.lse,  tensors.dlse, tensors.dq, tensors.dk, tensors.dv};
  part.out_remainder = tensors.out_remainder;
  return part;
}

template <class Problem, class Tensors, class Part>
Problem reduce_global_part(const Tensors& tensors, Part part, const LongformerOptions& options) {
  part.q = tensors.global_q.value_or(tensors.q);
  part.k = tensors.global_k.value_or(tensors.k);
  part.v = tensors.global_v.value_or(tensors.v);
  Problem problem = reduce_attention(part, global_options(options));
  problem.q_len = problem.k_len;  // Also for a compact q: positions are those of the sequence.
  problem.visibility = {};
  return problem;
}

void check_compact_global_q(const Checker& check, const std::optional<ConstTensor>& found, const Layout& q) {
  if (!found)
    check.fail<ValueError>("compact_global_q is set without global_q, expected the global tokens' queries");
  check_dtype(check, "global_q", *found, q.dtype, "as q");
  const int64_t rows = found->rank() == 4 ? found->size(2) : q.size(2);
  check_shape(check, "global_q", *found, {q.size(0), q.size(1), rows, q.size(3)},
              "as q but for its number of rows");
}

template <class Tensors>
void check_inputs(const Checker& check, const Tensors& tensors, const LongformerOptions& options) {
  const Layout& q = tensors.q;
  check.value(options.window >= 0, "window is ", options.window, ", expected 0 or more");
  check_floating(check, "q", q);
  check.value(q.rank() == 4, "q has shape ", q.shape, ", expected rank 4: (batch, heads, tokens, channels)");
  check_like(check, "k", tensors.k, q, "as q");
  check_like(check, "v", tensors.v, q, "as q");
  check_attention(check, ordinary_part(tensors), ordinary_options(options));
  if (options.compact_global_q) {
    check_compact_global_q(check, tensors.global_q, q);
  } else {
    check_like(check, "global_q", tensors.global_q, q, "as q");
  }
  check_like(check, "global_k", tensors.global_k, q, "as q");
  check_like(check, "global_v", tensors.global_v, q, "as q");
  if (tensors.is_global) {
    const DType dtype = tensors.is_global->dtype;
    check.type(is_bool_or_integer(dtype), "is_global has type ", dtype, ", expected bool or an integer type");
    check_shape(check, "is_global", *tensors.is_global, {q.size(0), q.size(2)}, "one per token");
  }
  if (tensors.mask) {
    const DType dtype = tensors.mask->dtype;
    check.type(is_bool_or_integer(dtype) || is_floating(dtype), "mask has type ", dtype,
               ", expected bool, an integer type, or a floating type of 16 bits or more");
    check_shape(check, "mask", *tensors.mask, {q.size(0), q.size(2)}, "one per token");
  }
}

TokenView token_view(const std::optional<ConstTensor>& tensor) {
  if (!tensor) return {};
  return {vector_view(*tensor, tensor->strides[1]),
          tensor->size(0) > 1 ? tensor->strides[0] * size_of(tensor->dtype) : 0, is_floating(tensor->dtype)};
}

template <class Tensors>
TokenRoles roles_of(const Tensors& tensors, const LongformerOptions& options) {
  return {token_view(tensors.is_global), token_view(tensors.mask),
          tensors.global_q.value_or(tensors.q).size(2), options.compact_global_q};
}

void check_host_roles(const Checker& check, const AttentionInputs& inputs, TokenRoles roles) {
  // What lives on a device cannot be read here, and counting the global tokens takes all of the mask.
  if (!roles.mask.first_item.on_host) return;
  if (!roles.is_global.first_item.on_host || !roles.compact_global_q) roles.is_global = {};
  if (!roles.is_global && (!roles.mask || roles.mask.first_item.dtype == DType::kBool)) return;
  for (int64_t item = 0; item < inputs.batch; ++item) {
    int64_t globals = 0;
    for (int64_t token = 0; token < inputs.k_len; ++token) {
      const TokenRole role = roles.role(item, token);
      if (role == TokenRole::kGlobal) ++globals;
      if (role != TokenRole::kInvalid) continue;
      if (!roles.mask.is_floating) {
        check.fail<ValueError>(
            "mask[", item, ", ", token, "] is ", roles.mask.item(item).integer(token),
            ", expected 0 for padding or a positive number for a token: pass an additive mask "
            "in a floating type");
      }
      check.fail<ValueError>(
          "mask[", item, ", ", token, "] is ", roles.mask.item(item).real(token),
          ", expected 0 for a token or a negative number for padding: pass a 1/0 mask as bool or "
          "as integers");
    }
    check.value(globals <= roles.global_q_rows, "the compact global_q has ", roles.global_q_rows,
                " rows, expected at least ", globals, " for the global tokens of item ", item);
  }
}

template <class AnyProblem>
struct LongformerOperator : OperatorDefaults<AnyProblem> {
  static auto inputs_and(const auto& tensors, const auto&... others) {
    return std::to_array<Argument>({{"q", Argument::kInput, tensors.q},
                                    {"k", Argument::kInput, tensors.k},
                                    {"v", Argument::kInput, tensors.v},
                                    {"is_global", Argument::kSmallInput, tensors.is_global},
                                    {"mask", Argument::kSmallInput, tensors.mask},
                                    {"global_q", Argument::kInput, tensors.global_q},
                                    {"global_k", Argument::kInput, tensors.global_k},
                                    {"global_v", Argument::kInput, tensors.global_v},
                                    others...});
  }

  static void check_values(const Checker& check, const AnyProblem& problem, Device device) {
    check_host_values(check, problem.ordinary, device);
    check_host_roles(check, problem.ordinary, problem.roles);
  }

  static bool is_empty(const AnyProblem& problem) { return has_no_scores(problem.ordinary); }
};

}  // namespace

template <>
struct Operator<LongformerTensors> : LongformerOperator<LongformerProblem> {
  static constexpr Checker kCheck{"longformer_attention"};

  static auto arguments(const LongformerTensors& tensors) {
    return inputs_and(tensors, Argument("out", Argument::kOutput, tensors.out),
                      Argument("lse", Argument::kOutput, tensors.lse),
                      Argument("out_remainder", Argument::kOutput, tensors.out_remainder));
  }

  static void check(const LongformerTensors& tensors, const LongformerOptions& options) {
    check_inputs(kCheck, tensors, options);
  }

  static Problem reduce(const LongformerTensors& tensors, const LongformerOptions& options) {
    return {reduce_attention(ordinary_part(tensors), ordinary_options(options)),
            reduce_global_part<AttentionProblem>(tensors, ordinary_part(tensors), options),
            roles_of(tensors, options)};
  }
};

template <>
struct Operator<LongformerBackwardTensors> : LongformerOperator<LongformerBackwardProblem> {
  static constexpr Checker kCheck{"longformer_attention_backward"};

  static auto arguments(const LongformerBackwardTensors& tensors) {
    return inputs_and(
        tensors, Argument("dout", Argument::kInput, tensors.dout),
        Argument("out", Argument::kInput, tensors.out), Argument("lse", Argument::kInput, tensors.lse),
        Argument("dlse", Argument::kInput, tensors.dlse), Argument("dq", Argument::kOutput, tensors.dq),
        Argument("dk", Argument::kOutput, tensors.dk), Argument("dv", Argument::kOutput, tensors.dv),
        Argument("dglobal_q", Argument::kOutput, tensors.dglobal_q),
        Argument("dglobal_k", Argument::kOutput, tensors.dglobal_k),
        Argument("dglobal_v", Argument::kOutput, tensors.dglobal_v),
        Argument("out_remainder", Argument::kInput, tensors.out_remainder));
  }

  static void check(const LongformerBackwardTensors& tensors, const LongformerOptions& options) {
    check_inputs(kCheck, tensors, options);
    check_global_gradient("dglobal_q", tensors.dglobal_q, tensors.global_q);
    check_global_gradient("dglobal_k", tensors.dglobal_k, tensors.global_k);
    check_global_gradient("dglobal_v", tensors.dglobal_v, tensors.global_v);
  }

  static Problem reduce(const LongformerBackwardTensors& tensors, const LongformerOptions& options) {
    AttentionBackwardTensors global = ordinary_part(tensors);
    if (tensors.global_q) global.dq = tensors.dglobal_q;
    if (tensors.global_k) global.dk = tensors.dglobal_k;
    if (tensors.global_v) global.dv = tensors.dglobal_v;
    return {.ordinary = reduce_attention(ordinary_part(tensors), ordinary_options(options)),
            .global = reduce_global_part<AttentionBackwardProblem>(tensors, global, options),
            .roles = roles_of(tensors, options),
            .shares_dq = !tensors.global_q,
            .shares_dk = !tensors.global_k,
            .shares_dv = !tensors.global_v};
  }

  // Only a compact gradient can have elements where there are no scores.
  static void fill_empty(const Backend& backend, const LongformerBackwardTensors& tensors) {
    fill(backend, tensors.dglobal_q, 0);
  }

 private:
  static void check_global_gradient(const char* name, const std::optional<Tensor>& gradient,
                                    const std::optional<ConstTensor>& input) {
    kCheck.value(!gradient || input, name,
                 " is wanted without its input, whose share goes to its ordinary twin");
    if (input) check_gradient(kCheck, name, gradient, *input);
  }
};

template class SEQKERN_API Plan<LongformerTensors, LongformerOptions>;
template class SEQKERN_API Plan<LongformerBackwardTensors, LongformerOptions>;

void longformer_attention(const Context& context, const LongformerTensors& tensors,
                          const LongformerOptions& options) {
  run_once(context.backend(), tensors, options);
}

void longformer_attention_backward(const Context& context, const LongformerBackwardTensors& tensors,
                                   const LongformerOptions& options) {
  run_once(context.backend(), tensors, options);
}

}  // namespace seqkern
