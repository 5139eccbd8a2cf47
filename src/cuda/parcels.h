// Small data from the host travels as kernel parameters. Unlike a copy from pageable memory this never waits,
// and a graph captures the values.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/integers.h"
#include "cuda/device.h"

namespace seqkern::cuda {

// Kernel parameters may take 4 KiB.
struct Parcel {
  uint32_t words[960];
};

void send_parcel(const Queue& queue, const Parcel& parcel, int words, void* destination);

// Sets destination[i] to value_at(i).
template <class T, class ValueAt>
void send_values(const Queue& queue, T* destination, int64_t count, ValueAt value_at) {
  static_assert(sizeof(T) % sizeof(uint32_t) == 0);
  constexpr int kWordsEach = sizeof(T) / sizeof(uint32_t);
  constexpr int kInParcel = sizeof(Parcel) / sizeof(T);
  for (int64_t first = 0; first < count; first += kInParcel) {
    const auto values = static_cast<int>(lesser(count - first, kInParcel));
    Parcel parcel{};
    for (int64_t index = 0; index < values; ++index) {
      const T value = value_at(first + index);
      std::memcpy(&parcel.words[index * kWordsEach], &value, sizeof value);
    }
    send_parcel(queue, parcel, values * kWordsEach, destination + first);
  }
}

}  // namespace seqkern::cuda
