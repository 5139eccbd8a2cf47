// Where the rows of a tile of keys or values lie, which in pages may be anywhere.
#pragma once

#include "core/integers.h"
#include "cpu/simd/types.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <int64_t kRows>
class RowAddresses {
  static constexpr int64_t kWidth = kLanes<uintptr_t>;

 public:
  // Says that these rows are `pitch` bytes apart. It spoils those behind them, so go in rising order.
  void set(Range rows, const void* first, int64_t pitch) {
    Vec<uintptr_t> lanes;
    unroll<kWidth>([&](int lane) { lanes[lane] = lane; });
    const auto step = static_cast<uintptr_t>(pitch);
    Vec<uintptr_t> addresses = reinterpret_cast<uintptr_t>(first) + lanes * step;
    for (int64_t row = rows.begin; row < rows.end; row += kWidth, addresses += kWidth * step)
      __builtin_memcpy(static_cast<void*>(rows_ + row), &addresses, sizeof(addresses));
  }

  void assign_shifted(const RowAddresses& other, int64_t bytes) {
    for (int64_t row = 0; row < kRows; row += kWidth) {
      Vec<uintptr_t> addresses;
      __builtin_memcpy(&addresses, static_cast<const void*>(other.rows_ + row), sizeof(addresses));
      addresses += static_cast<uintptr_t>(bytes);
      __builtin_memcpy(static_cast<void*>(rows_ + row), &addresses, sizeof(addresses));
    }
  }

  void replace(int64_t row, const void* address) { rows_[row] = static_cast<const char*>(address); }

  // Makes all rows from `count` on repeat the one before them.
  void pad(int64_t count) {
    if (count < kRows) set({count, kRows}, rows_[count - 1], 0);
  }

  const char* const* data() const { return rows_; }
  const char* operator[](int64_t row) const { return rows_[row]; }

 private:
  alignas(kVectorBytes) const char* rows_[kRows + kWidth];
};

}  // namespace seqkern::cpu::SEQKERN_ISA
