#include "ops/matmul_pieces.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backend/workspace.h"
#include "core/integers.h"
#include "ops/matmul_cuts.h"
#include "ops/matmul_planner.h"

namespace seqkern {
namespace {

using namespace matmul_places;

// The sums of usual layers stay in one run, as they do in BLAS.
constexpr int64_t kLongestUsualSum = 1 << 14;

// Tensor cores round their sums toward zero, so that on the longest even random terms miss the bound of f32.
int64_t longest_run(const Backend& backend, const MatmulProblem& problem, ProductRole role) {
  const bool truncates = backend.device().type == DeviceType::kCuda && size_of(problem.x_dtype) == 2;
  const bool is_strict = problem.out_dtype == DType::kF32 && role == ProductRole::kResult;
  return truncates && is_strict ? kLongestUsualSum / 2 : kLongestUsualSum;
}

bool needs_corrections(const MatmulProblem& problem) {
  return problem.zero_points.has_operands() || problem.y_dtype == DType::kU8;
}

// The terms of a part. 2^16 products with a signed byte fit int32, and 2^15 of any bytes' differences. Equal
// terms, which are the worst, lose up to 3 / 8 of a rounding error at each addition, and that has to stay
// within the bound of the result's type.
int64_t longest_part(const Backend& backend, const MatmulProblem& problem, ProductRole role) {
  if (!is_floating(problem.x_dtype)) return 1 << (needs_corrections(problem) ? 15 : 16);
  const int64_t run = longest_run(backend, problem, role);
  if ((problem.bias || run < kLongestUsualSum) && problem.k.size <= kLongestUsualSum) return run;
  // The CPU's kernels sum in blocks, and then add those. AMX adds to its sum after every 32 terms.
  const int block_bits = !backend.is_cpu() ? 0 : problem.x_dtype == DType::kBF16 ? 5 : 7;
  const bool is_gradient = role != ProductRole::kResult;
  switch (role == ProductRole::kWideGradient ? problem.x_dtype : problem.out_dtype) {
    case DType::kF64: return 1 << (14 + block_bits);
    case DType::kF32: return 1 << ((is_gradient ? 12 : 9) + block_bits);
    case DType::kF16: return 1 << ((is_gradient ? 17 : 16) + block_bits);
    default: return 1 << (19 + block_bits);
  }
}

bool needs_copies(const Backend& backend, const MatmulProblem& problem) {
  const bool is_mixed = is_floating(problem.x_dtype) && problem.x_dtype != problem.y_dtype;
  return (is_mixed || (problem.x_dtype == DType::kF16 && is_scaled_at(problem, kK))) && !backend.is_cpu();
}

// With a y of u8, one operand may have to become i8.
enum class Flipped : uint8_t { kNeither, kX, kY };

// Few rows would not repay a copy of y. Their product is taken the other way round, with y on the left.
Flipped operand_to_flip(const MatmulProblem& problem) {
  constexpr int64_t kFewRows = 16;
  if (problem.y_dtype != DType::kU8) return Flipped::kNeither;
  if (problem.m.size > kFewRows || problem.m.size >= problem.n.size) return Flipped::kY;
  return problem.x_dtype == DType::kU8 ? Flipped::kX : Flipped::kNeither;
}

ZeroPoints after_flip(ZeroPoints zero_points, Flipped flipped) {
  if (flipped != Flipped::kNeither) (flipped == Flipped::kX ? zero_points.x : zero_points.y) -= 128;
  return zero_points;
}

bool has_tiny_scale(const MatmulProblem& problem) {
  return problem.scale != 0 && std::abs(problem.scale) < FLT_MIN && problem.out_dtype != DType::kF64 &&
         is_floating(problem.out_dtype);
}

bool needs_pieces(const Backend& backend, const MatmulProblem& problem, ProductRole role) {
  const int64_t terms = problem.sums.count() * problem.k.size;
  return (terms > longest_run(backend, problem, role) && terms > longest_part(backend, problem, role)) ||
         needs_corrections(problem) || (is_shifted(problem) && !backend.shifts_results(problem)) ||
         (terms > 0 && (needs_copies(backend, problem) || has_tiny_scale(problem)));
}

// Scales by k go into the first copy, whose lines then run along k.
bool is_copied_along_k(const MatmulProblem& problem) {
  const int64_t across = std::abs(problem.m.stride.x);
  return is_scaled_at(problem, kK) || across == 0 || std::abs(problem.k.stride.x) <= across;
}

// Makes the problem one of a copy of its x in f32 or i8, but for the address, and returns the copy's size in
// words of 4 bytes. The copy stays broadcast where x is.
int64_t lay_out_copy_of_x(MatmulProblem& problem) {
  if (problem.x_dtype == DType::kF32) return 0;
  const DType dtype = is_floating(problem.x_dtype) ? DType::kF32 : DType::kI8;
  MatmulAxis& line = is_copied_along_k(problem) ? problem.k : problem.m;
  line.stride.x = 1;
  // Lines are whole vectors of 16 bytes, for the fastest kernels.
  int64_t elements = round_up(line.size, 16 / size_of(dtype));
  for (int place = kK; place >= 0; --place) {
    MatmulAxis& axis = axis_at(problem, place);
    if (&axis == &line || axis.stride.x == 0) continue;
    axis.stride.x = elements;
    elements *= axis.size;
  }
  problem.x_dtype = dtype;
  problem.scales = {};
  return elements * size_of(dtype) / 4;
}

// The product that writes such a copy: x times one.
MatmulProblem copying_of_x(const MatmulProblem& source, const MatmulProblem& target, const void* one) {
  MatmulProblem copy{.x = source.x,
                     .y = one,
                     .out = const_cast<void*>(target.x),
                     .x_dtype = source.x_dtype,
                     .y_dtype = source.x_dtype,
                     .out_dtype = target.x_dtype,
                     .m = {},
                     .n = {},
                     .k = {},
                     .batches = {},
                     .sums = {},
                     .scale = 1,
                     .scales = is_scaled_at(source, kK) ? source.scales : VectorView{},
                     .scaled_axis = ScaledAxis::kM};
  for (int place = 0; place < kPlaces; ++place) {
    const MatmulAxis& from = axis_at(source, place);
    const MatmulAxis axis{from.size, {from.stride.x, 0, axis_at(target, place).stride.x}};
    if (place == (is_copied_along_k(source) ? kK : kM)) {
      copy.m = axis;
    } else if (axis.size > 1 && axis.stride.x != 0) {
      copy.batches.axes[copy.batches.rank++] = axis;
    }
  }
  return with_fewest_loops(copy);
}

// The workspace of a product in pieces, and the steps that each piece takes.
class Pieces {
 public:
  // Without a workspace it is for choosing kernels.
  Pieces(const Backend& backend, const MatmulProblem& problem, ProductRole role, std::byte* workspace)
      : problem_(problem),
        makes_copies_(needs_copies(backend, problem)),
        flipped_(operand_to_flip(problem)),
        zero_points_(after_flip(problem.zero_points, flipped_)),
        scales_sums_(has_tiny_scale(problem) && !needs_corrections(problem)),
        sum_type_(is_floating(problem.x_dtype) ? accumulator_of(problem.x_dtype)
                  : scales_sums_               ? DType::kF32
                                               : DType::kI32),
        cuts_(problem, {longest_part(backend, problem, role), size_of(sum_type_), makes_copies_,
                        [this](const MatmulProblem& part) {
                          return count_copied(part) + count_x_sums(part) + count_y_sums(part);
                        }}) {
    const MatmulProblem& part = cuts_.largest_part();
    const int64_t at_once = cuts_.parts_at_once();
    WorkspaceCarver carver(workspace);
    const int64_t words_of_ones = zero_points_.has_operands() ? ceil_div(part.k.size, 4)
                                  : makes_copies_             ? 1
                                                              : 0;
    ones_ = carver.take<std::byte>(words_of_ones, 4);
    copies_ = carver.take<float>(count_copied(part), at_once);
    x_sums_ = carver.take<uint32_t>(count_x_sums(part), at_once);
    y_sums_ = carver.take<uint32_t>(count_y_sums(part), at_once);
    sums_ = carver.take<std::byte>(count_results(part) * size_of(sum_type_), at_once);
    totals_ = carver.take<int64_t>(count_results(part));
    size_ = carver.size();
    if (!workspace || words_of_ones == 0) return;
    if (makes_copies_) {
      backend.fill({ones_, problem.x_dtype == DType::kF32 ? problem.y_dtype : problem.x_dtype, {1}}, 1);
    } else {
      backend.fill({ones_, DType::kF32, {words_of_ones}}, bits_as<float>(0x01010101));  // Four bytes.
    }
  }

