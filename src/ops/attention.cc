// Attention, forward and backward: its defaults, and its reduction to a problem.
#include "ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "ops/plan.h"
#include "ops/reduction.h"
#include "ops/shared_keys.h"

namespace seqkern {
namespace {

// Views the tensors that have a row for each token, so that a Sequence's origin is their batch coordinate.
struct TokenViewer {
  bool is_packed;

  template <class Void>
  BasicHeadsView<Void> operator()(const BasicTensor<Void>& tensor) const {
    BasicHeadsView<Void> view = heads_view(with_address(tensor));
    if (is_packed) view.batch_stride = view.token_stride;
    return view;
  }

  template <class Void>
  BasicHeadsView<Void> operator()(const std::optional<BasicTensor<Void>>& tensor) const {
    return tensor ? (*this)(*tensor) : BasicHeadsView<Void>{};
  }
};

template <class Void>
BasicHeadsView<Void> mask_view(const std::optional<BasicTensor<Void>>& mask) {
  return mask ? heads_view(with_address(*mask), 4 - mask->rank()) : BasicHeadsView<Void>{};
}

template <class Void>
BasicHeadsView<Void> table_view(const std::optional<BasicTensor<Void>>& table) {
  if (!table) return {};
  BasicHeadsView<Void> view = heads_view(with_address(*table), 1);
  std::swap(view.token_stride, view.channel_stride);
  return view;
}

// A block that covers its whole axis has a stride of 0 there, as if it were one element that broadcasts.
int64_t usable_block(int64_t size, int64_t stride) { return stride == 0 ? 1 : size; }

RowScales row_scales(const std::optional<ConstTensor>& rows, std::optional<double> all, bool is_packed) {
  if (!rows) return {{}, static_cast<float>(all.value_or(1))};
  ConstHeadsView view = heads_view(with_address(*rows), 3 - rows->rank());
  if (is_packed) view.batch_stride = view.token_stride;
  return {view};
}

VectorView optional_vector(const std::optional<ConstTensor>& vector) {
  return vector ? vector_view(*vector, vector->strides[0]) : VectorView{};
}

// Kernels divide by the cap, and the quotient must stay in the normal range. Beyond these limits the weights
// are the same anyway: all equal, or those of no cap.
double usable_softcap(double softcap, DType dtype) {
  const double limit = dtype == DType::kF64 ? 1e150 : 1e18;
  return softcap == 0 ? 0 : std::clamp(softcap, 1 / limit, limit);
}

template <class Tensors>
KeyVisibility visibility_of(const Tensors& tensors, const AttentionOptions& options) {
  const int64_t queries = tensors.q.size(2);
  KeyVisibility visibility{
      .left = options.window.left.value_or(KeyVisibility::kUnlimited),
      .right = options.causal ? 0 : options.window.right.value_or(KeyVisibility::kUnlimited),
      .q_offset = tensors.q_offset ? 0 : options.q_offset.value_or(tensors.k.size(2) - queries),
      .q_offsets = optional_vector(tensors.q_offset),
      .kv_lengths = optional_vector(tensors.kv_lengths)};
  const bool has_offset = options.q_offset || tensors.q_offset;
  if (pages_of(tensors) ? !has_offset : options.q_offset_last && tensors.kv_lengths) {
    visibility.q_offset = -queries;
    visibility.q_offsets = visibility.kv_lengths;
  }
  return visibility;
}

template <class Tensors>
Packing packing_of(const Tensors& tensors, const AttentionOptions& options) {
  const bool has_own_keys = tensors.kv_starts || pages_of(tensors);
  return {.q_starts = optional_vector(tensors.q_starts),
          .kv_starts = optional_vector(has_own_keys ? tensors.kv_starts : tensors.q_starts),
          .aligns_last = !options.q_offset && !tensors.q_offset};
}

KeyStore store_of(const ConstTensor& pages, const Layout& k) {
  return {.pages = vector_view(pages, pages.size(1) > 1 ? pages.strides[1] : 0),
          .row_bytes = pages.size(0) > 1 ? pages.strides[0] * size_of(pages.dtype) : 0,
          .page_size = k.size(2),
          .pool_pages = k.size(0)};
}

template <class Tensors>
AttentionInputs reduce_inputs(const Tensors& tensors, const AttentionOptions& options) {
  const ConstTensor* pages = pages_of(tensors);
  const TokenViewer view{tensors.q_starts.has_value()};
  const TokenViewer view_keys{view.is_packed && !pages};
  const Layout& q = tensors.q;
  const Layout& k = tensors.k;
  const double default_scale =
      tensors.scale || q.size(3) == 0 ? 1 : 1 / std::sqrt(static_cast<double>(q.size(3)));
  const Dropout dropout = options.dropout.value_or(Dropout{});
  const ConstHeadsView mask = mask_view(tensors.mask);
  return {
      .dtype = q.dtype,
      .batch = sequence_count(tensors),
      .kv_batch = tensors.q_starts || pages ? sequence_count(tensors) : k.size(0),
      .q_heads = q.size(1),
      .kv_heads = k.size(1),
      .q_len = q.size(2),
      .k_len = key_count(tensors),
      .head_dim = q.size(3),
      .value_dim = tensors.v.size(3),
      .q = view(tensors.q),
      .k = view_keys(tensors.k),
      .v = view_keys(tensors.v),
      .mask = mask,
      .scale = options.scale.value_or(default_scale),
      .channel_scale = optional_vector(tensors.scale),
      .softcap = usable_softcap(options.softcap, q.dtype),
      .visibility = visibility_of(tensors, options),
      .has_dropout = may_drop(dropout),
      .dropout = dropout,
      .packing = packing_of(tensors, options),
      .store = pages ? store_of(*pages, k) : KeyStore{},
      .batch_invariant = options.batch_invariant && std::is_same_v<Tensors, AttentionTensors>,
      .mask_queries = usable_block(options.mask_block.queries, mask.token_stride),
      .mask_keys = usable_block(options.mask_block.keys, mask.channel_stride),
      .distance_bias = {table_view(tensors.distance_bias),
                        tensors.distance_bias ? tensors.distance_bias->size(1) / 2 : 0},
      .sinks = optional_vector(tensors.sinks),
  };
}

// Without keys a sink is still a score. Kernels need a key, so this gives them one that no query sees.
template <class Problem>
Problem with_hidden_key(Problem problem) {
  if (problem.k_len > 0) return problem;
  problem.k_len = 1;
  problem.k = problem.v = {problem.q.data, problem.dtype, problem.q.element_size};
  problem.k_scale = problem.v_scale = {};
  problem.mask = {};
  problem.mask_queries = problem.mask_keys = 1;
  problem.distance_bias = {};
  problem.visibility = {
      .right = 0, .q_offset = -problem.q_len, .q_offsets = {}, .kv_lengths = problem.visibility.kv_lengths};
  problem.packing.aligns_last = false;
  if (problem.store.is_paged()) problem.store = {.pages = problem.visibility.kv_lengths, .page_size = 1};
  if constexpr (requires { problem.dk; })
    problem.dk = problem.dv = problem.dmask = problem.ddistance_bias = {};
  return problem;
}

template <class AnyProblem>
struct AttentionOperator : OperatorDefaults<AnyProblem> {
  static auto inputs_and(const auto& tensors, const auto&... others) {
    return std::to_array<Argument>({{"q", Argument::kInput, tensors.q},
                                    {"k", Argument::kInput, tensors.k},
                                    {"v", Argument::kInput, tensors.v},
                                    {"mask", Argument::kInput, tensors.mask},
                                    {"scale", Argument::kSmallInput, tensors.scale},
                                    {"q_offset", Argument::kSmallInput, tensors.q_offset},
                                    {"kv_lengths", Argument::kSmallInput, tensors.kv_lengths},
                                    {"q_starts", Argument::kSmallInput, tensors.q_starts},
                                    {"kv_starts", Argument::kSmallInput, tensors.kv_starts},
                                    {"distance_bias", Argument::kInput, tensors.distance_bias},
                                    {"sinks", Argument::kSmallInput, tensors.sinks},
                                    others...});
  }

