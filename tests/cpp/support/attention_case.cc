#include "support/attention_case.h"

#include <sstream>

#include "support/workspace.h"

namespace seqkern::test {
namespace {

struct Sizes {
  int64_t batch, kv_heads, group, q_len, k_len, head_dim, value_dim;
};

Sizes draw_sizes(Random& random) {
  Sizes sizes{between(random, 1, 2),  between(random, 1, 2),   one_of(random, {1, 1, 2, 3}),
              between(random, 1, 70), between(random, 1, 200), between(random, 2, 40),
              between(random, 1, 40)};
  switch (between(random, 0, 5)) {
    case 0:  // Decoding, with enough keys to split.
      sizes.q_len = between(random, 1, 4);
      sizes.k_len = between(random, 1, 1700);
      sizes.head_dim = one_of(random, {16, 19, 64});
      sizes.value_dim = one_of(random, {16, 21, 80});
      break;
    case 1:  // Many channels.
      sizes.q_len = between(random, 1, 20);
      sizes.k_len = between(random, 1, 40);
      sizes.head_dim = between(random, 40, 300);
      sizes.value_dim = between(random, 40, 300);
      break;
    case 2:  // Several blocks of queries.
      sizes.q_len = between(random, 100, 300);
      sizes.head_dim = between(random, 2, 8);
      sizes.value_dim = between(random, 1, 8);
      break;
    case 3:  // Split keys for more than a few queries.
      sizes = {1, 1, sizes.group, between(random, 16, 40), between(random, 1024, 1200), 8, 5};
      break;
    default: break;
  }
  return sizes;
}

Array draw_mask(Random& random, DType dtype, Dims shape) {
  for (int axis = 0; axis < 4; ++axis) {
    if (one_in(random, axis == 3 ? 12 : 3)) shape[axis] = 1;
  }
  Array mask(one_of(random, {DType::kBool, dtype, DType::kF32}), shape, random);
  const bool is_boolean = mask.layout().dtype == DType::kBool;
  const int64_t hidden_keys = one_in(random, 3) ? between(random, 0, shape[3]) : 0;
  std::normal_distribution<double> normal;
  mask.for_each([&](const Index& index) {
    const bool hidden = index[3] < hidden_keys || one_in(random, 5);
    mask.set(index, is_boolean ? (hidden ? 0 : 1) : (hidden ? -INFINITY : normal(random)));
  });
  return mask;
}

void draw_visibility(Random& random, const Sizes& sizes, AttentionCase& drawn) {
  const auto integers = [&](int64_t low, int64_t high) {
    return Array(DType::kI32, {sizes.batch}, random).fill([&] {
      return static_cast<double>(between(random, low, high));
    });
  };
  drawn.options.causal = one_in(random, 3);
  if (one_in(random, 4)) drawn.options.window.left = between(random, 0, sizes.k_len);
  if (one_in(random, 4)) drawn.options.window.right = between(random, 0, sizes.k_len);
  if (one_in(random, 5)) {
    drawn.options.q_offset = between(random, -sizes.q_len, sizes.k_len);
  } else if (one_in(random, 5)) {
    drawn.q_offset = integers(-sizes.q_len, sizes.k_len);
  }
  if (!one_in(random, 3)) return;
  drawn.kv_lengths = integers(0, sizes.k_len);
  drawn.options.q_offset_last = !drawn.options.q_offset && !drawn.q_offset;
  if (drawn.k.layout().size(0) != sizes.batch) return;
  for (Array* array : {&drawn.k, &drawn.v}) {
    array->for_each([&](const Index& index) {
      if (static_cast<double>(index[2]) >= (*drawn.kv_lengths)[{index[0]}]) array->set(index, NAN);
    });
  }
}

std::optional<Tensor> tensor_of(std::optional<Array>& array) {
  return array ? std::optional(array->tensor()) : std::nullopt;
}

}  // namespace

bool AttentionResults::has_same_bytes_as(const AttentionResults& other) const {
  return out.bytes() == other.out.bytes() && lse.bytes() == other.lse.bytes() &&
         dq.bytes() == other.dq.bytes() && dk.bytes() == other.dk.bytes() && dv.bytes() == other.dv.bytes() &&
         (!dmask || dmask->bytes() == other.dmask.value().bytes());
}

AttentionCase AttentionCase::draw(DType dtype, uint64_t seed) {
  Random random(seed);
  const Sizes sizes = draw_sizes(random);
  const int64_t heads = sizes.kv_heads * sizes.group;
  const int64_t kv_batch = one_in(random, 5) ? 1 : sizes.batch;
  const auto normal = [&](DType type, const Dims& shape) {
    return Array(type, shape, random).fill_normal(random);
  };
  AttentionCase drawn{normal(dtype, {sizes.batch, heads, sizes.q_len, sizes.head_dim}),
                      normal(dtype, {kv_batch, sizes.kv_heads, sizes.k_len, sizes.head_dim}),
                      normal(dtype, {kv_batch, sizes.kv_heads, sizes.k_len, sizes.value_dim}),
                      normal(dtype, {sizes.batch, heads, sizes.q_len, sizes.value_dim}),
                      normal(accumulator_of(dtype), {sizes.batch, heads, sizes.q_len})};
  if (one_in(random, 2))
    drawn.mask = draw_mask(random, dtype, {sizes.batch, heads, sizes.q_len, sizes.k_len});
  if (one_in(random, 5)) {
    drawn.scale = normal(DType::kF32, {sizes.head_dim});
  } else if (one_in(random, 4)) {
    drawn.options.scale = one_of(random, {0.7, -0.2, 0.0});
  }
  if (one_in(random, 4)) drawn.options.softcap = one_of(random, {2.0, 30.0, 1e30});
  if (one_in(random, 4))
    drawn.options.dropout = Dropout{one_of(random, {0.1F, 0.5F, 1.0F}), random(), random()};
  draw_visibility(random, sizes, drawn);
  return drawn;
}

AttentionResults AttentionCase::run(const Context& context) {
  Random random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): each run gets the same layouts
  const auto like = [&](const Array& array) {
    return Array(array.layout().dtype, array.layout().shape, random);
  };
  AttentionResults results{like(dout), like(dlse), like(q), like(k), like(v)};
  if (mask && mask->layout().dtype != DType::kBool) results.dmask = like(*mask);

