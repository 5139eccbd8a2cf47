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
constexpr int64_t kMostCopied = 8 << 20;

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

bool is_scaled_at(const MatmulProblem& problem, int place) {
  const ScaledAxis axis = problem.scaled_axis;
  return problem.scales && place == (axis == ScaledAxis::kM ? kM : axis == ScaledAxis::kN ? kN : kK);
}

int64_t count_results(const MatmulProblem& problem) {
  return problem.batches.count() * problem.m.size * problem.n.size;
}

// Long axes keep whole tiles, and pieces that start aligned.
void halve(MatmulAxis& axis) { axis.size = round_up(ceil_div(axis.size, 2), axis.size > 256 ? 128 : 1); }

bool is_cpu(const Backend& backend) { return backend.device() == Device{}; }

// The terms of a part. 2^16 products of bytes fit int32. Equal terms, which are the worst, lose up to 3 / 8
// of a rounding error at each addition, and that has to stay within the bound of the result's type.
int64_t longest_part(const Backend& backend, const MatmulProblem& problem, ProductRole role) {
  if (!is_floating(problem.x_dtype)) return 1 << 16;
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

bool has_tiny_scale(const MatmulProblem& problem) {
  return problem.scale != 0 && std::abs(problem.scale) < FLT_MIN && problem.out_dtype != DType::kF64 &&
         is_floating(problem.out_dtype);
}

bool needs_pieces(const Backend& backend, const MatmulProblem& problem, ProductRole role) {
  // The sums of usual layers stay in one run, as they do in BLAS.
  constexpr int64_t kLongestUsualSum = 1 << 14;
  const int64_t terms = problem.sums.count() * problem.k.size;
  return (terms > kLongestUsualSum && terms > longest_part(backend, problem, role)) ||
         (terms > 0 && (needs_copies(backend, problem) || has_tiny_scale(problem)));
}

// Scales by k go into the first copy, whose lines then run along k.
bool is_copied_along_k(const MatmulProblem& problem) {
  const int64_t across = std::abs(problem.m.stride.x);
  return is_scaled_at(problem, kK) || across == 0 || std::abs(problem.k.stride.x) <= across;
}

// Makes the problem one of an f32 copy of its x, but for the address, and returns the copy's elements. The
// copy stays broadcast where x is.
int64_t lay_out_copy_of_x(MatmulProblem& problem) {
  if (problem.x_dtype == DType::kF32) return 0;
  // Lines are whole vectors of 16 bytes, for the fastest kernels.
  constexpr int64_t kVector = 4;
  MatmulAxis& line = is_copied_along_k(problem) ? problem.k : problem.m;
  line.stride.x = 1;
  int64_t elements = round_up(line.size, kVector);
  for (int place = kK; place >= 0; --place) {
    MatmulAxis& axis = axis_at(problem, place);
    if (&axis == &line || axis.stride.x == 0) continue;
    axis.stride.x = elements;
    elements *= axis.size;
  }
  problem.x_dtype = DType::kF32;
  problem.scales = {};
  return elements;
}

// The product that writes such a copy: x times one.
MatmulProblem copying_of_x(const MatmulProblem& source, const MatmulProblem& target, const void* one) {
  MatmulProblem copy{.x = source.x,
                     .y = one,
                     .out = const_cast<void*>(target.x),
                     .x_dtype = source.x_dtype,
                     .y_dtype = source.x_dtype,
                     .out_dtype = DType::kF32,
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
        is_choosing_(workspace == nullptr),
        sum_type_(is_floating(problem.x_dtype) ? accumulator_of(problem.x_dtype)
                  : has_tiny_scale(problem)    ? DType::kF32
                                               : DType::kI32) {
    // A batch of parts, and a copy, each have one more batch axis than the product.
    const bool has_room = problem.batches.rank + problem.sums.rank < MatmulAxes::kMost;
    if (!has_room) axis_at(part_, problem.batches.rank > 0 ? 0 : kFirstSum).size = 1;
    cut_results();
    cut_terms(longest_part(backend, problem, role));
    while (count_copied() > kMostCopied) halve(axis_at(part_, longest_axis()));
    if (has_room) batch_parts();

    WorkspaceCarver carver(workspace);
    one_ = carver.take<std::byte>(makes_copies_ ? sizeof(float) : 0);
    copies_ = carver.take<float>(count_copied(), parts_at_once_);
    sums_ = carver.take<std::byte>(count_results(part_) * size_of(sum_type_), parts_at_once_);
    totals_ = carver.take<int64_t>(count_results(part_));
    size_ = carver.size();
    if (makes_copies_ && !is_choosing_) {
      const DType narrow = problem.x_dtype == DType::kF32 ? problem.y_dtype : problem.x_dtype;
      Tensor one(one_, narrow, {1});
      one.device = backend.device();
      backend.fill(one, 1);
    }
  }

  // The kernels' own workspace follows.
  size_t workspace_size() const { return size_; }

  // Calls multiply(MatmulProblem) and add(MatmulPartsProblem) for all steps, in order.
  void for_each_step(auto multiply, auto add) const {
    for_each_piece({problem_}, 0, [&](const Piece& piece) {
      multiply(into_sums(makes_copies_ ? on_copies(piece.product, multiply) : piece.product));
      add(addition(piece));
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
    while (is_large()) halve(part_.m.size > part_.n.size ? part_.m : part_.n);
  }

  void cut_terms(int64_t terms) {
    for (int place = kK; place >= kFirstSum; --place) {
      int64_t& size = axis_at(part_, place).size;
      size = lesser(size, terms);
      terms /= size;
    }
  }

  int64_t count_copied() const {
    if (!makes_copies_) return 0;
    MatmulProblem product = part_;
    const int64_t of_x = lay_out_copy_of_x(product);
    product = product.transposed();
    return of_x + lay_out_copy_of_x(product);
  }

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
                               kMostCopied / greater(count_copied(), 1)});
  }

  template <class Void>
  void advance(Void*& address, int64_t elements, DType dtype) const {
    const auto start = reinterpret_cast<uintptr_t>(address);
    const auto bytes = static_cast<uintptr_t>(elements * size_of(dtype));
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    address = reinterpret_cast<Void*>(is_choosing_ ? start | bytes : start + bytes);
  }

  // Cuts along the axes from `place` on.
  template <class Visit>
  // NOLINTNEXTLINE(misc-no-recursion): one level for each axis.
  void for_each_piece(const Piece& uncut, int place, const Visit& visit) const {
    if (place == kPlaces) return visit(uncut);
    const auto [size, stride] = axis_at(problem_, place);
    const int64_t length = axis_at(part_, place).size;
    const int64_t at_once = place == batched_place_ ? parts_at_once_ : 1;
    for (int64_t start = 0, left = size; left > 0; left = size - start) {
      Piece piece = uncut;
      MatmulProblem& product = piece.product;
      advance(product.x, start * stride.x, product.x_dtype);
      advance(product.y, start * stride.y, product.y_dtype);
      advance(product.out, start * stride.out, product.out_dtype);
      if (is_scaled_at(product, place))
        advance(product.scales.data, start * product.scales.stride, product.scales.dtype);
      const int64_t taken = left < length ? left : lesser(left / length, at_once) * length;
      axis_at(product, place).size = taken;
      if (place >= kFirstSum) {
        piece.is_first &= start == 0;
        piece.is_last &= taken == left;
      }
      for_each_piece(piece, place + 1, visit);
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
      multiply(copying_of_x(source, product, one_));
    }
    product.may_use_tf32 = true;
    return product;
  }

  int64_t count_parts(const MatmulProblem& product) const {
    return ceil_div(axis_at(product, batched_place_).size, axis_at(part_, batched_place_).size);
  }

  // The product that leaves its parts' sums in the workspace.
  MatmulProblem into_sums(MatmulProblem product) const {
    product.out = sums_;
    product.out_dtype = sum_type_;
    product.scale = has_tiny_scale(problem_) ? FLT_MIN : 1;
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
    return with_fewest_loops(product);
  }

  MatmulPartsProblem addition(const Piece& piece) const {
    MatmulProblem product = piece.product;
    product.k = {};
    product.sums = {};
    if (has_tiny_scale(problem_)) product.scale /= FLT_MIN;
    if (is_scaled_at(product, kK) || !piece.is_last) product.scales = {};
    return {product, sums_, sum_type_, count_parts(piece.product), totals_, piece.is_first, piece.is_last};
  }

  const MatmulProblem& problem_;
  MatmulProblem part_;  // Has the sizes of the largest.
  bool makes_copies_;
  bool is_choosing_;
  DType sum_type_;
  int batched_place_ = kK;
  int64_t parts_at_once_ = 1;
  std::byte* one_;
  float* copies_;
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
  pieces.for_each_step(
      [&](const MatmulProblem& product) {
        most = std::max(most, of_pieces_.emplace_back(backend.select(product)).workspace_size);
      },
      [&](const MatmulPartsProblem& parts) { most = std::max(most, backend.select(parts).workspace_size); });
  whole_ = {"pieces", pieces.workspace_size() + most, nullptr};
}

void MatmulKernels::run(const Backend& backend, const MatmulProblem& problem, std::byte* workspace) const {
  if (of_pieces_.empty()) return whole_.run(backend, problem, workspace);
  const Pieces pieces(backend, problem, role_, workspace);
  workspace += pieces.workspace_size();
  auto next = of_pieces_.begin();
  pieces.for_each_step(
      [&](const MatmulProblem& product) { (next++)->run(backend, product, workspace); },
      [&](const MatmulPartsProblem& parts) { backend.select(parts).run(backend, parts, workspace); });
}

}  // namespace seqkern
