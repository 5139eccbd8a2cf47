// Softmax's backward, as a Pass of job.h.
#pragma once

#include "backend/softmax_problem.h"
#include "cpu/softmax/bf16_pairs.h"
#include "cpu/softmax/dropout.h"
#include "cpu/softmax/functions.h"
#include "cpu/softmax/tiled_tensor.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Arithmetic>
class SoftmaxBackward {
 public:
  using Real = Arithmetic;
  using Problem = SoftmaxBackwardProblem;

  static constexpr int kStatistics = 1;  // sum(dy * y), or sum(dy) for the logarithm.
  static constexpr int kKeptTiles = 2;   // dy and y, unless they can be used where they lie.

  SoftmaxBackward(const Problem& problem, const SoftmaxTiling<Real>& tiling, int /*workers*/,
                  WorkspaceCarver& carver)
      : problem_(problem),
        tiling_(tiling),
        gradient_(tiling, problem.gradient, problem.gradient_type, &SoftmaxOffsets::gradient),
        source_(tiling, problem.source, problem.source_type, &SoftmaxOffsets::source),
        result_(tiling, problem.result, problem.result_type, &SoftmaxOffsets::result),
        dropout_(tiling, problem.has_dropout, carver) {
    if (problem.result != problem.source && problem.result != problem.gradient) result_.allow_streaming(3);
  }

  void prepare() {
    scale_ = static_cast<Real>(problem_.logit_scale.fetch() * problem_.src_scale.fetch() /
                               problem_.dst_scale.fetch());
  }

  void measure(const Tile& tile, const Tile& next, Real* kept, Real* sums) {
    next_dy_ = gradient_.upcoming(next);
    next_y_ = source_.upcoming(next);
    if constexpr (std::is_same_v<Real, float>) {
      if (const Pairs pairs = pairs_of(tile); pairs.exist()) {
        if (!has_whole_rows(tile)) fold_rows(halved(tile), sums, Adding{}, terms_of(pairs));
        return;
      }
    }
    const Matrix<Real> dy = dy_of(tile, kept);
    const Matrix<Real> y = y_of(tile, kept);
    if (dy.data == kept) {
      gradient_.read(tile, dy);
      if (problem_.has_dropout) dropout_.apply(problem_.dropout, tile, dy);
      pad_lines(tile, dy, Real{0});
    }
    if (y.data == kept + tiling_.tile_size) {
      source_.read(tile, y);
      pad_lines(tile, y, Real{0});
    }
    if (has_whole_rows(tile) && result_.in_place_or(tile, {}).data) return;
    // With so little arithmetic, fetching pays most while the result is being written. A tile across rows is
    // too large to wait in the cache until then.
    if (tile.across && !is_small()) {
      fold_across(tile, sums, Adding{}, terms_of(dy, y), next_dy_, next_y_, result_.upcoming(tile));
    } else {
      fold_rows(tile, sums, Adding{}, terms_of(dy, y));
    }
  }

  void combine(Matrix<Real> parts, int64_t count, Real* total) const {
    for (int64_t row = 0; row < tiling_.padded_rows; row += kLanes<Real>) {
      CompensatedSum<Vec<Real>> sum;
      for (int64_t part = 0; part < count; ++part) sum.add(load(parts[part] + row));
      store(total + row, sum.sum);
    }
  }

