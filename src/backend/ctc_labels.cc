#include "backend/ctc_labels.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace seqkern {
namespace {

auto by_place(const IntegerTable& indices) {
  return [&indices](int64_t first, int64_t second) {
    return std::pair(indices.at(first, 0), indices.at(first, 1)) <
           std::pair(indices.at(second, 0), indices.at(second, 1));
  };
}

}  // namespace

bool is_sorted(const IntegerTable& indices) {
  for (int64_t entry = 1; entry < indices.rows; ++entry) {
    if (by_place(indices)(entry, entry - 1)) return false;
  }
  return true;
}

const int64_t* sort_entries(const IntegerTable& indices, int64_t* order) {
  std::iota(order, order + indices.rows, 0);
  std::sort(order, order + indices.rows, by_place(indices));
  return order;
}

}  // namespace seqkern
