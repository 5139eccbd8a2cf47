#include "cpu/matmul/parts.h"

#include "backend/matmul_finishing.h"
#include "core/integers.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace seqkern::cpu {
namespace {

// Calls body(range) for runs of the indices below `count`, each of which takes so many operations.
template <class Body>
void for_each_run(const Backend& backend, int64_t count, int64_t operations, Body body) {
  constexpr int64_t kTaskOperations = 1 << 18;
  const int64_t run = ceil_div(kTaskOperations, operations);
  const int64_t tasks = ceil_div(count, run);
  const Threads& threads = threads_of(backend);
  const int workers = threads.workers_for(tasks, static_cast<double>(count * operations));
  threads.for_each(workers, tasks, [&](int /*worker*/, int64_t task) {
    body(Range{task * run, lesser((task + 1) * run, count)});
  });
}

// `index` is the result's place among the row-major sums of a part.
template <class Sum, class Total>
void finish_result(const MatmulPartsProblem& problem, uint32_t index) {
  const MatmulProblem& product = problem.product;
  const auto rows = static_cast<uint32_t>(product.m.size);
  const auto columns = static_cast<uint32_t>(product.n.size);
  const uint32_t column = index % columns;
  const uint32_t row = index / columns % rows;
  const uint32_t item = index / columns / rows;
  const int64_t items = product.batches.count();
  auto* const totals = static_cast<Total*>(problem.totals);
  Total total = problem.is_first ? 0 : totals[index];
  for (int64_t part = 0; part < problem.parts; ++part)
    total += sum_in_part<Sum>(problem, part * items + item, row, column);
  if (!problem.is_last) {
    totals[index] = total;
    return;
  }
  store_total(problem,
              product.batches.offsets(item).out + row * product.m.stride.out + column * product.n.stride.out,
              product.scaled_axis == ScaledAxis::kM ? row : column, total);
}

template <class Sum, class Total>
void add_parts(const Backend& backend, const MatmulPartsProblem& problem, std::byte* /*workspace*/) {
  constexpr int64_t kOperationsPerSum = 16;  // As it takes no vectors.
  for_each_run(backend, count_results(problem.product), kOperationsPerSum * (problem.parts + 1),
               [&](Range results) {
                 for (int64_t index = results.begin; index < results.end; ++index)
                   finish_result<Sum, Total>(problem, static_cast<uint32_t>(index));
               });
}

void flip(const Backend& backend, const MatmulFlipProblem& problem, std::byte* /*workspace*/) {
  const int64_t length = problem.copy.m.size;
  for_each_run(backend, count_results(problem.copy), 2, [&](Range bytes) {
    for (int64_t index = bytes.begin, count = 0; index < bytes.end; index += count) {
      count = lesser(length - index % length, bytes.end - index);
      flip_bytes(problem, static_cast<uint32_t>(index), count);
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

Kernel<MatmulFlipProblem> select_kernel(const MatmulFlipProblem& /*problem*/) { return {"flip", 0, flip}; }

}  // namespace seqkern::cpu