  const MatmulCuts& cuts() const { return cuts_; }

  // The kernels' own workspace follows.
  size_t workspace_size() const { return size_; }

  // Calls multiply(MatmulProblem), and otherwise(a problem of another type), for all steps in order.
  void for_each_step(const MatmulPiece& piece, auto multiply, auto otherwise) const {
    MatmulProblem product = piece.product;
    if (makes_copies_) product = on_copies(product, multiply);
    if (flipped_ == Flipped::kX) product = on_flipped_x(product, otherwise);
    if (flipped_ == Flipped::kY) product = on_flipped_x(product.transposed(), otherwise).transposed();
    if (zero_points_.has_y()) multiply(summing_of_x(product, x_sums_));
    if (zero_points_.x != 0) multiply(summing_of_x(product.transposed(), y_sums_));
    product = with_fewest_loops(into_sums(product, sums_));
    multiply(product.y_dtype == DType::kU8 ? product.transposed() : product);
    otherwise(addition(piece));
  }

 private:
  int64_t count_copied(MatmulProblem part) const {
    const int64_t of_x = makes_copies_ || flipped_ == Flipped::kX ? lay_out_copy_of_x(part) : 0;
    part = part.transposed();  // The first copy has taken the scales, which changes how y's lies.
    return of_x + (makes_copies_ || flipped_ == Flipped::kY ? lay_out_copy_of_x(part) : 0);
  }

