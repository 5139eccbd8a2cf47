// Finishes integer sums that came in one part: takes the zero points out, and writes the result. Compiled
// once for each instruction set that has vectors of its own.
#include "backend/matmul_finishing.h"
#include "cpu/job.h"
#include "cpu/matmul/parts.h"
#include "cpu/matmul/results.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

// The block stays in the level 1 cache.
constexpr int64_t kRows = 4;
constexpr int64_t kColumns = 1024;
constexpr int64_t kTaskRows = 64;

void finish_block(const MatmulPartsProblem& problem, int64_t item, Range rows, Range columns) {
  constexpr int64_t kWidth = kLanes<uint32_t>;
  const MatmulProblem& product = problem.product;
  const int64_t count = columns.size();
  alignas(kCacheLine) uint32_t y_zeros[kColumns];
  alignas(kCacheLine) uint32_t y_sums[kColumns];
  for (int64_t index = 0; index < round_up(count, kWidth); ++index) {
    const int64_t column = lesser(columns.begin + index, columns.end - 1);
    y_zeros[index] = y_zero_point(product.zero_points, column);
    y_sums[index] = problem.y_sums ? problem.y_sums[item * product.n.size + column] : 0;
  }
  alignas(kCacheLine) float column_values[ResultWriter<uint32_t>::room_for(kColumns)];
  ResultWriter<uint32_t> writer(product, column_values);
  writer.select(columns);
  alignas(kCacheLine) uint32_t memory[kRows * kColumns];
  const Matrix<uint32_t> block{memory, kColumns};
  const uint32_t terms = problem.terms;
  const uint32_t x_zero = product.zero_points.x;
  for (int64_t first = rows.begin; first < rows.end; first += kRows) {
    const Range some{first, lesser(first + kRows, rows.end)};
    for (int64_t row = some.begin; row < some.end; ++row) {
      const int64_t line = item * product.m.size + row;
      const uint32_t x_sum = problem.x_sums ? problem.x_sums[line] : 0;
      const uint32_t* sums =
          static_cast<const uint32_t*>(problem.sums) + line * product.n.size + columns.begin;
      const auto correct = [&](int64_t index, U32 sum) {
        store(&block(row - first, index),
              without_zero_points(sum, x_sum, load(y_sums + index), terms, x_zero, load(y_zeros + index)));
      };
      int64_t index = 0;
      for (; index + kWidth <= count; index += kWidth) correct(index, load(sums + index));
      if (index == count) continue;
      Staged<uint32_t> staged;
      read_partial(sums + index, 1, count - index, staged);
      correct(index, load(staged));
    }
    writer.write(block, product.batches.offsets(item).out, some, columns);
  }
}

void finish(const Backend& backend, const MatmulPartsProblem& problem, std::byte* /*workspace*/) {
  constexpr int64_t kOperationsPerSum = 16;  // It may come from another core's cache.
  for_each_block(
      problem.product, threads_of(backend), {kTaskRows, kColumns, kOperationsPerSum},
      [&](int64_t item, Range rows, Range columns) { finish_block(problem, item, rows, columns); });
}

}  // namespace

template <>
Kernel<MatmulPartsProblem> select(const MatmulPartsProblem& problem, const Threads& /*threads*/) {
  const bool is_whole = problem.parts == 1 && problem.is_first && problem.is_last;
  if (!is_whole || problem.sum_dtype != DType::kI32 || problem.unit != 1) return select_kernel(problem);
  return {SEQKERN_ISA_NAME "_finish", 0, finish};
}

}  // namespace seqkern::cpu::SEQKERN_ISA
