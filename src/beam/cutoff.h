// The rank that a candidate must beat to be among the best so far.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "beam/emissions.h"
#include "beam/shortlist.h"

namespace seqkern::beam {

class Cutoff {
 public:
  Cutoff(size_t places, size_t results) : places_(places), results_(results) {}

  // It lags behind the ranks that were offered since `raise`.
  double value() const { return value_; }

  // As of the last `raise`: whether no rank has a place.
  bool is_empty() const { return ranks_.empty(); }

  // From now on a rank more than `margin` below the last of the results has no place either.
  void clear(double margin) {
    margin_ = margin;
    ranks_.clear();
    ties_ = 0;
    value_ = kImpossible;
  }

  template <class Candidates, class RankOf>
  void offer(const Candidates& candidates, const RankOf& rank_of) {
    ranks_.append(candidates.size(), [&, value = value_](const auto& add_if) {
      for (const auto& candidate : candidates) add_if(rank_of(candidate) > value, rank_of(candidate));
    });
  }

  void raise() {
    if (margin_ < -kImpossible && ranks_.size() >= results_) {
      const double too_low = just_below(rank_at(results_) - margin_);
      if (too_low > value_) keep_above(too_low);
    }
    if (ranks_.size() >= places_ + (ties_ > 0)) keep_the_placed();
  }

  // Only where that will pay for its time.
  void raise_lazily() {
    if (ranks_.size() > places_ + places_ / 2) keep_the_placed();
  }

  // To be asked once for each candidate after the last `raise`, as those that equal the cutoff share the
  // places that are left.
  bool take_place(double rank) {
    if (rank == value_ && ties_ > 0) [[unlikely]]
      return ties_-- > 0;
    return rank > value_;
  }

 private:
  static double just_below(double rank) {
    using Limits = std::numeric_limits<double>;
    return rank - (std::abs(rank) * Limits::epsilon() + Limits::min());
  }

  void keep_above(double value) {
    ranks_.keep_if([=](double rank) { return rank > value; });
    ties_ = 0;
    value_ = value;
  }

  void keep_the_placed() {
    keep_above(rank_at(places_));
    ties_ = places_ - ranks_.size();
    ranks_.append(ties_, [&](const auto& add_if) {
      for (size_t tie = 0; tie < ties_; ++tie) add_if(true, value_);
    });
  }

  // The best has place 1. This is quickselect without branches on the data, whose mispredictions make
  // std::nth_element several times slower.
  double rank_at(size_t place) {
    if (place == 1) return std::ranges::max(ranks_);
    if (place == ranks_.size()) return std::ranges::min(ranks_);
    for (std::vector<double>* list : {&greater_, &lesser_})
      list->resize(std::max(list->size(), ranks_.size()));
    const double* ranks = ranks_.begin();
    double *greater = greater_.data(), *lesser = lesser_.data();
    for (size_t count = ranks_.size();;) {
      const double a = ranks[count / 4], b = ranks[count / 2], c = ranks[count - 1 - count / 4];
      const double pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
      size_t above = 0, below = 0;
      for (size_t index = 0; index < count; ++index) {
        const double rank = ranks[index];
        greater[above] = lesser[below] = rank;
        above += rank > pivot;
        below += rank < pivot;
      }
      if (place > above && place <= count - below) return pivot;
      const bool is_above = place <= above;
      place -= is_above ? 0 : count - below;
      count = is_above ? above : below;
      ranks = is_above ? greater : lesser;
    }
  }

  size_t places_, results_;
  double margin_ = 0;
  double value_ = kImpossible;
  size_t ties_ = 0;  // How many of the ranks that equal the cutoff have a place.
  Shortlist<double> ranks_;
  std::vector<double> greater_, lesser_;
};

}  // namespace seqkern::beam