  int64_t count_x_sums(const MatmulProblem& part) const {
    return zero_points_.has_y() ? part.batches.count() * part.m.size : 0;
  }
  int64_t count_y_sums(const MatmulProblem& part) const {
    return zero_points_.x != 0 ? part.batches.count() * part.n.size : 0;
  }

  MatmulProblem on_copies(MatmulProblem product, auto& multiply) const {
    int64_t used = 0;
    for (int operand = 0; operand < 2; ++operand, product = product.transposed()) {
      if (product.x_dtype == DType::kF32) continue;
      const MatmulProblem source = product;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): copies_ may be null.
      product.x = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(copies_) + used * sizeof(float));
      used += lay_out_copy_of_x(product);
      multiply(copying_of_x(source, product, ones_));
    }
    product.may_use_tf32 = true;
    return product;
  }

  MatmulProblem on_flipped_x(const MatmulProblem& source, auto& flip) const {
    MatmulProblem product = source;
    product.x = copies_;
    lay_out_copy_of_x(product);
    flip(MatmulFlipProblem{copying_of_x(source, product, nullptr)});
    return product;
  }

  // The product that sums each part of x's rows: x times ones.
  MatmulProblem summing_of_x(MatmulProblem product, uint32_t* sums) const {
    product.n = {};
    product = into_sums(product, sums);
    product.y = ones_;
    product.y_dtype = DType::kI8;
    product.k.stride.y = 1;
    for (MatmulAxis& axis : product.batches.axes) axis.stride.y = 0;
    return with_fewest_loops(product);
  }

