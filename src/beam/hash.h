#pragma once

#include <cstdint>

namespace seqkern::beam {

// The hash of a sequence, from that of all but its last value. With either argument fixed it is one to one.
constexpr uint64_t hash_with(uint64_t hash, uint64_t value) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  hash = (hash + value + 1) * kGoldenRatio;
  hash = (hash ^ hash >> 32) * kGoldenRatio;
  return hash ^ hash >> 29;
}

}  // namespace seqkern::beam
