// What follows the softmax itself: post-ops, dst_scale, dropout and the conversion.
#pragma once

#include "cpu/softmax/dropout.h"
#include "cpu/softmax/post_ops.h"
#include "cpu/softmax/tiled_tensor.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class Epilogue {
 public:
  Epilogue(const SoftmaxProblem& problem, const SoftmaxTiling<Real>& tiling, int workers,
           WorkspaceCarver& carver)
      : problem_(problem),
        tiling_(tiling),
        result_(tiling, problem.result, problem.result_type, &SoftmaxOffsets::result),
        mask_(tiling, problem.mask, DType::kU8, &SoftmaxOffsets::mask),
        dropout_(tiling, problem.has_dropout, carver),
        operand_{carver.take<Real>(problem.post_op_count > 0 ? tiling.tile_size : 0), tiling.pitch} {
    // So few threads are held up by their exponentials and not by memory. Those hide the reading of the
    // result's lines, but not a burst of streaming stores.
    constexpr int kFewWorkers = 2;
    constexpr int64_t kLongRow = (256 << 10) / sizeof(Real);  // With its result it leaves a core's caches.
    const bool waits_for_memory = tiling.across || workers > kFewWorkers || tiling.geometry.length > kLongRow;
    if (waits_for_memory && only_stores() && problem.result != problem.source) result_.allow_streaming(2);
  }

  void prepare() {
    const double first = problem_.src_scale.fetch();
    const double last = 1 / problem_.dst_scale.fetch();
    first_scale_ = static_cast<Real>(problem_.post_op_count > 0 ? first : first * last);
    last_scale_ = static_cast<Real>(problem_.post_op_count > 0 ? last : 1);
  }

  const TiledTensor<Real>& result() const { return result_; }

  // The factor for the caller to apply: src_scale, and dst_scale too if nothing comes between them.
  Real first_scale() const { return first_scale_; }

  // Where a tile's values wait for their last factor. In the result itself they need no room in the caches,
  // and its lines arrive while there is arithmetic to do. But lines across rows may all fall into a few cache
  // sets, and a row that is read twice must stay as it is.
  Matrix<Real> waiting_place(const Tile& tile, Matrix<Real> scratch) const {
    const bool may_use_result = only_stores() && !result_.streams() && !tile.across && tiling_.spans == 1;
    return may_use_result ? result_.in_place_or(tile, scratch) : scratch;
  }

  // Takes the values of map_rows's body through all steps, into the result.
  template <class Body>
  void finish(const Tile& tile, Matrix<Real> values, const Body& body) const {
    if (only_stores()) return result_.map(tile, values, body);
    map_rows<Real>(tile, values, body);
    for (int index = 0; index < problem_.post_op_count; ++index) {
      const SoftmaxPostOp& post_op = problem_.post_ops[index];
      if (post_op.kind < PostOp::kRelu) {
        apply_binary(post_op, tile, values, operand_of(post_op, tile));
      } else {
        apply_eltwise(post_op, tile, values);
      }
    }
    if (last_scale_ != 1) scale_values(tile, values, last_scale_);
    if (problem_.has_dropout) {
      const Matrix<Real> kept = dropout_.apply(problem_.dropout, tile, values);
      if (problem_.mask) mask_.write(tile, kept);
    }
    result_.write(tile, values);
  }

  void clear_padding(const Group& group) const {
    result_.clear_padding(group);
    if (problem_.mask) mask_.clear_padding(group);
  }

 private:
  bool only_stores() const { return problem_.post_op_count == 0 && !problem_.has_dropout; }

  // An operand that is the same in every line is read once.
  Matrix<Real> operand_of(const SoftmaxPostOp& post_op, const Tile& tile) const {
    if (post_op.kind == PostOp::kSum) {
      result_.read(tile, operand_);
      return operand_;
    }
    if (!post_op.operand) {
      fill(operand_.data, tile.width, static_cast<Real>(post_op.alpha));
      return {operand_.data, 0};
    }
    const int64_t offset = post_op.row_start(problem_.geometry, tile.group.first_row) +
                           tile.positions.begin * post_op.axis_stride;
    const Lines lines = tiling_.lines_at(post_op.operand, post_op.dtype, offset,
                                         post_op.row_strides[tiling_.lane_dimension], post_op.axis_stride);
    const bool repeats = lines.line_stride == 0;
    read_lines(lines, {repeats ? 1 : tile.lines, tile.count}, operand_);
    return {operand_.data, repeats ? 0 : operand_.pitch};
  }

  const SoftmaxProblem& problem_;
  const SoftmaxTiling<Real>& tiling_;
  TiledTensor<Real> result_;
  TiledTensor<Real> mask_;
  TileDropout<Real> dropout_;
  Matrix<Real> operand_;
  Real first_scale_ = 1;
  Real last_scale_ = 1;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