  // The product that leaves its parts' sums in the workspace.
  MatmulProblem into_sums(MatmulProblem product, void* sums) const {
    product.out = sums;
    product.out_dtype = sum_type_;
    product.scale = scales_sums_ ? FLT_MIN : 1;
    product.bias = {};
    product.zero_points = {};
    product.keeps_out = nullptr;
    if (!is_scaled_at(product, kK)) product.scales = {};
    int64_t results = 1;
    for (int place = kN; place >= 0; --place) {
      MatmulAxis& axis = axis_at(product, place);
      axis.stride.out = results;
      results *= axis.size;
    }
    if (const int64_t parts = cuts_.count_parts(product); parts > 1) {
      MatmulAxis& axis = axis_at(product, cuts_.batched_place());
      axis.size /= parts;
      product.batches.axes[product.batches.rank++] = {
          parts, {axis.size * axis.stride.x, axis.size * axis.stride.y, results}};
    }
    return product;
  }

  MatmulPartsProblem addition(const MatmulPiece& piece) const {
    MatmulProblem product = piece.product;
    product.k = {};
    product.sums = {};
    if (has_tiny_scale(problem_)) product.scale /= FLT_MIN;
    if (is_scaled_at(product, kK) || !piece.is_last) product.scales = {};
    if (!piece.is_last) product.bias = {};
    product.zero_points.x = zero_points_.x;
    product.zero_points.y = zero_points_.y;
    const int64_t parts = cuts_.count_parts(piece.product);
    return {.product = product,
            .sums = sums_,
            .sum_dtype = sum_type_,
            .parts = parts,
            .totals = totals_,
            .is_first = piece.is_first,
            .is_last = piece.is_last,
            .x_sums = zero_points_.has_y() ? x_sums_ : nullptr,
            .y_sums = zero_points_.x != 0 ? y_sums_ : nullptr,
            .terms = static_cast<uint32_t>(piece.product.k.size / greater(parts, 1)),
            .unit = has_tiny_scale(problem_) && !scales_sums_ ? FLT_MIN : 1};
  }

  const MatmulProblem& problem_;
  bool makes_copies_;
  Flipped flipped_;
  ZeroPoints zero_points_;  // After the flip.
  bool scales_sums_;        // Whether the products take the first step of a tiny scale.
  DType sum_type_;
  MatmulCuts cuts_;
  std::byte* ones_;
  float* copies_;
  uint32_t* x_sums_;
  uint32_t* y_sums_;
  std::byte* sums_;
  int64_t* totals_;
  size_t size_;
};

}  // namespace

MatmulKernels::MatmulKernels(const Backend& backend, const MatmulProblem& problem, ProductRole role)
    : role_(role) {
  if (!needs_pieces(backend, problem, role)) {
    whole_ = backend.select(problem);
    return;
  }
  const Pieces pieces(backend, problem, role, nullptr);
  size_t most = 0;
  pieces.cuts().for_each_kind([&](const MatmulPiece& piece) {
    auto& kernels = of_pieces_.emplace_back();
    pieces.for_each_step(
        piece,
        [&](const MatmulProblem& product) {
          most = std::max(most, kernels.emplace_back(backend.select(product)).workspace_size);
        },
        [&](const auto& step) { most = std::max(most, backend.select(step).workspace_size); });
  });
  whole_ = {"pieces", pieces.workspace_size() + most, nullptr};
}

void MatmulKernels::run(const Backend& backend, const MatmulProblem& problem, std::byte* workspace) const {
  if (of_pieces_.empty()) return whole_.run(backend, problem, workspace);
  const Pieces pieces(backend, problem, role_, workspace);
  workspace += pieces.workspace_size();
  const auto run_piece = [&](const MatmulPiece& piece) {
    auto next = of_pieces_[piece.kind].begin();
    pieces.for_each_step(
        piece, [&](const MatmulProblem& product) { (next++)->run(backend, product, workspace); },
        [&](const auto& step) { backend.select(step).run(backend, step, workspace); });
  };
  pieces.cuts().for_each_piece(std::cref(run_piece));  // A reference needs no allocation.
}

}  // namespace seqkern
