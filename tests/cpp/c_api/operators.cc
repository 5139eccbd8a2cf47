// A valid random call of each operator.
#include <array>

#include "c_api/call.h"

namespace seqkern::test {
namespace {

int32_t floating(Call& call) {
  return call.choices.one_of<int32_t>(
      {SEQKERN_F32, SEQKERN_F32, SEQKERN_BF16, SEQKERN_BF16, SEQKERN_F16, SEQKERN_F64});
}

int32_t accumulator(int32_t dtype) { return dtype == SEQKERN_F64 ? dtype : SEQKERN_F32; }

bool flag(Call& call) { return call.choices.one_in(2); }

template <class T>
const T* sometimes(Call& call, const T& value) {
  return call.choices.one_in(3) ? call.keep(value) : nullptr;
}

const seqkern_dropout* dropout(Call& call) { return sometimes(call, seqkern_dropout{.p = 0.25, .seed = 1}); }

auto below(int64_t limit) {
  return [limit](int64_t index) { return (index * 5 + limit - 1) % limit; };
}

Shape broadcast(Call& call, Shape shape) {
  for (int64_t& size : shape) size = call.choices.one_in(3) ? 1 : size;
  return shape;
}

Shape shape_of(const seqkern_tensor* tensor) { return {tensor->shape, tensor->shape + tensor->rank}; }

const seqkern_tensor* gradient(Call& call, const char* name, const seqkern_tensor* of) {
  return of && of->dtype >= SEQKERN_F16 ? call.output(name, of->dtype, shape_of(of)) : nullptr;
}

// The forward's results, which a backward reads. The lse is high enough for finite weights.
template <class Tensors>
void add_results(Call& call, Tensors& tensors, const Shape& shape) {
  const int32_t dtype = tensors.q->dtype;
  const Shape rows(shape.begin(), shape.end() - 1);
  const bool is_half = dtype == SEQKERN_F16 || dtype == SEQKERN_BF16;
  const bool has_remainder = is_half && flag(call);
  const int32_t out_type = is_half && !has_remainder && flag(call) ? SEQKERN_F32 : dtype;
  if constexpr (requires { tensors.dout; }) {
    tensors.out = call.input("out", out_type, shape);
    if (has_remainder) tensors.out_remainder = call.input("out_remainder", SEQKERN_BF16, shape);
    tensors.lse = call.input("lse", accumulator(dtype), rows, [](int64_t) { return 100; });
    tensors.dout = call.input("dout", dtype, shape);
    if (flag(call)) tensors.dlse = call.input("dlse", accumulator(dtype), rows);
    tensors.dq = gradient(call, "dq", tensors.q);
    if (!call.choices.one_in(4)) tensors.dk = gradient(call, "dk", tensors.k);
    if (!call.choices.one_in(4)) tensors.dv = gradient(call, "dv", tensors.v);
  } else {
    tensors.out = call.output("out", out_type, shape);
    if (has_remainder) tensors.out_remainder = call.output("out_remainder", SEQKERN_BF16, shape);
    if (flag(call)) tensors.lse = call.output("lse", accumulator(dtype), rows);
  }
}

int32_t cache_type(Call& call, int32_t dtype) {
  return dtype == SEQKERN_F64 ? dtype
                              : call.choices.one_of<int32_t>({dtype, dtype, SEQKERN_I8, SEQKERN_F8E4M3});
}

void add_cache_scales(Call& call, seqkern_attention_tensors& tensors) {
  if (tensors.k->dtype == tensors.q->dtype) return;
  const Shape rows(tensors.k->shape, tensors.k->shape + 3);
  if (flag(call)) tensors.k_scale = call.input("k_scale", SEQKERN_F32, broadcast(call, rows));
  if (flag(call)) tensors.v_scale = call.input("v_scale", SEQKERN_F32, broadcast(call, rows));
}

template <class Tensors>
void add_bias_and_sinks(Call& call, Tensors& tensors) {
  const int64_t heads = tensors.q->shape[1];
  const int32_t dtype = flag(call) ? tensors.q->dtype : SEQKERN_F32;
  if (call.choices.one_in(4))
    tensors.distance_bias = call.input("distance_bias", dtype, {flag(call) ? heads : 1, 2 * call.size() - 1});
  if (call.choices.one_in(4)) tensors.sinks = call.input("sinks", dtype, {heads});
}

template <class Tensors, auto kCreate, auto kRun>
void attention(Call& call) {
  constexpr bool kIsForward = std::is_same_v<Tensors, seqkern_attention_tensors>;
  const int32_t dtype = floating(call);
  const int32_t stored = kIsForward ? cache_type(call, dtype) : dtype;
  seqkern_attention_options options = SEQKERN_ATTENTION_OPTIONS;
  const auto [batch, heads, group, queries, keys, channels, values] = std::array{
      call.size(2), call.size(2), call.size(2), call.size(), call.size(), call.size(), call.size()};
  const bool is_packed = call.choices.one_in(3);
  const int64_t items = is_packed ? 1 : batch;
  Tensors tensors{.q = call.input("q", dtype, {items, heads * group, queries, channels}),
                  .k = call.input("k", stored, {items, heads, keys, channels}),
                  .v = call.input("v", stored, {items, heads, keys, values})};
  const int64_t own_keys = is_packed ? keys / (batch + 1) : keys;
  if (is_packed) {
    const auto apart = [](int64_t step) { return [step](int64_t index) { return index * step; }; };
    tensors.q_starts = call.input("q_starts", SEQKERN_I32, {batch + 1}, apart(queries / (batch + 1)));
    tensors.kv_starts = call.input("kv_starts", SEQKERN_I64, {batch + 1}, apart(own_keys));
  } else if (flag(call)) {
    const int32_t type = flag(call) ? SEQKERN_BOOL : dtype;
    if (type == SEQKERN_BOOL) {
      options.mask_block_queries = sometimes(call, call.size());
      options.mask_block_keys = sometimes(call, call.size());
    }
    const auto blocks = [](int64_t count, const int64_t* size) {
      return size ? (count - 1) / *size + 1 : count;
    };
    const Shape shape{batch, heads * group, blocks(queries, options.mask_block_queries),
                      blocks(keys, options.mask_block_keys)};
    tensors.mask = call.input("mask", type, broadcast(call, shape));
  }
  if (call.choices.one_in(4)) tensors.scale = call.input("scale", SEQKERN_F32, {channels}, below(2));
  if (call.choices.one_in(4)) tensors.q_offset = call.input("q_offset", SEQKERN_I64, {batch});
  if (flag(call)) tensors.kv_lengths = call.input("kv_lengths", SEQKERN_I32, {batch}, below(own_keys + 1));
  add_results(call, tensors, {items, heads * group, queries, values});
  add_bias_and_sinks(call, tensors);
  if constexpr (kIsForward) {
    add_cache_scales(call, tensors);
  } else {
    tensors.dmask = gradient(call, "dmask", tensors.mask);
    tensors.ddistance_bias = gradient(call, "ddistance_bias", tensors.distance_bias);
    tensors.dsinks = gradient(call, "dsinks", tensors.sinks);
  }

  options.softcap = flag(call) ? 5 : 0;
  options.causal = flag(call);
  options.window_left = sometimes(call, call.size());
  options.q_offset_last = !tensors.q_offset;
  options.dropout = dropout(call);
  call.bind(kCreate, kRun, tensors, options);
}

void paged_attention(Call& call) {
  const int32_t dtype = floating(call);
  const int32_t stored = cache_type(call, dtype);
  const auto [batch, heads, group, queries, columns, channels] =
      std::array{call.size(2), call.size(2), call.size(2), call.size(), call.size(8), call.size()};
  const int64_t pool = call.size(8) + 1, size = call.size(8) + 1;
  const Shape shape{batch, heads * group, queries, channels};
  seqkern_attention_tensors tensors{
      .q = call.input("q", dtype, shape),
      .k = call.input("k", stored, {pool, heads, size, channels}),
      .v = call.input("v", stored, {pool, heads, size, channels}),
      .kv_lengths = call.input("kv_lengths", SEQKERN_I32, {batch}, below(columns * size + 1)),
      .pages = call.input("pages", flag(call) ? SEQKERN_I32 : SEQKERN_I64, {batch, columns}, below(pool))};
  add_results(call, tensors, shape);
  add_bias_and_sinks(call, tensors);
  add_cache_scales(call, tensors);
  seqkern_attention_options options = SEQKERN_ATTENTION_OPTIONS;
  options.causal = flag(call);
  options.window_left = sometimes(call, call.size());
  call.bind(seqkern_attention_create, seqkern_attention_run, tensors, options);
}

void merge_attention(Call& call) {
  const int32_t dtype = floating(call);
  const Shape shape{call.size(2), call.size(2), call.size(), call.size()};
  const Shape rows(shape.begin(), shape.end() - 1);
  const std::array outs{call.input("outs[0]", dtype, shape), call.input("outs[1]", dtype, shape)};
  const std::array lses{call.input("lses[0]", accumulator(dtype), rows),
                        call.input("lses[1]", accumulator(dtype), rows)};
  const seqkern_tensor* out = call.output("out", dtype, shape);
  const seqkern_tensor* lse = call.output("lse", accumulator(dtype), rows);
  call.bind_without_plan([=](const seqkern_context* context) {
    const std::array parts{*outs[0], *outs[1], *lses[0], *lses[1]};
    const seqkern_merge_attention_tensors tensors{sizeof(tensors), 2, &parts[0], &parts[2], out, lse};
    return seqkern_merge_attention(context, &tensors);
  });
}

template <class Tensors, auto kCreate, auto kRun>
void longformer(Call& call) {
  const int32_t dtype = floating(call);
  const Shape shape{call.size(2), call.size(2), call.size(), call.size()};
  const Shape tokens{shape[0], shape[2]};
  Tensors tensors{.q = call.input("q", dtype, shape),
                  .k = call.input("k", dtype, shape),
                  .v = call.input("v", dtype, shape)};
  const auto every = [](int64_t step) { return [step](int64_t index) { return index % step == 0; }; };
  if (!call.choices.one_in(4))
    tensors.is_global = call.input("is_global", SEQKERN_BOOL, tokens, every(call.size()));
  if (flag(call)) tensors.mask = call.input("mask", SEQKERN_I64, tokens, below(7));
  if (flag(call)) tensors.global_q = call.input("global_q", dtype, shape);
  if (flag(call)) tensors.global_k = call.input("global_k", dtype, shape);
  if (flag(call)) tensors.global_v = call.input("global_v", dtype, shape);
  add_results(call, tensors, shape);
  if constexpr (requires { tensors.dout; }) {
    tensors.dglobal_q = gradient(call, "dglobal_q", tensors.global_q);
    tensors.dglobal_k = gradient(call, "dglobal_k", tensors.global_k);
    tensors.dglobal_v = gradient(call, "dglobal_v", tensors.global_v);
  }

  seqkern_longformer_options options = SEQKERN_LONGFORMER_OPTIONS;
  options.window = call.size() - 1;
  options.compact_global_q = tensors.global_q && flag(call);
  options.dropout = dropout(call);
  call.bind(kCreate, kRun, tensors, options);
}

// Returns the shape in memory.
Shape softmax_layout(Call& call, const Shape& logical, seqkern_softmax_options& options) {
  options.axis = call.choices.between(-3, 2);
  options.log = flag(call);
  options.dropout = dropout(call);
  if (!call.choices.one_in(4)) return logical;
  const seqkern_block block{call.choices.between(0, 2), call.choices.one_of<int64_t>({3, 8, 16})};
  options.blocked = call.keep(seqkern_blocked{3, {logical[0], logical[1], logical[2]}, 1, call.keep(block)});
  Shape stored = logical;
  stored[block.axis] = (stored[block.axis] + block.size - 1) / block.size;
  stored.push_back(block.size);
  return stored;
}

void softmax(Call& call) {
  const auto any_type = [&] { return call.choices.one_in(4) ? int32_t{SEQKERN_I8} : floating(call); };
  const Shape logical{call.size(3), call.size(), call.size()};
  seqkern_softmax_options options = SEQKERN_SOFTMAX_OPTIONS;
  const Shape shape = softmax_layout(call, logical, options);
  seqkern_softmax_tensors tensors{.x = call.input("x", any_type(), shape),
                                  .out = call.output("out", any_type(), shape)};
  if (options.dropout && flag(call)) tensors.mask = call.output("mask", SEQKERN_U8, shape);
  if (flag(call)) {
    options.post_op_count = 2;
    options.post_ops =
        call.keep(std::array<seqkern_post_op, 2>{{{SEQKERN_POST_OP_MUL}, {SEQKERN_POST_OP_TANH}}})->data();
    tensors.operand_count = 1;
    const int32_t dtype = any_type();
    tensors.operands = call.input("operand", dtype, broadcast(call, logical));
  }
  call.bind(seqkern_softmax_create, seqkern_softmax_run, tensors, options);
}

void softmax_backward(Call& call) {
  seqkern_softmax_options options = SEQKERN_SOFTMAX_OPTIONS;
  const Shape shape = softmax_layout(call, {call.size(3), call.size(), call.size()}, options);
  call.bind(seqkern_softmax_backward_create, seqkern_softmax_backward_run,
            {.dy = call.input("dy", floating(call), shape),
             .y = call.input("y", floating(call), shape),
             .dx = call.output("dx", floating(call), shape)},
            options);
}

template <class Tensors, auto kCreate, auto kRun>
void matmul(Call& call) {
  constexpr bool kBackward = requires(Tensors tensors) { tensors.dout; };
  const bool of_bytes = !kBackward && call.choices.one_in(4);
  const auto byte = [&] { return flag(call) ? int32_t{SEQKERN_I8} : int32_t{SEQKERN_U8}; };
  const int32_t dtype = of_bytes ? byte() : floating(call);
  const int32_t y_dtype = of_bytes ? byte() : dtype;
  const auto side = [&] { return call.choices.one_in(5) ? 1 : call.size(); };
  const auto [m, n, k] = std::array{side(), side(), side()};
  const seqkern_matmul_options options{sizeof(options),           flag(call), flag(call), 1,
                                       of_bytes ? flag(call) : 0, 0,          0};
  const Shape batch{call.size(3), call.size(3)};
  const Shape x = broadcast(call, batch);
  const Shape y = broadcast(call, batch);
  const Shape shape{std::max(x[0], y[0]), std::max(x[1], y[1]), m, n};
  Tensors tensors{
      .x = call.input("x", dtype, {x[0], x[1], options.trans_x ? k : m, options.trans_x ? m : k}),
      .y = call.input("y", y_dtype, {y[0], y[1], options.trans_y ? n : k, options.trans_y ? k : n})};
  if (flag(call)) tensors.scale = call.input("scale", SEQKERN_F32, {n});
  if constexpr (kBackward) {
    tensors.dout = call.input("dout", dtype, shape);
    tensors.dx = gradient(call, "dx", tensors.x);
    tensors.dy = gradient(call, "dy", tensors.y);
    if (flag(call)) tensors.dbias = call.output("dbias", dtype, {n});
  } else {
    if (flag(call)) tensors.bias = call.input("bias", floating(call), {n});
    if (of_bytes && flag(call)) tensors.y_zero_point = call.input("y_zero_point", y_dtype, {n});
    tensors.out = call.output("out", of_bytes ? int32_t{SEQKERN_F32} : dtype, shape);
  }
  call.bind(kCreate, kRun, tensors, options);
}

template <class Tensors, auto kCreate, auto kRun>
void linear_cross_entropy(Call& call) {
  const int32_t dtype = floating(call);
  const auto [batch, length, channels, classes] =
      std::array{call.size(3), call.size(), call.size(), call.size()};
  seqkern_linear_cross_entropy_options options = SEQKERN_LINEAR_CROSS_ENTROPY_OPTIONS;
  options.softcap = flag(call) ? 5 : 0;
  options.label_smoothing = flag(call) ? 0.1 : 0;
  options.ignore_index = call.choices.between(-1, 1);
  options.reduction = static_cast<int32_t>(call.choices.between(0, SEQKERN_REDUCTION_NONE));
  Tensors tensors{.x = call.input("x", dtype, {batch, length, channels}),
                  .weight = call.input("weight", dtype, {classes, channels}),
                  .labels = call.input("labels", SEQKERN_I32, {batch, length}, below(classes))};
  if (flag(call)) tensors.bias = call.input("bias", flag(call) ? dtype : accumulator(dtype), {classes});
  const Shape losses = options.reduction == SEQKERN_REDUCTION_NONE ? Shape{batch, length} : Shape{};
  if constexpr (requires { tensors.dloss; }) {
    tensors.dloss = call.input("dloss", floating(call), losses);
  } else {
    tensors.loss = call.output("loss", accumulator(dtype), losses);
  }
  if (flag(call)) tensors.dweight = gradient(call, "dweight", tensors.weight);
  if (flag(call) || !tensors.dweight) tensors.dx = gradient(call, "dx", tensors.x);
  if (flag(call)) tensors.dbias = gradient(call, "dbias", tensors.bias);
  call.bind(kCreate, kRun, tensors, options);
}

template <class Tensors>
Tensors ctc_inputs(Call& call) {
  const auto [frames, batch, classes] = std::array{call.size(), call.size(3), call.size() + 1};
  Tensors tensors{.logits = call.input("logits", floating(call), {frames, batch, classes})};
  if (flag(call))
    tensors.input_lengths = call.input("input_lengths", SEQKERN_I64, {batch}, below(frames + 1));
  if constexpr (requires { tensors.label_lengths; }) {
    const int64_t count = call.size(frames);
    const int64_t form = call.choices.between(0, 3);
    tensors.labels = call.input("labels", SEQKERN_I32, form < 2 ? Shape{batch, count} : Shape{batch * count},
                                below(classes - 1));
    if (form == 1 || form == 2) {
      tensors.label_lengths =
          call.input("label_lengths", SEQKERN_I32, {batch}, [count](int64_t) { return count; });
    } else if (form == 3) {
      tensors.label_indices = call.input(
          "label_indices", SEQKERN_I64, {batch * count, 2},
          [count](int64_t index) { return index % 2 == 0 ? index / 2 / count : index / 2 % count; });
    }
  }
  return tensors;
}

void ctc_loss(Call& call) {
  auto tensors = ctc_inputs<seqkern_ctc_loss_tensors>(call);
  tensors.loss = call.output("loss", accumulator(tensors.logits->dtype), {tensors.logits->shape[1]});
  if (!call.choices.one_in(4)) tensors.grad = gradient(call, "grad", tensors.logits);
  call.bind(seqkern_ctc_loss_create, seqkern_ctc_loss_run, tensors,
            {sizeof(seqkern_ctc_loss_options), -1, flag(call), flag(call), SEQKERN_CTC_INFEASIBLE_ZERO,
             nullptr, flag(call)});
}

void ctc_align(Call& call) {
  auto tensors = ctc_inputs<seqkern_ctc_align_tensors>(call);
  const int64_t* sizes = tensors.logits->shape;
  tensors.path = call.output("path", SEQKERN_I32, {sizes[1], sizes[0]});
  tensors.score = call.output("score", accumulator(tensors.logits->dtype), {sizes[1]});
  if (flag(call))
    tensors.frame_scores = call.output("frame_scores", tensors.score->dtype, {sizes[1], sizes[0]});
  call.bind(seqkern_ctc_align_create, seqkern_ctc_align_run, tensors, SEQKERN_CTC_ALIGN_OPTIONS);
}

void ctc_greedy_decode(Call& call) {
  auto tensors = ctc_inputs<seqkern_ctc_greedy_decode_tensors>(call);
  const int64_t* sizes = tensors.logits->shape;
  tensors.labels = call.output("labels", SEQKERN_I32, {sizes[1], sizes[0]});
  tensors.lengths = call.output("lengths", SEQKERN_I32, {sizes[1]});
  call.bind(seqkern_ctc_greedy_decode_create, seqkern_ctc_greedy_decode_run, tensors,
            SEQKERN_CTC_GREEDY_DECODE_OPTIONS);
}

struct Builder {
  const char* name;
  void (*build)(Call&);
};

// NOLINTBEGIN(bugprone-macro-parentheses): a template's name cannot have them.
#define SEQKERN_BUILDER(name, builder) \
  Builder { #name, builder < seqkern_##name##_tensors, seqkern_##name##_create, seqkern_##name##_run> }
// NOLINTEND(bugprone-macro-parentheses)

constexpr std::array<Builder, Call::kOperators> kBuilders{
    SEQKERN_BUILDER(attention, attention),
    SEQKERN_BUILDER(attention_backward, attention),
    SEQKERN_BUILDER(longformer_attention, longformer),
    SEQKERN_BUILDER(longformer_attention_backward, longformer),
    SEQKERN_BUILDER(matmul, matmul),
    SEQKERN_BUILDER(matmul_backward, matmul),
    SEQKERN_BUILDER(linear_cross_entropy, linear_cross_entropy),
    SEQKERN_BUILDER(linear_cross_entropy_backward, linear_cross_entropy),
    Builder{"paged_attention", paged_attention},
    Builder{"merge_attention", merge_attention},
    Builder{"softmax", softmax},
    Builder{"softmax_backward", softmax_backward},
    Builder{"ctc_loss", ctc_loss},
    Builder{"ctc_align", ctc_align},
    Builder{"ctc_greedy_decode", ctc_greedy_decode},
};

}  // namespace

const char* Call::name_of(int operation) { return kBuilders.at(operation).name; }

Call::Call(int operation, Choices& source, int64_t largest) : choices(source), largest_(largest) {
  kBuilders.at(operation).build(*this);
}

}  // namespace seqkern::test
