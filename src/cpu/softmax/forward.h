// Softmax's forward, as a Pass of job.h.
//
// Each tile takes its exponentials from its own maximum, while it is in the cache. One factor per tile and
// row then corrects for the row's maximum and divides by its sum.
#pragma once

#include <limits>

#include "backend/softmax_problem.h"
#include "cpu/softmax/epilogue.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Arithmetic>
class SoftmaxForward {
 public:
  using Real = Arithmetic;
  using Problem = SoftmaxProblem;

  // A row's maximum, and the sum of its exponentials. For the logarithm the sum leaves out the 1 of the
  // maximum itself, beside which small terms would be lost.
  static constexpr int kStatistics = 2;
  static constexpr int kKeptTiles = 1;

  SoftmaxForward(const Problem& problem, const SoftmaxTiling<Real>& tiling, int workers,
                 WorkspaceCarver& carver)
      : problem_(problem),
        tiling_(tiling),
        source_(tiling, problem.source, problem.source_type, &SoftmaxOffsets::source),
        epilogue_(problem, tiling, workers, carver),
        per_row_(take_dense<Real>(carver, 2, tiling.padded_rows)),
        powers_{carver.take<Real>(problem.log ? tiling.tile_size : 0), tiling.pitch} {}

  void prepare() {
    const double scale = problem_.logit_scale.fetch();
    const double magnitude = scale == 0 ? 1 : __builtin_fabs(scale);
    // The sign goes into the values, so that their maximum is the one to subtract. So does part of a slope
    // that is too small for Powers.
    const double part = magnitude < 0x1p-1012 ? 0x1p-64 : 1;
    prescale_ = static_cast<Real>(scale > 0 ? part : scale < 0 ? -part : 0);
    slope_ = static_cast<Real>(magnitude / part);
    binary_slope_ = slope_ < kLargest / kLog2E<Real> ? slope_ * kLog2E<Real> : kLargest;
    epilogue_.prepare();
  }

  void measure(const Tile& tile, const Tile& next, Real* kept, Real* statistics) const {
    const Matrix<Real> values{kept, tiling_.pitch};
    const Matrix<Real> x = logits(tile, values);
    find_largest(tile, x, x.data == kept, statistics);
    Real* origins = per_row_[0];
    for_rows(tile, [&](int64_t row) { store(origins + row, origin(load(statistics + row))); });

    const auto below_largest = [=](auto of_row) {
      return
          [&, from = of_row(origins)](int64_t line, int64_t index) { return load(x[line] + index) - from; };
    };
    Real* sums = statistics + tiling_.padded_rows;
    const Matrix<Real> powers = problem_.log ? powers_ : epilogue_.waiting_place(tile, values);
    fold_rows(tile, sums, Keeping(AddingPowers(binary_slope_), powers), below_largest, source_.upcoming(next),
              epilogue_.result().upcoming(next));
    if (problem_.log) leave_out_largest(tile, sums);
  }

  void combine(Matrix<Real> parts, int64_t count, Real* total) const {
    const int64_t rows = tiling_.padded_rows;
    const Real left_out = problem_.log ? 1 : 0;
    for (int64_t row = 0; row < rows; row += kLanes<Real>) {
      V largest = splat(-kInfinity<Real>);
      for (int64_t part = 0; part < count; ++part) largest = max(largest, load(parts[part] + row));
      CompensatedSum<V> sum;
      V ties{};
      for (int64_t part = 0; part < count; ++part) {
        const V below = load(parts[part] + row) - origin(largest);
        const V own = load(parts[part] + rows + row);
        sum.add(below == 0 ? own : (own + left_out) * weight(below));
        ties += below == 0 ? splat(left_out) : V{};
      }
      store(total + row, largest);
      store(total + rows + row, sum.sum + (ties - left_out));
    }
  }

