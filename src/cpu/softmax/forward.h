// Softmax's forward, as a Pass of job.h.
//
// Each tile takes its exponentials from its own maximum, while it is in the first-level cache. One factor per
// tile and row then corrects for the row's maximum and divides by its sum.
#pragma once

#include "backend/softmax_problem.h"
#include "cpu/softmax/epilogue.h"
#include "cpu/softmax/job.h"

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

  SoftmaxForward(const Problem& problem, const Tiling<Real>& tiling, WorkspaceCarver& carver)
      : problem_(problem),
        tiling_(tiling),
        source_(tiling, problem.source, problem.source_type, &SoftmaxOffsets::source),
        epilogue_(problem, tiling, carver),
        per_row_(take_dense<Real>(carver, 2, tiling.padded_rows)) {}

  void prepare() {
    // The sign goes into the values, so that their maximum is the one to subtract.
    const double scale = problem_.logit_scale.fetch();
    sign_ = scale > 0 ? 1 : scale < 0 ? -1 : 0;
    constexpr double kLargest = sizeof(Real) == 4 ? 0x1p126 : 0x1p1022;
    const double magnitude = scale == 0 ? 1 : __builtin_fabs(scale);
    slope_ = static_cast<Real>(magnitude > kLargest       ? kLargest
                               : magnitude < 1 / kLargest ? 1 / kLargest
                                                          : magnitude);
    epilogue_.prepare();
  }

  void measure(const Tile& tile, const Tile& next, Real* kept, Real* statistics) const {
    const Matrix<Real> values{kept, tiling_.pitch};
    const Matrix<Real> x = logits(tile, values);
    if (x.data == kept) read(tile, values);
    const auto as_they_are = [=](auto /*of_row*/) {
      return [=](int64_t line, int64_t index) { return load(x[line] + index); };
    };
    fold_rows(tile, statistics, TakingLargest{}, as_they_are);
    Real* origins = per_row_[0];
    for_rows(tile, [&](int64_t row) { store(origins + row, origin(load(statistics + row))); });

    Real* sums = statistics + tiling_.padded_rows;
    const Real slope = slope_ * kLog2E<Real>;
    const Upcoming next_source = source_.upcoming(next);
    const Upcoming result = epilogue_.result().upcoming(tile);
    if (!problem_.log) {
      const auto exponents = [=](auto of_row) {
        return [=, from = of_row(origins)](int64_t line, int64_t index) {
          return (load(x[line] + index) - from) * slope;
        };
      };
      fold_rows(tile, sums, Keeping(AddingPowers{}, values), exponents, next_source, result);
      return;
    }
    const auto lesser_exponents = [=](auto of_row) {
      return [=, from = of_row(origins)](int64_t line, int64_t index) {
        const V below = load(x[line] + index) - from;
        return below == 0 ? splat(-kInfinity<Real>) : below * slope;
      };
    };
    fold_rows(tile, sums, AddingPowers{}, lesser_exponents, next_source, result);
    Real* ties = per_row_[1];
    fold_rows(tile, ties, Adding{}, [=](auto of_row) {
      return [=, from = of_row(origins)](int64_t line, int64_t index) {
        return load(x[line] + index) - from == 0 ? splat(Real{1}) : V{};
      };
    });
    for_rows(tile, [&](int64_t row) { store(sums + row, load(sums + row) + (load(ties + row) - 1)); });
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
    const Matrix<Real> target = epilogue_.target(tile, values);
    const bool streams = target.data != kept && epilogue_.result().streams();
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
      map_rows(tile, target, streams, [=, x = logits(tile, values), slope = slope_](auto of_row) {
        return [=, from = of_row(origins), log_of_sum = of_row(logarithms)](int64_t line, int64_t index) {
          return multiply_add(load(x[line] + index) - from, splat(slope), -log_of_sum) * scale;
        };
      });
    } else {
      Real* factors = per_row_[0];
      for_rows(tile, [&](int64_t row) {
        const V sum = load(sums + row);
        V factor = scale / (sum == 0 ? splat(empty_sum) : sum);
        if (statistics != total) factor *= weight(load(statistics + row) - origin(load(total + row)));
        store(factors + row, factor);
      });
      map_rows(tile, target, streams, [=](auto of_row) {
        return [=, factor = of_row(factors)](int64_t line, int64_t index) {
          return load(values[line] + index) * factor;
        };
      });
    }
    if (target.data == kept) epilogue_.finish(tile, values);
  }

  void clear_padding(const Group& group) const { epilogue_.clear_padding(group); }

 private:
  using V = Vec<Real>;

  // What to subtract, given the maximum. Values that are all -inf then have exponentials of 0, not NaN.
  static V origin(V largest) { return largest == -kInfinity<Real> ? V{} : largest; }

  V weight(V below_largest) const { return exp2(below_largest * (slope_ * kLog2E<Real>)); }

  template <class Body>
  static void for_rows(const Tile& tile, Body body) {
    for (int64_t row = 0; row < tile.group.rows; row += kLanes<Real>) body(row);
  }

  Matrix<Real> logits(const Tile& tile, Matrix<Real> copy) const {
    return sign_ == 1 ? source_.in_place_or(tile, copy) : copy;
  }

  void read(const Tile& tile, Matrix<Real> values) const {
    source_.read(tile, values);
    if (sign_ != 1) scale_values(tile, values, sign_);
    pad_lines(tile, values, -kInfinity<Real>);
  }

  const Problem& problem_;
  const Tiling<Real>& tiling_;
  TiledTensor<Real> source_;
  Epilogue<Real> epilogue_;
  Matrix<Real> per_row_;
  Real sign_ = 1;
  Real slope_ = 1;  // The magnitude of logit_scale.
};

}  // namespace seqkern::cpu::SEQKERN_ISA
