// Scale, cap and mask on a vector of scores, whichever way it lies in the score matrix.
#pragma once

#include <cfloat>

#include "backend/attention_problem.h"
#include "cpu/simd/math.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
inline constexpr Real kLargest = static_cast<Real>(sizeof(Real) == 4 ? FLT_MAX : DBL_MAX);

// Writes each channel's scale over `divisor`, padded with zeros.
template <class Real>
void read_scales(const AttentionInputs& inputs, double divisor, Real* scales, int64_t padded) {
  const auto common = static_cast<Real>(inputs.scale / divisor);
  for (int64_t channel = 0; channel < padded; ++channel)
    scales[channel] = channel < inputs.head_dim ? common : 0;
  for (int64_t channel = 0; inputs.channel_scale && channel < inputs.head_dim; ++channel) {
    scales[channel] = static_cast<Real>(inputs.channel_scale.real(channel));
  }
}

// What is to be added to a tile of scores, [key][lane].
template <class Real>
struct Biases {
  const Real* first = nullptr;
  int64_t pitch = 0;
  bool is_uniform = false;  // A key has one number for all lanes.

  Biases from(int64_t key) const { return {first + key * pitch, pitch, is_uniform}; }

  Vec<Real> operator()(int64_t key, int64_t lane) const {
    return is_uniform ? splat(first[key * pitch]) : load(first + key * pitch + lane);
  }
};

template <class Real>
class ScoreRules {
 public:
  // The products of queries and keys still have to be multiplied by `pending_scale`.
  ScoreRules(const AttentionInputs& inputs, double pending_scale)
      : scale_(static_cast<Real>(pending_scale)), cap_(static_cast<Real>(inputs.softcap)) {
    if (cap_ == 0) return;
    const double factor = 2 * kLog2E<double> * pending_scale / inputs.softcap;
    to_tanh_ = factor < kLargest<Real> ? static_cast<Real>(factor) : kLargest<Real>;
  }

  bool has_cap() const { return cap_ != 0; }
  Vec<Real> scaled(Vec<Real> products) const { return products * scale_; }

  // A capped score is uncap(tanh), and its slope is 1 - tanh^2. This turns products into their tanh.
  template <int kCount>
  void to_cap_tanh(Vec<Real> (&products)[kCount]) const {
    unroll<kCount>([&](int k) { products[k] *= to_tanh_; });
    mostly_small_tanh_base2(products);
  }

  Vec<Real> uncap(Vec<Real> tanh) const { return tanh * cap_; }

  Vec<Real> capped(Vec<Real> products) const {
    Vec<Real> one[] = {products};
    to_cap_tanh(one);
    return uncap(one[0]);
  }

  // A bias of -inf hides a key whatever its score, also one that overflowed.
  static Vec<Real> biased(Vec<Real> scores, Vec<Real> bias) {
    using Bits = BitsOf<Vec<Real>>;  // Comparing integers leaves the multipliers free.
    return (bits_as<Bits>(bias) == bits_as<Bits>(splat(-kInfinity<Real>)) ? Vec<Real>{} : scores) + bias;
  }

 private:
  Real scale_;
  Real cap_;
  Real to_tanh_ = 0;
};

// Online softmax subtracts a reference from the scores, which need only be near their maximum. It is raised
// when a score passes it by this many powers of two, so the sums are seldom rescaled. It starts at the lowest
// finite number rather than at -inf, which makes hidden scores and empty rows need no special case.
inline constexpr float kReferenceSlack = 8;

}  // namespace seqkern::cpu::SEQKERN_ISA
