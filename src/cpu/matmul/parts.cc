#include "cpu/matmul/parts.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/matmul_problem.h"
#include "core/integers.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace seqkern::cpu {
namespace {

template <class Byte>
Byte saturated(float value) {
  using Limits = std::numeric_limits<Byte>;
  if (std::isnan(value)) return 0;
  return static_cast<Byte>(std::nearbyint(std::clamp<float>(value, Limits::min(), Limits::max())));
}

template <class Total>
void store_total(const MatmulProblem& product, int64_t offset, Total total, double scale) {
  const auto store = [&]<class Stored>(Stored value) { static_cast<Stored*>(product.out)[offset] = value; };
  const float value = static_cast<float>(total) * static_cast<float>(scale);
  switch (product.out_dtype) {
    case DType::kF64: return store(static_cast<double>(total) * scale);
    case DType::kF32: return store(value);
    case DType::kF16: return store(Float16(value));
    case DType::kBF16: return store(BFloat16(value));
    case DType::kI8: return store(saturated<int8_t>(value));
    case DType::kU8: return store(saturated<uint8_t>(value));
    default: return store(static_cast<int32_t>(total));
  }
}

// `line` counts the rows of all batch items.
template <class Sum, class Total>
void add_line(const MatmulPartsProblem& problem, int64_t line, int64_t lines) {
  const MatmulProblem& product = problem.product;
  const int64_t columns = product.n.size;
  const int64_t row = line % product.m.size;
  const int64_t start = product.batches.offsets(line / product.m.size).out + row * product.m.stride.out;
  const Sum* sums = static_cast<const Sum*>(problem.sums) + line * columns;
  Total* totals = static_cast<Total*>(problem.totals) + line * columns;
  if (problem.is_first) std::fill_n(totals, columns, 0);
  for (int64_t part = 0; part < problem.parts; ++part) {
    for (int64_t column = 0; column < columns; ++column)
      totals[column] += sums[part * lines * columns + column];
  }
  for (int64_t column = 0; problem.is_last && column < columns; ++column) {
    const int64_t scaled = product.scaled_axis == ScaledAxis::kM ? row : column;
    store_total(product, start + column * product.n.stride.out, totals[column],
                product.scales ? product.scales.real(scaled) : product.scale);
  }
}

template <class Sum, class Total>
void add_parts(const Backend& backend, const MatmulPartsProblem& problem, std::byte* /*workspace*/) {
  constexpr int64_t kTaskSums = 1 << 14;
  constexpr double kOperationsPerSum = 16;  // As it takes no vectors.
  const int64_t lines = problem.product.batches.count() * problem.product.m.size;
  const int64_t line_sums = problem.parts * problem.product.n.size;
  const int64_t task_lines = ceil_div(kTaskSums, line_sums);
  const int64_t tasks = ceil_div(lines, task_lines);
  const Threads& threads = threads_of(backend);
  const int workers = threads.workers_for(tasks, kOperationsPerSum * static_cast<double>(lines * line_sums));
  threads.run(workers, tasks, [&](int /*worker*/, TaskQueue& queue) {
    for (int64_t task = 0; queue.pop(task);) {
      for (int64_t line = task * task_lines; line < lesser((task + 1) * task_lines, lines); ++line)
        add_line<Sum, Total>(problem, line, lines);
    }
  });
}

}  // namespace

Kernel<MatmulPartsProblem> select_kernel(const MatmulPartsProblem& problem) {
  return {"add_parts", 0,
          problem.sum_dtype == DType::kI32   ? add_parts<int32_t, int64_t>
          : problem.sum_dtype == DType::kF32 ? add_parts<float, double>
                                             : add_parts<double, double>};
}

}  // namespace seqkern::cpu