  static AnyProblem reduce(const auto& tensors, const AttentionOptions& options) {
    return reduce_attention(tensors, options);
  }

  static void check_values(const Checker& check, const AnyProblem& problem, Device device) {
    check_host_values(check, problem, device);
  }

  static bool is_empty(const AnyProblem& problem) { return has_no_scores(problem); }
};

}  // namespace

AttentionProblem reduce_attention(const AttentionTensors& tensors, const AttentionOptions& options) {
  const TokenViewer view{tensors.q_starts.has_value()};
  AttentionProblem problem{reduce_inputs(tensors, options), view(tensors.out), view(tensors.lse),
                           view(tensors.out_remainder)};
  const bool are_keys_packed = tensors.q_starts && !tensors.pages;
  problem.k_scale = row_scales(tensors.k_scale, options.k_scale, are_keys_packed);
  problem.v_scale = row_scales(tensors.v_scale, options.v_scale, are_keys_packed);
  return problem;
}

AttentionBackwardProblem reduce_attention(const AttentionBackwardTensors& tensors,
                                          const AttentionOptions& options) {
  const TokenViewer view{tensors.q_starts.has_value()};
  return {reduce_inputs(tensors, options),
          view(tensors.dout),
          view(tensors.out),
          view(tensors.lse),
          view(tensors.dlse),
          view(tensors.dq),
          view(tensors.dk),
          view(tensors.dv),
          mask_view(tensors.dmask),
          options.deterministic,
          view(tensors.out_remainder),
          table_view(tensors.ddistance_bias),
          table_view(tensors.dsinks)};
}

bool has_no_scores(const AttentionInputs& inputs) {
  return inputs.batch == 0 || inputs.q_heads == 0 || inputs.q_len == 0 ||
         (inputs.k_len == 0 && !inputs.sinks);
}

void fill(const Backend& backend, const std::optional<Tensor>& tensor, float value) {
  if (tensor && !tensor->empty()) backend.fill(*tensor, value);
}

template <>
struct Operator<AttentionTensors> : AttentionOperator<AttentionProblem> {
  static constexpr Checker kCheck{"attention"};

