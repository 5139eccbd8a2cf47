// Launches the kernels of rows.cl.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "opencl/queue.h"

namespace seqkern::opencl::attention {

inline constexpr int kRowGroupSize = 64;
inline constexpr int kRowLanes = 16;

template <class... Values>
void launch_on_rows(const Queue& queue, const char* kernel_name, int64_t work_items,
                    const Values&... values) {
  Program program("attention/rows.cl");
  program.define("GROUP_SIZE", kRowGroupSize).define("ROW_LANES", kRowLanes).define("MAY_BE_RAGGED", 1);
  queue.launch(program, kernel_name, {ceil_div(work_items, kRowGroupSize), kRowGroupSize}, values...);
}

}  // namespace seqkern::opencl::attention
