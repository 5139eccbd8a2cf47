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
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kRows = Tiles::kPanelRows;

 public:
  // `memory` is for the weighted sums of values, [channel][query]. Tiles hold the scores over `tile_scale`.
  void start(Real* memory, int64_t channels, int64_t width, Real tile_scale) {
    weighted_values_ = {memory, kRows};
    channels_ = channels;
    width_ = width;
    tile_scale_ = tile_scale;
    clear(weighted_values_, channels, width);
    fill(references_, width, -kLargest<Real>);
    fill(sums_, width, Real{});
  }

  // Turns a tile of scores into weights, packed for the product with the values. `dropout` may be null.
  [[gnu::flatten, gnu::noinline]] void weigh(Matrix<Real> scores, int64_t keys, Matrix<Real> dropout,
                                             Matrix<Word> weights) {
    raise_references(scores.data, keys);
    for (int64_t lane = 0; lane < width_; lane += kWidth) {
      if (dropout.data) {
        exponentiate<true>(scores.data, keys, lane, dropout.data, weights.data);
      } else {
        exponentiate<false>(scores.data, keys, lane, nullptr, weights.data);
      }
    }
  }

  // The parts of weigh, for those who exponentiate themselves: a weight is 2^((score - reference) *
  // to_base2).
  void raise_references(const Real* scores, int64_t keys) {
    for (int64_t lane = 0; lane < width_; lane += kWidth) raise_reference(scores + lane, keys, lane);
  }
  V references(int64_t lane) const { return load(references_ + lane); }
  Real to_base2() const { return tile_scale_ * kLog2E<Real>; }
  void add_to_sums(int64_t lane, V sums) { store(sums_ + lane, load(sums_ + lane) + sums); }

  void scale_values(Real factor) const {
    for (int64_t lane = 0; lane < width_; lane += kWidth) scale_lanes(lane, splat(factor));
  }

  Matrix<Real> weighted_values() const { return weighted_values_; }
  Normaliser<Real> normaliser(int64_t row) const { return {references_[row] * tile_scale_, sums_[row]}; }

 private:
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
    scale_lanes(lane, factor);
  }

  void scale_lanes(int64_t lane, V factor) const {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      store(&weighted_values_(channel, lane), load(&weighted_values_(channel, lane)) * factor);
    }
  }

  template <bool kDropout>
  void exponentiate(const Real* scores, int64_t keys, int64_t lane, const Real* dropout, Word* weights) {
    const V reference = references(lane);
    const Real factor = to_base2();
    V sum{};
    for (int64_t key = 0; key < keys; key += 4) {
      V four[4 / kPack][kPack];
      const auto weight = [&](int part) -> V& { return four[part / kPack][part % kPack]; };
      // Subtracting comes first, as a score near the lowest number would overflow when multiplied.
      unroll<4>([&](int part) {
        weight(part) = weight_exp2<Tiles>((load(scores + (key + part) * kRows + lane) - reference) * factor);
      });
      sum += (weight(0) + weight(1)) + (weight(2) + weight(3));
      if constexpr (kDropout)
        unroll<4>([&](int part) { weight(part) *= load(dropout + (key + part) * kRows + lane); });
      unroll<4 / kPack>([&](int word) {
        store(weights + (key / kPack + word) * kRows + lane, Tiles::pack_along_column(four[word]));
      });
    }
    add_to_sums(lane, sum);
  }

  alignas(kCacheLine) Real references_[kRows];
  Real sums_[kRows];
  Matrix<Real> weighted_values_;
  int64_t channels_;
  int64_t width_;
  Real tile_scale_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