  void emit(const Tile& tile, Real* kept, const Real* /*sums*/, const Real* total) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (const Pairs pairs = pairs_of(tile); pairs.exist()) return emit_pairs(pairs, tile, total);
    }
    const Matrix<Real> dy = dy_of(tile, kept);
    const Matrix<Real> y = y_of(tile, kept);
    const Matrix<Real> dx = result_.in_place_or(tile, {});
    with_formula([&](auto formula) {
      const auto values = [=](auto of_row) {
        return [&, sum = of_row(total)](int64_t line, int64_t index) {
          return formula(load(dy[line] + index), load(y[line] + index), sum);
        };
      };
      if (dx.data && has_whole_rows(tile)) {
        if (result_.streams()) return sum_and_map_rows<Real, true>(tile, dx, terms_of(dy, y), values);
        return sum_and_map_rows<Real>(tile, dx, terms_of(dy, y), values);
      }
      if (dx.data && is_small()) return map_rows<Real>(tile, dx, values);
      result_.map(tile, {kept, tiling_.pitch}, values, next_dy_, next_y_, result_.upcoming(tile).ahead());
    });
  }

  void clear_padding(const Group& group) const { result_.clear_padding(group); }

 private:
  using V = Vec<Real>;

  // The three tensors are then likely to be in the caches, and fetching them ahead would only take time.
  bool is_small() const {
    return problem_.geometry.rows * problem_.geometry.length <= kCacheBytes / 2 / (3 * int64_t{sizeof(Real)});
  }

  // If the result can be swept where it lies, emit() then takes the sums itself.
  bool has_whole_rows(const Tile& tile) const { return tiling_.tiles == 1 && !tile.across; }

  // There is so little arithmetic that converting bf16 in sweeps of its own would take most of the time.
  struct Pairs {
    Matrix<float> dy;
    Matrix<float> y;
    Matrix<float> dx;

    bool exist() const { return dy.data && y.data && dx.data; }
  };

  Pairs pairs_of(const Tile& tile) const {
    if (problem_.has_dropout) return {};
    return {gradient_.as_pairs(tile), source_.as_pairs(tile), result_.as_pairs(tile)};
  }

  Sheet halved(const Tile& tile) const { return tiling_.sheet_of({tile.lines, tile.count / 2}); }

  // The sweeps' bodies for the terms of a row's sum.
  auto terms_of(Matrix<Real> dy, Matrix<Real> y) const {
    return [=, log = problem_.log](auto /*of_row*/) {
      return [&](int64_t line, int64_t index) {
        return log ? load(dy[line] + index) : load(dy[line] + index) * load(y[line] + index);
      };
    };
  }

  auto terms_of(const Pairs& pairs) const {
    return [pairs, log = problem_.log](auto /*of_row*/) {
      return [&](int64_t line, int64_t index) {
        const PairHalves dy = split_pairs(load(pairs.dy[line] + index));
        if (log) return dy.first + dy.second;
        const PairHalves y = split_pairs(load(pairs.y[line] + index));
        return multiply_add(dy.first, y.first, dy.second * y.second);
      };
    };
  }

  void emit_pairs(const Pairs& pairs, const Tile& tile, const float* total) const {
    with_formula([&](auto formula) {
      const auto values = [=](auto of_row) {
        return [&, sum = of_row(total)](int64_t line, int64_t index) {
          const PairHalves dy = split_pairs(load(pairs.dy[line] + index));
          const PairHalves y = split_pairs(load(pairs.y[line] + index));
          return join_pairs(formula(dy.first, y.first, sum), formula(dy.second, y.second, sum));
        };
      };
      if (has_whole_rows(tile))
        return sum_and_map_rows<float>(halved(tile), pairs.dx, terms_of(pairs), values);
      map_rows<float>(halved(tile), pairs.dx, values, next_dy_.in_pairs(), next_y_.in_pairs(),
                      result_.upcoming(tile).ahead().in_pairs());
    });
  }

  // Calls body with the function that gives dx from dy, y and the row's sum.
  template <class Body>
  void with_formula(Body body) const {
    if (problem_.log) {
      body([scale = scale_](V dy, V y, V sum) { return multiply_add(exponential(y), -sum, dy) * scale; });
    } else {
      body([scale = scale_](V dy, V y, V sum) { return (dy - sum) * y * scale; });
    }
  }

  Matrix<Real> dy_of(const Tile& tile, Real* kept) const {
    const Matrix<Real> copy{kept, tiling_.pitch};
    return problem_.has_dropout ? copy : gradient_.in_place_or(tile, copy);
  }

  Matrix<Real> y_of(const Tile& tile, Real* kept) const {
    return source_.in_place_or(tile, {kept + tiling_.tile_size, tiling_.pitch});
  }

  const Problem& problem_;
  const SoftmaxTiling<Real>& tiling_;
  TiledTensor<Real> gradient_;
  TiledTensor<Real> source_;
  TiledTensor<Real> result_;
  TileDropout<Real> dropout_;
  Real scale_ = 1;
  Upcoming next_dy_{};
  Upcoming next_y_{};
};

}  // namespace seqkern::cpu::SEQKERN_ISA