  static auto arguments(const AttentionTensors& tensors) {
    return inputs_and(tensors, Argument("pages", Argument::kSmallInput, tensors.pages),
                      Argument("k_scale", Argument::kInput, tensors.k_scale),
                      Argument("v_scale", Argument::kInput, tensors.v_scale),
                      Argument("out", Argument::kOutput, tensors.out),
                      Argument("lse", Argument::kOutput, tensors.lse),
                      Argument("out_remainder", Argument::kOutput, tensors.out_remainder));
  }

  static void check(const AttentionTensors& tensors, const AttentionOptions& options) {
    check_attention(kCheck, tensors, options);
  }

  // The CPU gives an item the bits that it has alone.
  static Problem suited_to(const Backend& backend, const Problem& problem) {
    return backend.is_cpu() ? with_hidden_key(problem) : with_items_as_rows(with_hidden_key(problem));
  }

  static Kernel<Problem> select(const Backend& backend, const Problem& problem) {
    return backend.select(suited_to(backend, problem));
  }

  static void launch(const Checker& check, Arguments arguments, const Backend& backend,
                     const Kernel<Problem>& kernel, const Problem& problem, std::byte* workspace) {
    AttentionOperator::launch(check, arguments, backend, kernel, suited_to(backend, problem), workspace);
  }

  static void fill_empty(const Backend& backend, const AttentionTensors& tensors) {
    fill(backend, tensors.out, 0);
    fill(backend, tensors.out_remainder, 0);
    fill(backend, tensors.lse, -std::numeric_limits<float>::infinity());
  }
};

template <>
struct Operator<AttentionBackwardTensors> : AttentionOperator<AttentionBackwardProblem> {
  static constexpr Checker kCheck{"attention_backward"};

  static auto arguments(const AttentionBackwardTensors& tensors) {
    return inputs_and(
        tensors, Argument("dout", Argument::kInput, tensors.dout),
        Argument("out", Argument::kInput, tensors.out), Argument("lse", Argument::kInput, tensors.lse),
        Argument("dlse", Argument::kInput, tensors.dlse), Argument("dq", Argument::kOutput, tensors.dq),
        Argument("dk", Argument::kOutput, tensors.dk), Argument("dv", Argument::kOutput, tensors.dv),
        Argument("dmask", Argument::kOutput, tensors.dmask),
        Argument("ddistance_bias", Argument::kOutput, tensors.ddistance_bias),
        Argument("dsinks", Argument::kOutput, tensors.dsinks),
        Argument("out_remainder", Argument::kInput, tensors.out_remainder));
  }

  static void check(const AttentionBackwardTensors& tensors, const AttentionOptions& options) {
    check_attention(kCheck, tensors, options);
  }

  static Kernel<Problem> select(const Backend& backend, const Problem& problem) {
    return backend.select(with_hidden_key(problem));
  }

  static void launch(const Checker& check, Arguments arguments, const Backend& backend,
                     const Kernel<Problem>& kernel, const Problem& problem, std::byte* workspace) {
    AttentionOperator::launch(check, arguments, backend, kernel, with_hidden_key(problem), workspace);
  }

  static bool is_partly_empty(const Problem& problem) { return problem.k_len == 0; }

  static void fill_empty(const Backend& backend, const AttentionBackwardTensors& tensors) {
    for (const auto& gradient :
         {tensors.dq, tensors.dk, tensors.dv, tensors.dmask, tensors.ddistance_bias, tensors.dsinks})
      fill(backend, gradient, 0);
  }
};

template class SEQKERN_API Plan<AttentionTensors, AttentionOptions>;
template class SEQKERN_API Plan<AttentionBackwardTensors, AttentionOptions>;

void attention(const Context& context, const AttentionTensors& tensors, const AttentionOptions& options) {
  run_once(context.backend(), tensors, options);
}

void attention_backward(const Context& context, const AttentionBackwardTensors& tensors,
                        const AttentionOptions& options) {
  run_once(context.backend(), tensors, options);
}

}  // namespace seqkern