  const AttentionTensors forward{q.tensor(),           k.tensor(),           v.tensor(),
                                 results.out.tensor(), results.lse.tensor(), tensor_of(mask),
                                 tensor_of(scale),     tensor_of(q_offset),  tensor_of(kv_lengths)};
  const AttentionPlan forward_plan(context, forward, options);
  forward_plan.run(forward, DirtyWorkspace(forward_plan).get());

  const AttentionBackwardTensors backward{dout.tensor(),
                                          forward.q,
                                          forward.k,
                                          forward.v,
                                          forward.out,
                                          results.lse.tensor(),
                                          dlse.tensor(),
                                          results.dq.tensor(),
                                          results.dk.tensor(),
                                          results.dv.tensor(),
                                          tensor_of(results.dmask),
                                          forward.mask,
                                          forward.scale,
                                          forward.q_offset,
                                          forward.kv_lengths};
  const AttentionBackwardPlan backward_plan(context, backward, options);
  backward_plan.run(backward, DirtyWorkspace(backward_plan).get());
  return results;
}

std::string AttentionCase::describe() const {
  std::ostringstream text;
  text << q.layout().dtype << " q" << q.layout().shape << " v" << v.layout().shape;
  if (mask) text << " mask " << mask->layout().dtype << mask->layout().shape;
  if (options.scale) text << " scale " << *options.scale;
  text << " cap " << options.softcap << " window " << options.window.left.value_or(-1) << ' '
       << options.window.right.value_or(-1) << (options.causal ? " causal" : "") << (scale ? " scales" : "")
       << (q_offset || options.q_offset ? " offset" : "") << (kv_lengths ? " lengths" : "")
       << (options.dropout ? " dropout" : "");
  return text.str();
}

}  // namespace seqkern::test
