// The rank that a candidate must beat to be among the best so far.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "beam/emissions.h"

namespace seqkern::beam {

class Cutoff {
 public:
  explicit Cutoff(size_t places) : places_(places) {}

  // It lags behind the ranks that were added since `raise`.
  double value() const { return value_; }

  // As of the last `raise`: how many of the ranks that equal the cutoff have a place.
  size_t ties() const { return ties_; }

  // From now on a rank more than `margin` below the best has no place either.
  void clear(double margin) {
    margin_ = margin;
    count_ = ties_ = 0;
    value_ = best_ = kImpossible;
  }

  // Makes room for that many more calls of `offer`.
  void reserve(size_t more) {
    if (ranks_.size() > count_ + more) return;
    for (std::vector<double>* list : {&ranks_, &greater_, &lesser_}) list->resize(2 * (count_ + more) + 1);
  }

  bool offer(double rank) {
    best_ = std::max(best_, rank);
    ranks_[count_] = rank;
    count_ += rank > value_;
    return rank > value_;
  }

  // With `lazily` it looks for the last place only once that would pay for its time.
  void raise(bool lazily = false) {
    if (best_ - margin_ > value_) {
      const double too_low = std::nextafter(best_ - margin_, kImpossible);
      if (too_low > value_) keep_above(too_low);
    }
    const bool is_known = ties_ > 0;
    if (count_ < places_ + is_known + (lazily && is_known ? places_ / 2 : 0)) return;
    keep_above(count_ == places_ ? *std::min_element(ranks_.data(), ranks_.data() + count_) : last_placed());
    ties_ = places_ - count_;
    std::fill_n(ranks_.data() + count_, ties_, value_);
    count_ = places_;
  }

 private:
  void keep_above(double value) {
    size_t above = 0;
    for (size_t index = 0; index < count_; ++index) {
      ranks_[above] = ranks_[index];
      above += ranks_[index] > value;
    }
    count_ = above;
    ties_ = 0;
    value_ = value;
  }

  // Quickselect without branches on the data, whose mispredictions make std::nth_element several times
  // slower.
  double last_placed() {
    const double* ranks = ranks_.data();
    double *greater = greater_.data(), *lesser = lesser_.data();
    for (size_t count = count_, place = places_;;) {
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

  size_t places_;
  double margin_ = 0;
  size_t count_ = 0;
  size_t ties_ = 0;
  double value_ = kImpossible, best_ = kImpossible;
  std::vector<double> ranks_, greater_, lesser_;
};

}  // namespace seqkern::beam
