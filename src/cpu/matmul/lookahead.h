// Fetches the next rows of x, of y and of the result into the caches, a few lines at each turn of a
// microkernel. Those rows are too short and too far apart for the processor's own prefetcher. A core can wait
// for only a dozen lines at once, so that fetching a tile's share between tiles would stall it.
#pragma once

#include "cpu/far_fetch.h"
#include "cpu/matmul/operand.h"

namespace seqkern::cpu::SEQKERN_ISA {

class BlockFetcher {
 public:
  // Spreads the block over `turns` calls of advance(). One that is contiguous in neither direction is left.
  void follow(const Operand& block, int64_t turns) {
    const bool by_lines = block.depth_stride == 1;
    const int64_t rows = by_lines ? block.lines : block.depth;
    row_ = block.data;
    pitch_ = (by_lines ? block.line_stride : block.depth_stride) * block.element_size;
    row_bytes_ = (by_lines ? block.depth : block.lines) * block.element_size;
    offset_ = 0;
    fetch_ = FarFetch::best();
    rows_left_ = (by_lines || block.line_stride == 1) && row_bytes_ > 0 ? rows : 0;
    bytes_per_turn_ = ceil_div(rows * ceil_div(row_bytes_, kCacheLine), turns) * kCacheLine;
  }

  bool is_done() const { return rows_left_ == 0; }

  SEQKERN_HOST_INLINE void advance() {
    for (int64_t due = bytes_per_turn_; due > 0 && !is_done();) {
      const int64_t end = lesser(offset_ + due, row_bytes_);
      int64_t offset = offset_;
      for (; offset < end; offset += kCacheLine) fetch_(row_ + offset);
      due -= offset - offset_;
      offset_ = offset;
      if (offset < row_bytes_) return;
      fetch_(row_ + row_bytes_ - 1);  // A row that starts within a line reaches one more.
      offset_ = 0;
      if (--rows_left_ > 0) row_ += pitch_;
    }
  }

 private:
  FarFetch fetch_;
  const char* row_ = nullptr;
  int64_t pitch_ = 0;
  int64_t row_bytes_ = 0;
  int64_t offset_ = 0;
  int64_t rows_left_ = 0;
  int64_t bytes_per_turn_ = 0;
};

struct Lookahead {
  BlockFetcher x;
  BlockFetcher y;
  BlockFetcher result;

  bool is_done() const { return x.is_done() && y.is_done() && result.is_done(); }

  // Tells whether more is left.
  SEQKERN_HOST_INLINE bool advance() {
    x.advance();
    y.advance();
    result.advance();
    return !is_done();
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
