#include "ops/matmul_cuts.h"

#include <algorithm>
#include <array>

#include "core/integers.h"

namespace seqkern {
namespace {

using namespace matmul_places;

// With totals of 8 bytes each, a piece takes 64 MiB at most.
constexpr int64_t kMostResults = 2 << 20;
constexpr int64_t kMostPartBytes = 16 << 20;
constexpr int64_t kMostExtraWords = 8 << 20;

// Long axes keep whole tiles, and pieces that start aligned.
void halve(MatmulAxis& axis) { axis.size = round_up(ceil_div(axis.size, 2), axis.size > 256 ? 128 : 1); }

// Neighbouring pieces of one length along an axis.
struct Stretch {
  int64_t length;
  int64_t count;
};

// Whole batches of parts, one batch of fewer, and a shorter part. A sum without terms is one piece.
std::array<Stretch, 3> stretches_of(int64_t size, int64_t part, int64_t at_once) {
  const int64_t parts = size / part;
  return {{{at_once * part, parts / at_once},
           {parts % at_once * part, parts % at_once > 0 ? 1 : 0},
           {size % part, size % part > 0 || size == 0 ? 1 : 0}}};
}

// Moves a product's addresses along an axis, or only gives them the alignment that this would.
void advance(MatmulProblem& product, int place, int64_t steps, bool only_aligns) {
  const auto move = [&]<class Void>(Void*& address, int64_t stride, DType dtype) {
    const auto start = reinterpret_cast<uintptr_t>(address);
    const auto bytes = static_cast<uintptr_t>(steps * stride * size_of(dtype));
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    address = reinterpret_cast<Void*>(only_aligns ? start | bytes : start + bytes);
  };
  const auto move_vector = [&](VectorView& vector) {
    if (vector) move(vector.data, vector.stride, vector.dtype);
  };
  const MatmulOffsets stride = axis_at(product, place).stride;
  move(product.x, stride.x, product.x_dtype);
  move(product.y, stride.y, product.y_dtype);
  move(product.out, stride.out, product.out_dtype);
  if (place == place_of(product.scaled_axis)) {
    move_vector(product.scales);
    move_vector(product.bias);
  }
  if (place == kN) move_vector(product.zero_points.of_columns);
}

}  // namespace

MatmulCuts::MatmulCuts(const MatmulProblem& problem, const Needs& needs) : problem_(problem), part_(problem) {
  // A batch of parts, and a copy, each have one more batch axis than the product.
  const bool has_room = problem.batches.rank + problem.sums.rank < MatmulAxes::kMost;
  if (!has_room) axis_at(part_, problem.batches.rank > 0 ? 0 : kFirstSum).size = 1;
  cut_results();
  cut_terms(needs.longest_part);
  while (needs.count_extra_words(part_) > kMostExtraWords) halve(axis_at(part_, longest_axis()));
  if (has_room) batch_parts(needs);
}

int64_t MatmulCuts::count_parts(const MatmulProblem& product) const {
  return ceil_div(axis_at(product, batched_place_).size, axis_at(part_, batched_place_).size);
}

// Batch axes go first, because cutting m or n makes each piece read all of the other operand.
void MatmulCuts::cut_results() {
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

void MatmulCuts::cut_terms(int64_t terms) {
  for (int place = kK; place >= kFirstSum; --place) {
    int64_t& size = axis_at(part_, place).size;
    size = clamped(size, 1, terms);
    terms /= size;
  }
}

int MatmulCuts::longest_axis() const {
  int longest = 0;
  for (int place = 1; place < kPlaces; ++place) {
    if (axis_at(part_, place).size > axis_at(part_, longest).size) longest = place;
  }
  return longest;
}

// Along the axis that has the most parts.
void MatmulCuts::batch_parts(const Needs& needs) {
  for (int place = kFirstSum; place < kPlaces; ++place) {
    const int64_t parts = axis_at(problem_, place).size / axis_at(part_, place).size;
    if (parts <= parts_at_once_ || (is_scaled_at(problem_, place) && !needs.cuts_scales)) continue;
    parts_at_once_ = parts;
    batched_place_ = place;
  }
  parts_at_once_ = std::min({parts_at_once_, kMostPartBytes / needs.sum_size / count_results(part_),
                             kMostExtraWords / greater(needs.count_extra_words(part_), 1)});
}

// Cuts along the axes from `place` on.
// NOLINTNEXTLINE(misc-no-recursion): one level for each axis.
void MatmulCuts::walk(const MatmulPiece& uncut, int place, bool by_kinds, const Visit& visit) const {
  if (place == kPlaces) return visit(uncut);
  const int64_t size = axis_at(problem_, place).size;
  const auto stretches =
      stretches_of(size, axis_at(part_, place).size, place == batched_place_ ? parts_at_once_ : 1);
  size_t kind = uncut.kind * std::ranges::count_if(stretches, &Stretch::count);
  int64_t first = 0;
  for (const auto [length, count] : stretches) {
    if (count == 0) continue;
    // Only the first stretch has several pieces, and none of them is less aligned than its second.
    const Range indices = !by_kinds ? Range{0, count} : count > 1 ? Range{1, 2} : Range{0, 1};
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      const int64_t start = first + index * length;
      MatmulPiece piece = uncut;
      piece.kind = kind;
      advance(piece.product, place, start, by_kinds);
      axis_at(piece.product, place).size = length;
      if (place >= kFirstSum && !by_kinds) {
        piece.is_first &= start == 0;
        piece.is_last &= start + length == size;
      }
      walk(piece, place + 1, by_kinds, visit);
    }
    first += count * length;
    ++kind;
  }
}

}  // namespace seqkern
