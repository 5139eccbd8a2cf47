#include "core/overlap.h"

#include <array>
#include <cstdlib>

#include "core/integers.h"

namespace seqkern {
namespace {

// The byte offsets sum(stride * i) with each i in [0, steps]. The terms are kept by falling stride.
class OffsetSet {
 public:
  void add_dimensions(const Layout& layout) {
    for (int axis = 0; axis < layout.rank(); ++axis) {
      if (layout.size(axis) > 1)
        add(std::abs(layout.strides[axis]) * size_of(layout.dtype), layout.size(axis) - 1);
    }
  }

  int64_t reach(int first_term = 0) const {
    int64_t sum = 0;
    for (int term = first_term; term < count_; ++term) sum += terms_[term].stride * terms_[term].steps;
    return sum;
  }

  // Whether each stride steps over all that the smaller ones reach.
  bool is_nested() const {
    for (int term = 0; term < count_; ++term) {
      if (terms_[term].stride <= reach(term + 1)) return false;
    }
    return true;
  }

  // Whether an offset lies in [low, high]. This is a knapsack problem: regular layouts leave one or two
  // choices per term, and the search answers yes when irregular ones use up its budget.
  bool may_hit(int64_t low, int64_t high, int term = 0) {  // NOLINT(misc-no-recursion)
    if (high < 0 || low > reach(term)) return false;
    if (term == count_ || terms_[term].stride == 0 || --budget_ < 0) return true;
    const auto [stride, steps] = terms_[term];
    const int64_t last = lesser(steps, high / stride);
    for (int64_t step = ceil_div(greater(low - reach(term + 1), 0), stride); step <= last; ++step) {
      if (may_hit(low - step * stride, high - step * stride, term + 1)) return true;
    }
    return false;
  }

  void merge_equal_strides() {
    int kept = 0;
    for (int term = 0; term < count_; ++term) {
      if (kept > 0 && terms_[kept - 1].stride == terms_[term].stride) {
        terms_[kept - 1].steps += terms_[term].steps;
      } else {
        terms_[kept++] = terms_[term];
      }
    }
    count_ = kept;
  }

 private:
  struct Term {
    int64_t stride;
    int64_t steps;
  };

  void add(int64_t stride, int64_t steps) {
    int place = count_++;
    for (; place > 0 && terms_[place - 1].stride < stride; --place) terms_[place] = terms_[place - 1];
    terms_[place] = {stride, steps};
  }

  std::array<Term, size_t{2} * kMaxRank> terms_{};
  int count_ = 0;
  int budget_ = 1 << 16;
};

// The addresses of a tensor's lowest and highest elements.
struct Extent {
  int64_t lowest;
  int64_t highest;

  explicit Extent(const ConstTensor& tensor)
      : lowest(reinterpret_cast<intptr_t>(tensor.data)), highest(lowest) {
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      const int64_t reach = (tensor.size(axis) - 1) * tensor.strides[axis] * size_of(tensor.dtype);
      (reach < 0 ? lowest : highest) += reach;
    }
  }
};

}  // namespace

bool may_overlap_itself(const Layout& layout) {
  if (layout.empty()) return false;
  OffsetSet offsets;
  offsets.add_dimensions(layout);
  return !offsets.is_nested();
}

bool may_overlap(const ConstTensor& a, const ConstTensor& b) {
  if (a.device != b.device || a.empty() || b.empty()) return false;
  const Extent in_a(a);
  const Extent in_b(b);
  if (in_a.highest + size_of(a.dtype) <= in_b.lowest || in_b.highest + size_of(b.dtype) <= in_a.lowest)
    return false;
  // Count a's elements up from its lowest and b's down from its highest: they meet when the two offsets add
  // up to the distance between those, give or take an element's size.
  OffsetSet offsets;
  offsets.add_dimensions(a);
  offsets.add_dimensions(b);
  offsets.merge_equal_strides();
  const int64_t distance = in_b.highest - in_a.lowest;
  return offsets.may_hit(distance - size_of(a.dtype) + 1, distance + size_of(b.dtype) - 1);
}

bool are_same_elements(const ConstTensor& a, const ConstTensor& b) {
  if (a.data != b.data || a.device != b.device || a.shape != b.shape || size_of(a.dtype) != size_of(b.dtype))
    return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.size(axis) > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace seqkern
