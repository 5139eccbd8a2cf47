// The softmax of a panel of queries, built up one tile of keys at a time.
#pragma once

#include "cpu/attention/result_row.h"
#include "cpu/attention/scores.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class OnlineSoftmax {
  using Real = typename Tiles::Real;
  using Word = typename Tiles::Word;
  using V = Vec<Real>;
  static constexpr int64_t kPack = Tiles::kPack;
  static constexpr bool kRounds = kPack > 1;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kRows = Tiles::kPanelRows;

 public:
  // `memory` is for the weighted sums of values, [channel][query]. Tiles hold the scores over `tile_scale`.
  // Normaliser explains `damping`.
  void start(Real* memory, int64_t channels, int64_t width, Real tile_scale, Real damping) {
    weighted_values_ = {memory, kRows};
    channels_ = channels;
    width_ = width;
    tile_scale_ = tile_scale;
    damping_ = damping;
    clear(weighted_values_, channels, width);
    fill(references_, width, -kLargest<Real>);
    fill(sums_, width, Real{});
    if (kRounds) fill(rounded_sums_, width, Real{});
  }

  // Turns a tile of scores into weights, packed for the product with the values. `dropout` may be null.
  [[gnu::flatten, gnu::noinline]] void weigh(Matrix<Real> scores, int64_t keys, Matrix<Real> dropout,
                                             Matrix<Word> weights) {
    raise_references(scores.data, keys);
    for (int64_t lane = 0; lane < width_; lane += kWidth) {
      if (dropout.data || damping_ != 1) {
        exponentiate<true>(scores.data, keys, lane, dropout.data, weights.data);
      } else {
        exponentiate<false>(scores.data, keys, lane, nullptr, weights.data);
      }
    }
  }

  // The parts of weigh, for callers that exponentiate: a weight is 2^((score - reference) * to_base2).
  void raise_references(const Real* scores, int64_t keys) {
    for (int64_t lane = 0; lane < width_; lane += kWidth) raise_reference(scores + lane, keys, lane);
  }
  V references(int64_t lane) const { return load(references_ + lane); }
  Real to_base2() const { return tile_scale_ * kLog2E<Real>; }
  void add_to_sums(int64_t lane, V sums) { add_to(sums_ + lane, sums); }

  // Counts a tile's kept weights again, as the product with the values takes them.
  void count_rounded(Matrix<Word> weights, int64_t keys) {
    if constexpr (kRounds) {
      const U32 ones = Tiles::pack_along_column({splat(1.F), splat(1.F)});
      for (int64_t lane = 0; lane < width_; lane += 2 * kWidth) {
        V sums[2][2] = {};
        for (int64_t word = 0; word < keys / kPack; word += 2) {
          unroll<4>([&](int part) {
            V& sum = sums[part % 2][part / 2];
            sum = multiply_add(load(&weights(word + part / 2, lane + part % 2 * kWidth)), ones, sum);
          });
        }
        unroll<2>(
            [&](int half) { add_to(rounded_sums_ + lane + half * kWidth, sums[half][0] + sums[half][1]); });
      }
    }
  }

  void scale_values(Real factor) const {
    for (int64_t lane = 0; lane < width_; lane += kWidth) scale_lanes(lane, splat(factor));
  }

  Matrix<Real> weighted_values() const { return weighted_values_; }
  bool has_overflowed() const { return damping_ == 1 && !is_finite(weighted_values_, channels_, width_); }

  Normaliser<Real> normaliser(int64_t row) const {
    return {references_[row] * tile_scale_, sums_[row], kRounds ? rounded_sums_[row] / damping_ : sums_[row],
            damping_};
  }

 private:
  static void add_to(Real* sums, V terms) { store(sums, load(sums) + terms); }

  void raise_reference(const Real* scores, int64_t keys, int64_t lane) {
    const V old_reference = references(lane);
    V highest[4] = {old_reference, old_reference, old_reference, old_reference};
    for (int64_t key = 0; key < keys; key += 4) {
      unroll<4>([&](int part) { highest[part] = max(highest[part], load(scores + (key + part) * kRows)); });
    }
    const V maximum = max(max(highest[0], highest[1]), max(highest[2], highest[3]));
    const V rise = (maximum - old_reference) * to_base2();
    const auto is_raised = rise > kReferenceSlack;
    if (!any(is_raised)) return;
    store(references_ + lane, is_raised ? maximum : old_reference);
    if (!any(load(sums_ + lane) != 0)) return;
    const V factor = exp2(is_raised ? -rise : V{});
    store(sums_ + lane, load(sums_ + lane) * factor);
    if (kRounds) store(rounded_sums_ + lane, load(rounded_sums_ + lane) * factor);
    scale_lanes(lane, factor);
  }

  void scale_lanes(int64_t lane, V factor) const {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      store(&weighted_values_(channel, lane), load(&weighted_values_(channel, lane)) * factor);
    }
  }

  template <bool kHasFactors>
  void exponentiate(const Real* scores, int64_t keys, int64_t lane, const Real* dropout, Word* weights) {
    const V reference = references(lane);
    const Real factor = to_base2();
    const V damping = splat(damping_);
    V sum{};
    V dropped{};
    for (int64_t key = 0; key < keys; key += 4) {
      V four[4 / kPack][kPack];
      const auto weight = [&](int part) -> V& { return four[part / kPack][part % kPack]; };
      // Subtracting comes first, as a score near the lowest number would overflow when multiplied.
      unroll<4>([&](int part) {
        weight(part) = weight_exp2<Tiles>((load(scores + (key + part) * kRows + lane) - reference) * factor);
      });
      sum += (weight(0) + weight(1)) + (weight(2) + weight(3));
      if constexpr (kHasFactors) {
        unroll<4>([&](int part) {
          const V whole = weight(part) * damping;
          weight(part) = dropout ? whole * load(dropout + (key + part) * kRows + lane) : whole;
          if (kRounds) dropped += whole - weight(part);
        });
      }
      unroll<4 / kPack>([&](int word) {
        store(weights + (key / kPack + word) * kRows + lane, Tiles::pack_along_column(four[word]));
      });
    }
    add_to_sums(lane, sum);
    if (kRounds && kHasFactors) add_to(rounded_sums_ + lane, dropped);
  }

  alignas(kCacheLine) Real references_[kRows];
  Real sums_[kRows];
  Real rounded_sums_[kRounds ? kRows : kWidth];
  Matrix<Real> weighted_values_;
  int64_t channels_;
  int64_t width_;
  Real tile_scale_;
  Real damping_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
