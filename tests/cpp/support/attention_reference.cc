#include <algorithm>
#include <cmath>

#include "core/philox.h"
#include "support/attention_case.h"

namespace seqkern::test {
namespace {

// Dropout as docs/operators.md defines it, a bit at a time.
double dropout_factor(const Dropout& dropout, uint64_t index) {
  const DropoutNumbers numbers(dropout);
  const double p = numbers.p;
  double rate = p;
  if (p >= 1.0 / 32 && p <= 31.0 / 32) {
    rate = std::floor(256 * p + 0.5) / 256;
  } else if (p > 0 && p < 1) {
    rate = std::clamp(std::floor(65536 * p + 0.5), 1.0, 65535.0) / 65536;
  }
  const auto byte_of = [&](uint64_t block) {
    const auto words = numbers.block<7>(static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32),
                                        ScalarWideMultiply{});
    uint32_t byte = 0;
    for (uint64_t bit = index % 16; bit < 128; bit += 16)
      byte |= (words.word[bit / 32] >> bit % 32 & 1) << bit / 16;
    return byte;
  };
  const uint64_t first = index - index % 16;
  return 256 * byte_of(first) + byte_of(first + 1) >= 65536 * rate ? 1 / (1 - rate) : 0;
}

void add_to(Array& array, const Index& index, double value) { array.set(index, array[index] + value); }

// One query against all of its keys.
class ReferenceRow {
 public:
  ReferenceRow(const AttentionCase& given, const Index& row)
      : case_(given),
        item_(row[0]),
        head_(row[1]),
        query_(row[2]),
        key_head_(head_ / (given.q.layout().size(1) / given.k.layout().size(1))) {
    for (int64_t key = 0; key < given.k.layout().size(2); ++key) {
      if (is_visible(key)) terms_.push_back(term_of(key));
    }
    double highest = -INFINITY;
    for (const Term& term : terms_) highest = std::max(highest, term.score);
    double sum = 0;
    for (const Term& term : terms_) sum += std::exp(term.score - highest);
    lse_ = highest + std::log(sum);
  }

  void add_results(AttentionResults& results) const {
    results.lse.set(at(), lse_);
    double delta = -case_.dlse[at()];
    for (const Term& term : terms_) delta += weight_of(term) * term.dweight;
    for (const Term& term : terms_) {
      const double weight = weight_of(term) * term.dropout;
      for (int64_t channel = 0; channel < case_.v.layout().size(3); ++channel) {
        add_to(results.out, at(channel), weight * case_.v[at_key(term.key, channel)]);
        add_to(results.dv, at_key(term.key, channel), weight * case_.dout[at(channel)]);
      }
      const double dscore = weight_of(term) * (term.dweight - delta);
      if (results.dmask) add_to(*results.dmask, at(term.key), dscore);
      for (int64_t channel = 0; channel < case_.q.layout().size(3); ++channel) {
        const double factor = dscore * term.cap_slope * scale_of(channel);
        add_to(results.dq, at(channel), factor * case_.k[at_key(term.key, channel)]);
        add_to(results.dk, at_key(term.key, channel), factor * case_.q[at(channel)]);
      }
    }
  }

 private:
  struct Term {
    int64_t key;
    double score = 0;
    double cap_slope = 1;
    double dropout = 1;
    double dweight = 0;
  };

  Index at(int64_t last = 0) const { return {item_, head_, query_, last}; }
  Index at_key(int64_t key, int64_t channel) const { return {item_, key_head_, key, channel}; }
  double weight_of(const Term& term) const { return std::exp(term.score - lse_); }
  bool has_boolean_mask() const { return case_.mask && case_.mask->layout().dtype == DType::kBool; }

  double scale_of(int64_t channel) const {
    if (case_.scale) return (*case_.scale)[{channel}];
    return case_.options.scale.value_or(1 / std::sqrt(case_.q.layout().size(3)));
  }

  bool is_visible(int64_t key) const {
    const AttentionOptions& options = case_.options;
    const int64_t end = options.q_offset_last && case_.kv_lengths
                            ? static_cast<int64_t>((*case_.kv_lengths)[{item_}])
                            : case_.k.layout().size(2);
    const int64_t offset = case_.q_offset ? static_cast<int64_t>((*case_.q_offset)[{item_}])
                                          : options.q_offset.value_or(end - case_.q.layout().size(2));
    const int64_t ahead = key - (query_ + offset);
    if (options.causal && ahead > 0) return false;
    if (ahead > options.window.right.value_or(ahead) || -ahead > options.window.left.value_or(-ahead))
      return false;
    if (case_.kv_lengths && static_cast<double>(key) >= (*case_.kv_lengths)[{item_}]) return false;
    return !case_.mask || (*case_.mask)[at(key)] != (has_boolean_mask() ? 0 : -INFINITY);
  }

  Term term_of(int64_t key) const {
    Term term{key};
    for (int64_t channel = 0; channel < case_.q.layout().size(3); ++channel) {
      term.score += case_.q[at(channel)] * scale_of(channel) * case_.k[at_key(key, channel)];
    }
    if (const double cap = case_.options.softcap; cap > 0) {
      term.cap_slope = 1 - std::pow(std::tanh(term.score / cap), 2);
      term.score = cap * std::tanh(term.score / cap);
    }
    if (case_.mask && !has_boolean_mask()) term.score += (*case_.mask)[at(key)];
    if (const auto& dropout = case_.options.dropout) {
      const int64_t index =
          ((item_ * case_.q.layout().size(1) + head_) * (1 << 22) + query_) * (1 << 22) + key;
      term.dropout = dropout_factor(*dropout, index);
    }
    for (int64_t channel = 0; channel < case_.v.layout().size(3); ++channel) {
      term.dweight += case_.dout[at(channel)] * case_.v[at_key(key, channel)] * term.dropout;
    }
    return term;
  }

  const AttentionCase& case_;
  int64_t item_;
  int64_t head_;
  int64_t query_;
  int64_t key_head_;
  std::vector<Term> terms_;
  double lse_;
};

}  // namespace

AttentionResults AttentionCase::reference() const {
  const auto zeros_like = [](const Array& array) {
    return Array(DType::kF64, array.layout().shape).fill([] { return 0; });
  };
  AttentionResults results{zeros_like(dout), zeros_like(dlse), zeros_like(q), zeros_like(k), zeros_like(v)};
  if (mask && mask->layout().dtype != DType::kBool) results.dmask = zeros_like(*mask);
  dlse.for_each([&](const Index& row) { ReferenceRow(*this, row).add_results(results); });
  return results;
}

}  // namespace seqkern::test
