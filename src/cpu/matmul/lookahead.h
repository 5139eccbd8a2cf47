// Brings the operands that will be packed next into the level 2 cache, a few lines with each tile. Unlike a
// Prefetcher it follows either direction of an operand, and spreads its rows evenly over the tiles.
#pragma once

#include "cpu/matmul/operand.h"

namespace seqkern::cpu::SEQKERN_ISA {

class Lookahead {
 public:
  static constexpr int kMostOperands = 8;

  void clear() { count_ = current_ = lines_ = 0; }

  void add(const Operand& operand) {
    const bool by_lines = operand.depth_stride == 1;
    if (count_ == kMostOperands || (!by_lines && operand.line_stride != 1)) return;
    Runs runs{operand.data, (by_lines ? operand.line_stride : operand.depth_stride) * operand.element_size,
              (by_lines ? operand.depth : operand.lines) * operand.element_size,
              by_lines ? operand.lines : operand.depth};
    if (runs.pitch == runs.bytes) runs = {runs.first, 0, runs.bytes * runs.count, 1};
    // A run that starts inside a cache line reaches into one more.
    if ((reinterpret_cast<uintptr_t>(runs.first) | runs.pitch) % kCacheLine != 0)
      runs.bytes += kCacheLine - 1;
    lines_ += runs.count * ceil_div(runs.bytes, kCacheLine);
    runs_[count_++] = runs;
  }

  void spread_over(int64_t tiles) {
    lines_per_tile_ = ceil_div(lines_, tiles);
    byte_ = 0;
  }

  SEQKERN_HOST_INLINE void advance() {
    for (int64_t left = lines_per_tile_; left > 0 && current_ < count_;) {
      Runs& runs = runs_[current_];
      int64_t byte = byte_;
      for (; left > 0 && byte < runs.bytes; --left, byte += kCacheLine)
        __builtin_prefetch(runs.first + byte, 0, 2);
      byte_ = byte;
      if (byte < runs.bytes) return;
      byte_ = 0;
      runs.first += runs.pitch;
      if (--runs.count <= 0) ++current_;
    }
  }

 private:
  struct Runs {
    const char* first;
    int64_t pitch;
    int64_t bytes;
    int64_t count;
  };

  Runs runs_[kMostOperands];
  int64_t count_ = 0;
  int64_t current_ = 0;
  int64_t byte_ = 0;
  int64_t lines_ = 0;
  int64_t lines_per_tile_ = 0;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
