#pragma once

#include "cpu/gemm/prefetcher.h"
#include "cpu/matmul/operand.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Fetches the next block of an operand, spread over the tiles before its use. The rows of a block are too
// short and too far apart for the processor's own prefetcher.
class Lookahead {
 public:
  void follow(const Operand& block, int64_t tiles) {
    const bool by_lines = block.depth_stride == 1;
    const int64_t rows = by_lines ? block.lines : block.depth;
    const Strides strides{by_lines ? block.line_stride : block.depth_stride, by_lines ? 1 : block.line_stride,
                          block.element_size};
    prefetcher_.follow(0, strides, block.data, rows, by_lines ? block.depth : block.lines);
    rows_per_tile_ = static_cast<int>(ceil_div(rows, tiles));
  }

  SEQKERN_HOST_INLINE void advance() { prefetcher_.advance(rows_per_tile_); }

 private:
  struct Strides {
    int64_t token_stride;
    int64_t channel_stride;
    int64_t element_size;
  };

  Prefetcher prefetcher_;
  int rows_per_tile_ = 0;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
