// Softmax's backward, as a Pass of job.h.
#pragma once

#include "backend/softmax_problem.h"
#include "cpu/softmax/dropout.h"
#include "cpu/softmax/functions.h"
#include "cpu/softmax/job.h"
#include "cpu/softmax/tiled_tensor.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Arithmetic>
class SoftmaxBackward {
 public:
  using Real = Arithmetic;
  using Problem = SoftmaxBackwardProblem;

  static constexpr int kStatistics = 1;  // sum(dy * y), or sum(dy) for the logarithm.
  static constexpr int kKeptTiles = 2;   // dy and y, unless they can be used where they lie.

  SoftmaxBackward(const Problem& problem, const Tiling<Real>& tiling, WorkspaceCarver& carver)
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

  void measure(const Tile& tile, const Tile& next, Real* kept, Real* sums) const {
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
    const auto terms = [=, log = problem_.log](auto /*of_row*/) {
      return [=](int64_t line, int64_t index) {
        return log ? load(dy[line] + index) : load(dy[line] + index) * load(y[line] + index);
      };
    };
    fold_rows(tile, sums, Adding{}, terms, gradient_.upcoming(next), source_.upcoming(next),
              result_.upcoming(tile));
  }

  void combine(Matrix<Real> parts, int64_t count, Real* total) const {
    for (int64_t row = 0; row < tiling_.padded_rows; row += kLanes<Real>) {
      CompensatedSum<Vec<Real>> sum;
      for (int64_t part = 0; part < count; ++part) sum.add(load(parts[part] + row));
      store(total + row, sum.sum);
    }
  }

  void emit(const Tile& tile, Real* kept, const Real* /*sums*/, const Real* total) const {
    const Matrix<Real> dy = dy_of(tile, kept);
    const Matrix<Real> y = y_of(tile, kept);
    const Matrix<Real> dx = result_.in_place_or(tile, {kept, tiling_.pitch});
    const bool streams = dx.data != kept && result_.streams();
    const Real scale = scale_;
    if (problem_.log) {
      map_rows(tile, dx, streams, [=](auto of_row) {
        return [=, minus_sum = -of_row(total)](int64_t line, int64_t index) {
          return multiply_add(exponential(load(y[line] + index)), minus_sum, load(dy[line] + index)) * scale;
        };
      });
    } else {
      map_rows(tile, dx, streams, [=](auto of_row) {
        return [=, sum = of_row(total)](int64_t line, int64_t index) {
          return (load(dy[line] + index) - sum) * load(y[line] + index) * scale;
        };
      });
    }
    if (dx.data == kept) result_.write(tile, dx);
  }

  void clear_padding(const Group& group) const { result_.clear_padding(group); }

 private:
  Matrix<Real> dy_of(const Tile& tile, Real* kept) const {
    const Matrix<Real> copy{kept, tiling_.pitch};
    return problem_.has_dropout ? copy : gradient_.in_place_or(tile, copy);
  }

  Matrix<Real> y_of(const Tile& tile, Real* kept) const {
    return source_.in_place_or(tile, {kept + tiling_.tile_size, tiling_.pitch});
  }

  const Problem& problem_;
  const Tiling<Real>& tiling_;
  TiledTensor<Real> gradient_;
  TiledTensor<Real> source_;
  TiledTensor<Real> result_;
  TileDropout<Real> dropout_;
  Real scale_ = 1;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
