// What attention refuses, and its messages.
#include <cmath>
#include <limits>

#include "ops/attention.h"
#include "ops/checks.h"

namespace seqkern {
namespace {

void check_rank(const Checker& check, const char* name, const Layout& found, const char* dimensions) {
  check.value(found.rank() == 4, name, " has shape ", found.shape, ", expected rank 4: ", dimensions);
}

bool has_8_bits(const Layout& k) { return k.dtype == DType::kI8 || k.dtype == DType::kF8E4M3; }

void check_qkv(const Checker& check, const Layout& q, const Layout& k, const Layout& v, bool is_paged) {
  check_floating(check, "q", q);
  const bool may_have_8_bits = has_8_bits(k) && q.dtype != DType::kF64;
  if (!may_have_8_bits) check_dtype(check, "k", k, q.dtype, "as q");
  check_dtype(check, "v", v, k.dtype, may_have_8_bits ? "as k" : "as q");
  check_rank(check, "q", q, "(batch, heads, queries, channels)");
  const char* dimensions =
      is_paged ? "(pages, heads, page size, channels)" : "(batch, heads, keys, channels)";
  check_rank(check, "k", k, dimensions);
  check_rank(check, "v", v, dimensions);
  check.value(is_paged || k.size(0) == q.size(0) || k.size(0) == 1, "k has batch ", k.size(0),
              ", expected q's ", q.size(0), " or 1");
  check.value(k.size(1) > 0 ? q.size(1) % k.size(1) == 0 : q.size(1) == 0, "k has ", k.size(1),
              " heads, which does not divide q's ", q.size(1));
  check.value(k.size(3) == q.size(3), "k has ", k.size(3), " channels, expected q's ", q.size(3));
  check.value(v.size(0) == k.size(0), "v has batch ", v.size(0), ", expected k's ", k.size(0));
  check.value(v.size(1) == k.size(1), "v has ", v.size(1), " heads, expected k's ", k.size(1));
  check.value(v.size(2) == k.size(2), "v has ", v.size(2), " rows, expected k's ", k.size(2));
}

void check_mask(const Checker& check, const Layout& mask, const Layout& q, int64_t keys, BlockSize block) {
  check.type(
      !is_integer(mask.dtype), "mask has type ", mask.dtype,
      ", expected bool or a floating type: pass `mask != 0` if nonzero means visible, or convert it to "
      "floating point if it is to be added to the scores");
  check.type(mask.dtype == DType::kBool || mask.dtype == q.dtype || mask.dtype == DType::kF32,
             "mask has type ", mask.dtype, ", expected bool, float32 or q's ", q.dtype);
  const bool has_blocks = block.queries != 1 || block.keys != 1;
  check.type(!has_blocks || mask.dtype == DType::kBool, "mask has type ", mask.dtype,
             ", expected bool for a mask of blocks");
  const auto blocks = [](int64_t length, int64_t size) { return length == 0 ? 0 : (length - 1) / size + 1; };
  const Dims scores{q.size(0), q.size(1), blocks(q.size(2), block.queries), blocks(keys, block.keys)};
  check.value(broadcasts_to(mask.shape, scores), "mask has shape ", mask.shape,
              ", expected one that broadcasts to ", scores, has_blocks ? ": an element for each block" : "");
}

void check_score_type(const Checker& check, const char* name, const Layout& found, const Layout& q) {
  check.type(found.dtype == q.dtype || found.dtype == DType::kF32, name, " has type ", found.dtype,
             ", expected float32 or q's ", q.dtype);
}

void check_distance_bias(const Checker& check, const Layout& bias, const Layout& q) {
  check_score_type(check, "distance_bias", bias, q);
  check.value(bias.rank() == 2 && (bias.size(0) == q.size(1) || bias.size(0) == 1) && bias.size(1) % 2 == 1,
              "distance_bias has shape ", bias.shape, ", expected (", q.size(1),
              " or 1, 2R + 1): a column for each distance from -R to R");
}

void check_cache_scale(const Checker& check, const char* name, const std::optional<ConstTensor>& rows,
                       std::optional<double> all, const Layout& k) {
  if (!rows && all.value_or(1) == 1) return;
  check.value(has_8_bits(k), name, " is given with k and v of type ", k.dtype,
              ", expected int8 or float8_e4m3fn");
  if (!rows) {
    return check.value(std::abs(*all) <= std::numeric_limits<float>::max(), name, " is ", *all,
                       ", expected a finite number in float32's range");
  }
  check.value(!all, name, " is given as a number and as an array, expected one of them");
  check_dtype(check, name, *rows, DType::kF32, "the type of all scales");
  const Dims tokens{k.size(0), k.size(1), k.size(2)};
  check.value(broadcasts_to(rows->shape, tokens), name, " has shape ", rows->shape,
              ", expected one that broadcasts to ", tokens, ": for the heads alone that is (", k.size(1),
              ", 1)");
}

void check_wanted(const Checker& check, const char* name, const char* gradient_name,
                  const std::optional<Tensor>& gradient, const std::optional<ConstTensor>& input) {
  if (!gradient) return;
  check.value(input.has_value(), "the gradient of ", name, " is wanted without ", name, ", expected both");
  check_gradient(check, gradient_name, gradient, *input);
}

template <class Tensors>
void check_per_sequence(const Checker& check, const char* name, const Layout& found, const Tensors& tensors) {
  check_integer(check, name, found);
  check_shape(check, name, found, {sequence_count(tensors)},
              tensors.q_starts ? "one per sequence" : "one per batch item");
}

template <class Tensors>
void check_packing(const Checker& check, const Tensors& tensors) {
  if (!tensors.q_starts)
    return check.value(!tensors.kv_starts, "kv_starts is given without q_starts, expected both");
  const Layout& starts = *tensors.q_starts;
  check_integer(check, "q_starts", starts);
  check.value(starts.rank() == 1 && starts.size(0) > 0, "q_starts has shape ", starts.shape,
              ", expected a vector with the start of each sequence, and then the end of the last");
  check.value(tensors.q.size(0) == 1, "q has batch ", tensors.q.size(0),
              ", expected 1 with q_starts: the sequences lie end to end along the tokens");
  check.value(!tensors.mask, "mask is given with q_starts, expected one of them");
  if (!tensors.kv_starts) return;
  check_integer(check, "kv_starts", *tensors.kv_starts);
  check_shape(check, "kv_starts", *tensors.kv_starts, starts.shape, "as q_starts");
}

template <class Tensors>
void check_pages(const Checker& check, const Layout& pages, const Tensors& tensors) {
  check_integer(check, "pages", pages);
  check.value(pages.rank() == 2 && pages.size(0) == sequence_count(tensors), "pages has shape ", pages.shape,
              ", expected a table with a row for each of the ", sequence_count(tensors), " sequences");
  const int64_t size = tensors.k.size(2);
  check.value(size > 0, "k has shape ", tensors.k.shape, ", expected a page size of 1 or more with pages");
  check.value(pages.size(1) < (int64_t{1} << 60) / size, "pages has ", pages.size(1),
              " columns for pages of ", size, " keys, expected fewer than 2^60 keys in a row");
  check.value(tensors.kv_lengths.has_value(), "pages is given without kv_lengths, expected both");
  check.value(!tensors.kv_starts, "kv_starts is given with pages, expected one of them");
}

// Where a device holds part of what tells which entries are needed, its kernels look at them instead.
void check_needed_pages(const Checker& check, const AttentionInputs& inputs) {
  const KeyStore& store = inputs.store;
  if (!store.is_paged() || !store.pages.on_host || !inputs.visibility.kv_lengths.on_host ||
      !inputs.visibility.q_offsets.on_host || !inputs.packing.q_starts.on_host)
    return;
  for (int64_t index = 0; index < inputs.batch; ++index) {
    const Sequence sequence = inputs.sequence(index);
    const Range keys = sequence.keys_of_any({0, sequence.q_len});
    if (sequence.q_len == 0 || keys.empty()) continue;
    const VectorView row = store.pages_of(index);
    const int64_t end = ceil_div(keys.end, store.page_size);
    for (int64_t column = keys.begin / store.page_size; column < end; ++column) {
      const int64_t page = row.integer(column);
      check.value(0 <= page && page < store.pool_pages, "pages[", index, ", ", column, "] is ", page,
                  ", expected one of k's ", store.pool_pages, " pages: a query sees keys there");
    }
  }
}

void check_starts(const Checker& check, const char* name, const VectorView& starts, int64_t sequences,
                  int64_t tokens, const char* kind) {
  int64_t least = 0;
  for (int64_t index = 0; starts && starts.on_host && index <= sequences; ++index) {
    const int64_t start = starts.integer(index);
    check.value(least <= start && start <= tokens, name, "[", index, "] is ", start, ", expected ", least,
                " to ", tokens, ": starts never fall, and none is past the ", kind);
    least = start;
  }
}

// The keys of a sequence, or where only a device knows them, of all.
int64_t most_keys(const AttentionInputs& inputs, int64_t index) {
  const VectorView& starts = inputs.packing.kv_starts;
  return starts && starts.on_host ? starts.integer(index + 1) - starts.integer(index) : inputs.k_len;
}

void check_options(const Checker& check, const AttentionOptions& options, DType dtype) {
  check_scale_range(check, options.scale.value_or(1), dtype);
  check.value(options.softcap >= 0, "softcap is ", options.softcap,
              ", expected a positive number, or 0 for no cap");
  for (const auto& side : {options.window.left, options.window.right}) {
    check.value(side.value_or(0) >= 0, "window has a side of ", side.value_or(0), ", expected 0 or more");
  }
  for (const int64_t side : {options.mask_block.queries, options.mask_block.keys})
    check.value(side > 0, "the mask's blocks have a size of ", side, ", expected 1 or more");
}

// Under kv_lengths the queries may stand at the end of the keys or at the end of the valid ones. A single
// query sees the same in both places, unless its window has a left side or its scores a bias.
void check_position_is_clear(const Checker& check, const AttentionOptions& options, int64_t queries,
                             int64_t keys, bool has_distance_bias) {
  const bool matters =
      has_distance_bias || options.window.left || (queries > 1 && (options.causal || options.window.right));
  check.value(
      queries == keys || !matters, "q_offset is not given with kv_lengths, ", queries, " queries and ", keys,
      " keys, expected q_offset=\"last\" (q_offset_last in C and C++) for queries that end at each item's "
      "length, or Tk - Tq = ",
      keys - queries, " for queries that end at the last key");
}

template <class Tensors>
void check_inputs(const Checker& check, const Tensors& tensors, const AttentionOptions& options) {
  const Layout& q = tensors.q;
  const ConstTensor* pages = pages_of(tensors);
  check_qkv(check, q, tensors.k, tensors.v, pages != nullptr);
  check_options(check, options, q.dtype);
  check_packing(check, tensors);
  if (pages) check_pages(check, *pages, tensors);
  if (tensors.mask) check_mask(check, *tensors.mask, q, key_count(tensors), options.mask_block);
  if (tensors.distance_bias) check_distance_bias(check, *tensors.distance_bias, q);
  if (tensors.sinks) {
    check_score_type(check, "sinks", *tensors.sinks, q);
    check_shape(check, "sinks", *tensors.sinks, {q.size(1)}, "one per query head");
  }
  if (tensors.scale) {
    check.value(!options.scale, "scale is given as a number and as a vector, expected one of them");
    check_floating(check, "scale", *tensors.scale);
    check_shape(check, "scale", *tensors.scale, {q.size(3)}, "one per channel");
  }
  if (tensors.q_offset) {
    check.value(!options.q_offset, "q_offset is given as a number and as a vector, expected one of them");
    check_per_sequence(check, "q_offset", *tensors.q_offset, tensors);
  }
  if (tensors.kv_lengths) check_per_sequence(check, "kv_lengths", *tensors.kv_lengths, tensors);
  if (options.q_offset || tensors.q_offset) {
    check.value(!options.q_offset_last, "q_offset is given with q_offset_last, expected one of them");
  } else if (tensors.kv_lengths && !options.q_offset_last && !tensors.q_starts && !pages) {
    check_position_is_clear(check, options, q.size(2), tensors.k.size(2), tensors.distance_bias.has_value());
  }
}

void check_shape_of_out(const Checker& check, const char* name, const Layout& found, const Layout& q,
                        const Layout& v) {
  check_shape(check, name, found, {q.size(0), q.size(1), q.size(2), v.size(3)}, "q's with v's channels");
}

template <class Tensors>
void check_out(const Checker& check, const Tensors& tensors) {
  const Layout& out = tensors.out;
  const DType dtype = tensors.q.dtype;
  if (out.dtype != accumulator_of(dtype))
    check_dtype(check, "out", out, dtype, size_of(dtype) == 2 ? "as q, or float32" : "as q");
  check_shape_of_out(check, "out", out, tensors.q, tensors.v);
  if (!tensors.out_remainder) return;
  check.type(size_of(out.dtype) == 2, "out_remainder is given with an out of type ", out.dtype,
             ", expected float16 or bfloat16");
  check_dtype(check, "out_remainder", *tensors.out_remainder, DType::kBF16, "whose range it needs");
  check_shape_of_out(check, "out_remainder", *tensors.out_remainder, tensors.q, tensors.v);
}

void check_like_lse(const Checker& check, const char* name, const Layout& found, const Layout& q) {
  check_dtype(check, name, found, accumulator_of(q.dtype), "the type of q's sums");
  check_shape(check, name, found, {q.size(0), q.size(1), q.size(2)}, "one per query");
}

}  // namespace

void check_attention(const Checker& check, const AttentionTensors& tensors, const AttentionOptions& options) {
  check_inputs(check, tensors, options);
  check_cache_scale(check, "k_scale", tensors.k_scale, options.k_scale, tensors.k);
  check_cache_scale(check, "v_scale", tensors.v_scale, options.v_scale, tensors.k);
  check_out(check, tensors);
  if (tensors.lse) check_like_lse(check, "lse", *tensors.lse, tensors.q);
}

void check_attention(const Checker& check, const AttentionBackwardTensors& tensors,
                     const AttentionOptions& options) {
  check_inputs(check, tensors, options);
  check_dtype(check, "k", tensors.k, tensors.q.dtype, "as q: 8-bit keys have no backward");
  check_cache_scale(check, "k_scale", {}, options.k_scale, tensors.k);
  check_cache_scale(check, "v_scale", {}, options.v_scale, tensors.k);
  check_dtype(check, "dout", tensors.dout, tensors.q.dtype, "as q");
  check_shape_of_out(check, "dout", tensors.dout, tensors.q, tensors.v);
  check_out(check, tensors);
  check_like_lse(check, "lse", tensors.lse, tensors.q);
  if (tensors.dlse) check_like_lse(check, "dlse", *tensors.dlse, tensors.q);
  check_gradient(check, "dq", tensors.dq, tensors.q);
  check_gradient(check, "dk", tensors.dk, tensors.k);
  check_gradient(check, "dv", tensors.dv, tensors.v);
  check_wanted(check, "distance_bias", "ddistance_bias", tensors.ddistance_bias, tensors.distance_bias);
  check_wanted(check, "sinks", "dsinks", tensors.dsinks, tensors.sinks);
  if (tensors.dmask) {
    check.value(tensors.mask.has_value(),
                "the mask's gradient is wanted without a mask, expected a floating mask");
    check.type(is_floating(tensors.mask->dtype), "the mask's gradient is wanted and mask has type ",
               tensors.mask->dtype, ", expected a floating type");
    check_gradient(check, "dmask", tensors.dmask, *tensors.mask);
  }
}

void check_host_values(const Checker& check, const AttentionInputs& inputs, Device device) {
  const Packing& packing = inputs.packing;
  check_starts(check, "q_starts", packing.q_starts, inputs.batch, inputs.q_len, "queries");
  check_starts(check, packing.kv_starts.data == packing.q_starts.data ? "q_starts" : "kv_starts",
               packing.kv_starts, inputs.batch, inputs.k_len, "keys");
  const VectorView& lengths = inputs.visibility.kv_lengths;
  for (int64_t item = 0; lengths && lengths.on_host && item < inputs.batch; ++item) {
    const int64_t most = most_keys(inputs, item);
    check.value(inputs.visibility.pattern(item, inputs.q_len, most).valid, "kv_lengths[", item, "] is ",
                lengths.integer(item), ", expected 0 to ", most);
  }
  check_needed_pages(check, inputs);
  const VectorView& scales = inputs.channel_scale;
  for (int64_t channel = 0; scales && scales.on_host && channel < inputs.head_dim; ++channel) {
    check_scale_range(check, scales.real(channel), inputs.dtype);
  }
  check_probability(check, inputs.dropout.p, device);
}

}  // namespace seqkern