  void emit(const Tile& tile, Real* kept, const Real* statistics, const Real* total) const {
    const Matrix<Real> values{kept, tiling_.pitch};
    const Real* sums = total + tiling_.padded_rows;
    const Real scale = epilogue_.first_scale();
    const Real empty_sum = problem_.inf_as_zero ? 1 : 0;
    if (problem_.log) {
      Real* origins = per_row_[0];
      Real* logarithms = per_row_[1];
      for_rows(tile, [&](int64_t row) {
        const V sum = load(sums + row);
        store(origins + row, origin(load(total + row)));
        store(logarithms + row, logarithm_of_one_plus(sum == -1 ? splat(empty_sum - 1) : sum));
      });
      const auto finish = [&](auto below, Real slope) {
        epilogue_.finish(tile, values, [=, x = logits(tile, values)](auto of_row) {
          return [&, from = of_row(origins), log_of_sum = of_row(logarithms)](int64_t line, int64_t index) {
            return multiply_add(below(load(x[line] + index), from), splat(slope), -log_of_sum) * scale;
          };
        });
      };
      if (slope_ >= 1) return finish([](V x, V from) { return x - from; }, slope_);
      // No difference of halves overflows, and such a slope may keep the result in range.
      finish([](V x, V from) { return multiply_add(x, splat(Real{0.5}), from * Real{-0.5}); }, 2 * slope_);
    } else {
      Real* factors = per_row_[0];
      for_rows(tile, [&](int64_t row) {
        const V sum = load(sums + row);
        V factor = scale / (sum == 0 ? splat(empty_sum) : sum);
        if (statistics != total) factor *= weight(load(statistics + row) - origin(load(total + row)));
        store(factors + row, factor);
      });
      epilogue_.finish(tile, values, [=, powers = epilogue_.waiting_place(tile, values)](auto of_row) {
        return [&, factor = of_row(factors)](int64_t line, int64_t index) {
          return load(powers[line] + index) * factor;
        };
      });
    }
  }

  void clear_padding(const Group& group) const { epilogue_.clear_padding(group); }

 private:
  using V = Vec<Real>;

  static constexpr Real kLargest = std::numeric_limits<Real>::max();

  // What to subtract, given the maximum. Values that are all -inf then have exponentials of 0, not NaN.
  static V origin(V largest) { return largest == -kInfinity<Real> ? V{} : largest; }

  V weight(V below_largest) const { return exp2(below_largest * binary_slope_); }

  template <class Body>
  static void for_rows(const Tile& tile, Body body) {
    for (int64_t row = 0; row < tile.group.rows; row += kLanes<Real>) body(row);
  }

  Matrix<Real> logits(const Tile& tile, Matrix<Real> copy) const {
    return prescale_ == 1 ? source_.in_place_or(tile, copy) : copy;
  }

  template <class Stored>
  static auto as_they_are(Matrix<Stored> x) {
    return [=](auto /*of_row*/) {
      return [&](int64_t line, int64_t index) { return load_as<Real>(x[line] + index); };
    };
  }

  // Also reads the logits into x, if that is a copy.
  void find_largest(const Tile& tile, Matrix<Real> x, bool is_copy, Real* largest) const {
    const auto convert = [&](auto halves) {
      fold_rows(tile, largest, Keeping(TakingLargest{}, x), as_they_are(halves));
    };
    if (prescale_ == 1 && source_.with_halves(tile, convert)) return;
    if (is_copy) {
      source_.read(tile, x);
      if (prescale_ != 1) scale_values(tile, x, prescale_);
      pad_lines(tile, x, -kInfinity<Real>);
    }
    fold_rows(tile, largest, TakingLargest{}, as_they_are(x));
  }

  // Takes the 1 of the maximum out of each sum. A sum below 2 has only one such term, and has rounded away
  // too much of the others, so they are added again.
  void leave_out_largest(const Tile& tile, Real* sums) const {
    const auto is_peaked = [](V sum) { return (sum >= 1) & (sum < 2); };
    BitsOf<V> any_peaked{};
    for_rows(tile, [&](int64_t row) { any_peaked |= is_peaked(load(sums + row)); });
    Real* others = per_row_[1];
    if (any(any_peaked)) {
      fold_rows(tile, others, Adding{}, [powers = powers_](auto /*of_row*/) {
        return [&](int64_t line, int64_t index) {
          const V power = load(powers[line] + index);
          return power == 1 ? V{} : power;
        };
      });
    }
    for_rows(tile, [&](int64_t row) {
      const V sum = load(sums + row);
      store(sums + row, is_peaked(sum) ? load(others + row) : sum - 1);
    });
  }

  const Problem& problem_;
  const SoftmaxTiling<Real>& tiling_;
  TiledTensor<Real> source_;
  Epilogue<Real> epilogue_;
  Matrix<Real> per_row_;
  Matrix<Real> powers_;  // For the logarithm, which keeps the logits in their place.
  // Their product is logit_scale.
  Real prescale_ = 1;
  Real slope_ = 1;
  Real binary_slope_ = 1;  // For powers of 2.
};

}  // namespace seqkern::cpu::SEQKERN_ISA
