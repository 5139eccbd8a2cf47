// A random Longformer problem, whose reference is attention's under dense masks.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "support/attention_case.h"

namespace seqkern::test {

class LongformerCase {
 public:
  // Given sizes make the arrays dense. Otherwise their strides are random too.
  LongformerCase(DType dtype, uint64_t seed, const std::optional<Dims>& sizes = {})
      : random_(seed),
        is_dense_(sizes),
        shape_(sizes ? *sizes
                     : Dims{between(random_, 1, 2), between(random_, 1, 2),
                            one_in(random_, 12) ? 1100 : between(random_, 1, 300), between(random_, 2, 20)}),
        ordinary_{normal(dtype), normal(dtype), normal(dtype), normal(dtype),
                  Array(accumulator_of(dtype), {shape_[0], shape_[1], shape_[2]}).fill_normal(random_)},
        global_(ordinary_),
        is_global_(flags(one_of(random_, {1, 3, 30, 30, 1000}), true)),
        is_present_(flags(one_of(random_, {4, 1000}), false)),
        has_twins_(one_in(random_, 2)) {
    options_.window = between(random_, 0, 70);
    if (one_in(random_, 3)) options_.dropout = Dropout{0.3F, random_(), random_()};
    if (has_twins_) global_ = {normal(dtype), normal(dtype), normal(dtype), ordinary_.dout, ordinary_.dlse};
  }

  // The results with the gradients of q, k and v, and then with those of their twins. `memory` puts arrays
  // where the context wants them, runs plans, and downloads the results.
  std::pair<AttentionResults, AttentionResults> run(const Context& context, auto&& memory) {
    const Array blank(ordinary_.q.layout().dtype, shape_);
    AttentionResults own{blank, Array(ordinary_.dlse.layout().dtype, ordinary_.dlse.layout().shape), blank,
                         blank, blank};
    AttentionResults twins = own;
    const auto twin = [&](Array& array) {
      return has_twins_ ? std::optional(memory.put(array)) : std::nullopt;
    };
    const LongformerTensors in{memory.put(ordinary_.q), memory.put(ordinary_.k), memory.put(ordinary_.v),
                               memory.put(own.out),     memory.put(own.lse),     memory.put(is_global_),
                               memory.put(is_present_), twin(global_.q),         twin(global_.k),
                               twin(global_.v)};
    memory.run(LongformerPlan(context, in, options_), in);
    const LongformerBackwardTensors back{memory.put(ordinary_.dout),
                                         in.q,
                                         in.k,
                                         in.v,
                                         in.out,
                                         in.lse.value(),
                                         memory.put(ordinary_.dlse),
                                         memory.put(own.dq),
                                         memory.put(own.dk),
                                         memory.put(own.dv),
                                         twin(twins.dq),
                                         twin(twins.dk),
                                         twin(twins.dv),
                                         in.is_global,
                                         in.mask,
                                         in.global_q,
                                         in.global_k,
                                         in.global_v};
    memory.run(LongformerBackwardPlan(context, back, options_), back);
    memory.download();
    return {own, twins};
  }

  std::pair<AttentionResults, AttentionResults> reference() {
    AttentionResults own = reference_of(ordinary_, false);
    const AttentionResults twins = reference_of(global_, true);
    own.lse.for_each([&](const Index& row) { own.lse.set(row, std::max(own.lse[row], twins.lse[row])); });
    own.out.for_each([&](const Index& at) {
      own.out.set(at, own.out[at] + twins.out[at]);
      if (has_twins_) return;
      own.dq.set(at, own.dq[at] + twins.dq[at]);
      own.dk.set(at, own.dk[at] + twins.dk[at]);
      own.dv.set(at, own.dv[at] + twins.dv[at]);
    });
    return {own, twins};
  }

  bool has_twins() const { return has_twins_; }

 private:
  Array normal(DType dtype) {
    return (is_dense_ ? Array(dtype, shape_) : Array(dtype, shape_, random_)).fill_normal(random_);
  }

  Array flags(int64_t rarity, bool rare_value) {
    return Array(DType::kBool, {shape_[0], shape_[2]}, random_).fill([&] {
      return one_in(random_, rarity) == rare_value;
    });
  }

  // The rows of the other kind see nothing, and so give zeros.
  AttentionResults reference_of(AttentionCase part, bool global_rows) const {
    Array mask(DType::kBool, {shape_[0], 1, shape_[2], shape_[2]});
    mask.for_each([&](const Index& at) {
      const Index query{at[0], at[2]};
      const Index key{at[0], at[3]};
      const bool is_near = std::abs(at[2] - at[3]) <= options_.window;
      mask.set(at, is_present_[query] != 0 && is_present_[key] != 0 &&
                       (is_global_[query] != 0) == global_rows &&
                       (global_rows || is_near || is_global_[key] != 0));
    });
    part.mask = mask;
    part.options.dropout = options_.dropout;
    return part.reference();
  }

  Random random_;
  bool is_dense_;
  Dims shape_;
  AttentionCase ordinary_;
  AttentionCase global_;
  Array is_global_;
  Array is_present_;
  bool has_twins_;
  LongformerOptions options_;
};

}  // namespace seqkern::test
