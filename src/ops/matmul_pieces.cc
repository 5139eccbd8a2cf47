#include "ops/matmul_pieces.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backend/workspace.h"
#include "core/integers.h"
#include "ops/matmul_planner.h"

namespace seqkern {
namespace {

// With totals of 8 bytes each, a piece takes 64 MiB at most.
constexpr int64_t kMostResults = 2 << 20;
constexpr int64_t kMostPartBytes = 16 << 20;
constexpr int64_t kMostExtraWords = 8 << 20;

// The sums of usual layers stay in one run, as they do in BLAS.
constexpr int64_t kLongestUsualSum = 1 << 14;

// The places of a product's axes: first those of its results, and then those of its terms.
constexpr int kM = MatmulAxes::kMost;
constexpr int kN = kM + 1;
constexpr int kFirstSum = kN + 1;
constexpr int kK = kFirstSum + MatmulAxes::kMost;
constexpr int kPlaces = kK + 1;

template <class Problem>
auto& axis_at(Problem& problem, int place) {
  if (place < kM) return problem.batches.axes[place];
  if (place < kFirstSum) return place == kM ? problem.m : problem.n;
  return place < kK ? problem.sums.axes[place - kFirstSum] : problem.k;
}

int place_of(ScaledAxis axis) { return axis == ScaledAxis::kM ? kM : axis == ScaledAxis::kN ? kN : kK; }

bool is_scaled_at(const MatmulProblem& problem, int place) {
  return problem.scales && place == place_of(problem.scaled_axis);
}

// Long axes keep whole tiles, and pieces that start aligned.
void halve(MatmulAxis& axis) { axis.size = round_up(ceil_div(axis.size, 2), axis.size > 256 ? 128 : 1); }

bool is_cpu(const Backend& backend) { return backend.device() == Device{}; }

bool needs_corrections(const MatmulProblem& problem) {
  return problem.zero_points.has_operands() || problem.y_dtype == DType::kU8;
}

// The terms of a part. 2^16 products with a signed byte fit int32, and 2^15 of any bytes' differences. Equal
// terms, which are the worst, lose up to 3 / 8 of a rounding error at each addition, and that has to stay
// within the bound of the result's type.
int64_t longest_part(const Backend& backend, const MatmulProblem& problem, ProductRole role) {
  if (!is_floating(problem.x_dtype)) return 1 << (needs_corrections(problem) ? 15 : 16);
  if (problem.bias && problem.k.size <= kLongestUsualSum) return kLongestUsualSum;
  // The CPU's kernels sum in blocks, and then add those. AMX adds to its sum after every 32 terms.
  const int block_bits = !is_cpu(backend) ? 0 : problem.x_dtype == DType::kBF16 ? 5 : 7;
  const bool is_gradient = role == ProductRole::kGradient;
  switch (problem.out_dtype) {
    case DType::kF64: return 1 << (14 + block_bits);
    case DType::kF32: return 1 << ((is_gradient ? 12 : 9) + block_bits);
    case DType::kF16: return 1 << ((is_gradient ? 17 : 16) + block_bits);
    default: return 1 << (19 + block_bits);
  }
}

bool needs_copies(const Backend& backend, const MatmulProblem& problem) {
  const bool is_mixed = is_floating(problem.x_dtype) && problem.x_dtype != problem.y_dtype;
  return (is_mixed || (problem.x_dtype == DType::kF16 && is_scaled_at(problem, kK))) && !is_cpu(backend);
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

bool has_tiny_scale(const MatmulProblem& problem) {
  return problem.scale != 0 && std::abs(problem.scale) < FLT_MIN && problem.out_dtype != DType::kF64 &&
         is_floating(problem.out_dtype);
}

bool needs_pieces(const Backend& backend, const MatmulProblem& problem, ProductRole role) {
  const int64_t terms = problem.sums.count() * problem.k.size;
  return (terms > kLongestUsualSum && terms > longest_part(backend, problem, role)) ||
         needs_corrections(problem) || (is_shifted(problem) && !is_cpu(backend)) ||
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

// How a product is cut, and the steps that follow from it.
class Pieces {
 public:
  // Without a workspace it is for choosing kernels, and the steps' addresses tell only the least alignment.
  Pieces(const Backend& backend, const MatmulProblem& problem, ProductRole role, std::byte* workspace)
      : problem_(problem),
        part_(problem),
        makes_copies_(needs_copies(backend, problem)),
        flipped_(operand_to_flip(problem)),
        zero_points_(problem.zero_points),
        is_choosing_(workspace == nullptr),
        scales_sums_(has_tiny_scale(problem) && !needs_corrections(problem)),
        sum_type_(is_floating(problem.x_dtype) ? accumulator_of(problem.x_dtype)
                  : scales_sums_               ? DType::kF32
                                               : DType::kI32) {
    if (flipped_ != Flipped::kNeither) (flipped_ == Flipped::kX ? zero_points_.x : zero_points_.y) -= 128;
    // A batch of parts, and a copy, each have one more batch axis than the product.
    const bool has_room = problem.batches.rank + problem.sums.rank < MatmulAxes::kMost;
    if (!has_room) axis_at(part_, problem.batches.rank > 0 ? 0 : kFirstSum).size = 1;
    cut_results();
    cut_terms(longest_part(backend, problem, role));
    while (count_extra_words() > kMostExtraWords) halve(axis_at(part_, longest_axis()));
    if (has_room) batch_parts();

    WorkspaceCarver carver(workspace);
    const int64_t words_of_ones = zero_points_.has_operands() ? ceil_div(part_.k.size, 4)
                                  : makes_copies_             ? 1
                                                              : 0;
    ones_ = carver.take<std::byte>(words_of_ones, 4);
    copies_ = carver.take<float>(count_copied(), parts_at_once_);
    x_sums_ = carver.take<uint32_t>(count_x_sums(), parts_at_once_);
    y_sums_ = carver.take<uint32_t>(count_y_sums(), parts_at_once_);
    sums_ = carver.take<std::byte>(count_results(part_) * size_of(sum_type_), parts_at_once_);
    totals_ = carver.take<int64_t>(count_results(part_));
    size_ = carver.size();
    if (is_choosing_ || words_of_ones == 0) return;
    if (makes_copies_) {
      fill_on_device(backend, ones_, problem.x_dtype == DType::kF32 ? problem.y_dtype : problem.x_dtype, 1,
                     1);
    } else {
      fill_on_device(backend, ones_, DType::kF32, words_of_ones, bits_as<float>(0x01010101));  // Four bytes.
    }
  }

  // The kernels' own workspace follows.
  size_t workspace_size() const { return size_; }

  // Calls multiply(MatmulProblem), and otherwise(a problem of another type), for all steps in order.
  void for_each_step(auto multiply, auto otherwise) const {
    for_each_piece({problem_}, 0, [&](const Piece& piece) {
      MatmulProblem product = piece.product;
      if (makes_copies_) product = on_copies(product, multiply);
      if (flipped_ == Flipped::kX) product = on_flipped_x(product, otherwise);
      if (flipped_ == Flipped::kY) product = on_flipped_x(product.transposed(), otherwise).transposed();
      if (zero_points_.has_y()) multiply(summing_of_x(product, x_sums_));
      if (zero_points_.x != 0) multiply(summing_of_x(product.transposed(), y_sums_));
      product = with_fewest_loops(into_sums(product, sums_));
      multiply(product.y_dtype == DType::kU8 ? product.transposed() : product);
      otherwise(addition(piece));
    });
  }

 private:
  // Some results, and one or more parts of their sums.
  struct Piece {
    MatmulProblem product;
    bool is_first = true;
    bool is_last = true;
  };

  // Batch axes go first, because cutting m or n makes each piece read all of the other operand.
  void cut_results() {
    const auto is_large = [&] { return count_results(part_) > kMostResults; };
    for (MatmulAxis& axis : part_.batches.axes) {
      while (axis.size > 1 && is_large()) halve(axis);
    }
    // GCC 12 makes an endless loop of halving through a conditional reference.
    while (is_large()) {
      if (part_.m.size > part_.n.size) {
        halve(part_.m);
      } else {
        halve(part_.n);
      }
    }
  }

  void cut_terms(int64_t terms) {
    for (int place = kK; place >= kFirstSum; --place) {
      int64_t& size = axis_at(part_, place).size;
      size = clamped(size, 1, terms);
      terms /= size;
    }
  }

  int64_t count_copied() const {
    MatmulProblem product = part_;
    const int64_t of_x = makes_copies_ || flipped_ == Flipped::kX ? lay_out_copy_of_x(product) : 0;
    product = product.transposed();  // The first copy has taken the scales, which changes how y's lies.
    return of_x + (makes_copies_ || flipped_ == Flipped::kY ? lay_out_copy_of_x(product) : 0);
  }

  int64_t count_x_sums() const { return zero_points_.has_y() ? part_.batches.count() * part_.m.size : 0; }
  int64_t count_y_sums() const { return zero_points_.x != 0 ? part_.batches.count() * part_.n.size : 0; }
  int64_t count_extra_words() const { return count_copied() + count_x_sums() + count_y_sums(); }

  int longest_axis() const {
    int longest = 0;
    for (int place = 1; place < kPlaces; ++place) {
      if (axis_at(part_, place).size > axis_at(part_, longest).size) longest = place;
    }
    return longest;
  }

  // Along the axis that has the most parts. Scales cannot change from one batch item to the next.
  void batch_parts() {
    for (int place = kFirstSum; place < kPlaces; ++place) {
      const int64_t parts = axis_at(problem_, place).size / axis_at(part_, place).size;
      if (parts <= parts_at_once_ || (is_scaled_at(problem_, place) && !makes_copies_)) continue;
      parts_at_once_ = parts;
      batched_place_ = place;
    }
    parts_at_once_ = std::min({parts_at_once_, kMostPartBytes / size_of(sum_type_) / count_results(part_),
                               kMostExtraWords / greater(count_extra_words(), 1)});
  }

  template <class Void>
  void advance(Void*& address, int64_t elements, DType dtype) const {
    const auto start = reinterpret_cast<uintptr_t>(address);
    const auto bytes = static_cast<uintptr_t>(elements * size_of(dtype));
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    address = reinterpret_cast<Void*>(is_choosing_ ? start | bytes : start + bytes);
  }

  void advance(VectorView& vector, int64_t values) const {
    if (vector) advance(vector.data, values * vector.stride, vector.dtype);
  }

  // Cuts along the axes from `place` on. A sum without terms is one piece.
  template <class Visit>
  // NOLINTNEXTLINE(misc-no-recursion): one level for each axis.
  void for_each_piece(const Piece& uncut, int place, const Visit& visit) const {
    if (place == kPlaces) return visit(uncut);
    const auto [size, stride] = axis_at(problem_, place);
    const int64_t length = axis_at(part_, place).size;
    const int64_t at_once = place == batched_place_ ? parts_at_once_ : 1;
    for (int64_t start = 0, left = size;; left = size - start) {
      Piece piece = uncut;
      MatmulProblem& product = piece.product;
      advance(product.x, start * stride.x, product.x_dtype);
      advance(product.y, start * stride.y, product.y_dtype);
      advance(product.out, start * stride.out, product.out_dtype);
      if (place == place_of(product.scaled_axis)) {
        advance(product.scales, start);
        advance(product.bias, start);
      }
      if (place == kN) advance(product.zero_points.of_columns, start);
      const int64_t taken = left < length ? left : lesser(left / length, at_once) * length;
      axis_at(product, place).size = taken;
      if (place >= kFirstSum) {
        piece.is_first &= start == 0;
        piece.is_last &= taken == left;
      }
      for_each_piece(piece, place + 1, visit);
      if (taken == left) return;
      start += taken;
    }
  }

  MatmulProblem on_copies(MatmulProblem product, auto& multiply) const {
    int64_t used = 0;
    for (int operand = 0; operand < 2; ++operand, product = product.transposed()) {
      if (product.x_dtype == DType::kF32) continue;
      const MatmulProblem source = product;
      product.x = copies_;
      advance(product.x, used, DType::kF32);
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

  int64_t count_parts(const MatmulProblem& product) const {
    return ceil_div(axis_at(product, batched_place_).size, axis_at(part_, batched_place_).size);
  }

  // The product that leaves its parts' sums in the workspace.
  MatmulProblem into_sums(MatmulProblem product, void* sums) const {
    product.out = sums;
    product.out_dtype = sum_type_;
    product.scale = scales_sums_ ? FLT_MIN : 1;
    product.bias = {};
    product.zero_points = {};
    if (!is_scaled_at(product, kK)) product.scales = {};
    int64_t results = 1;
    for (int place = kN; place >= 0; --place) {
      MatmulAxis& axis = axis_at(product, place);
      axis.stride.out = results;
      results *= axis.size;
    }
    if (const int64_t parts = count_parts(product); parts > 1) {
      MatmulAxis& axis = axis_at(product, batched_place_);
      axis.size /= parts;
      product.batches.axes[product.batches.rank++] = {
          parts, {axis.size * axis.stride.x, axis.size * axis.stride.y, results}};
    }
    return product;
  }

  MatmulPartsProblem addition(const Piece& piece) const {
    MatmulProblem product = piece.product;
    product.k = {};
    product.sums = {};
    if (has_tiny_scale(problem_)) product.scale /= FLT_MIN;
    if (is_scaled_at(product, kK) || !piece.is_last) product.scales = {};
    if (!piece.is_last) product.bias = {};
    product.zero_points.x = zero_points_.x;
    product.zero_points.y = zero_points_.y;
    const int64_t parts = count_parts(piece.product);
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
  MatmulProblem part_;  // Has the sizes of the largest.
  bool makes_copies_;
  Flipped flipped_;
  ZeroPoints zero_points_;  // After the flip.
  bool is_choosing_;
  bool scales_sums_;  // Whether the products take the first step of a tiny scale.
  DType sum_type_;
  int batched_place_ = kK;
  int64_t parts_at_once_ = 1;
  std::byte* ones_;
  float* copies_;
  uint32_t* x_sums_;
  uint32_t* y_sums_;
  std::byte* sums_;
  int64_t* totals_;
  size_t size_;
};

}  // namespace

const void* fill_on_device(const Backend& backend, std::byte* memory, DType dtype, int64_t count,
                           float value) {
  Tensor tensor(memory, dtype, {count});
  tensor.device = backend.device();
  backend.fill(tensor, value);
  return memory;
}

MatmulKernels::MatmulKernels(const Backend& backend, const MatmulProblem& problem, ProductRole role)
    : role_(role) {
  if (!needs_pieces(backend, problem, role)) {
    whole_ = backend.select(problem);
    return;
  }
  const Pieces pieces(backend, problem, role, nullptr);
  size_t most = 0;
  pieces.for_each_step(
      [&](const MatmulProblem& product) {
        most = std::max(most, of_pieces_.emplace_back(backend.select(product)).workspace_size);
      },
      [&](const auto& step) { most = std::max(most, backend.select(step).workspace_size); });
  whole_ = {"pieces", pieces.workspace_size() + most, nullptr};
}

void MatmulKernels::run(const Backend& backend, const MatmulProblem& problem, std::byte* workspace) const {
  if (of_pieces_.empty()) return whole_.run(backend, problem, workspace);
  const Pieces pieces(backend, problem, role_, workspace);
  workspace += pieces.workspace_size();
  auto next = of_pieces_.begin();
  pieces.for_each_step([&](const MatmulProblem& product) { (next++)->run(backend, product, workspace); },
                       [&](const auto& step) { backend.select(step).run(backend, step, workspace); });
}

}  // namespace seqkern
