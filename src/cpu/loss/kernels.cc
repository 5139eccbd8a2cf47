// The linear cross-entropy's kernels. Compiled once for each instruction set.
#include "cpu/isa.h"
#include "cpu/loss/rows.h"
#include "cpu/threads.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

// Calls body(item) for `items` of `elements` each, in tasks that are long enough to stream.
template <class Body>
void for_each_item(const Backend& backend, int64_t items, int64_t elements, Body body) {
  constexpr int64_t kTaskElements = 1 << 14;
  constexpr double kOperationsPerElement = 8;
  constexpr int64_t kTasksEach = 32;
  const int64_t fewest_items = ceil_div(kTaskElements, greater(elements, 1));
  const Threads& threads = threads_of(backend);
  const int workers = threads.workers_for(ceil_div(items, fewest_items),
                                          kOperationsPerElement * static_cast<double>(items * elements));
  const int64_t task_items = greater(fewest_items, items / (kTasksEach * workers));
  threads.for_each(workers, ceil_div(items, task_items), [&](int /*worker*/, int64_t task) {
    for (int64_t item = task * task_items; item < lesser((task + 1) * task_items, items); ++item) body(item);
  });
}

template <class Real>
struct OneThread {
  int64_t rank = 0;
  int64_t size = 1;

  static Real sum(Real value) { return value; }
  static Real max(Real value) { return value; }
};

template <class Real>
void weigh(const Backend& /*backend*/, const LossWeightsProblem& problem, std::byte* /*workspace*/) {
  __builtin_memcpy(problem.table, problem.listed, problem.rows * sizeof(LossRow));
  weigh_rows<Real>(problem, OneThread<Real>{});
}

template <class Real>
void find_losses(const Backend& backend, const LossRowsProblem& problem, std::byte* /*workspace*/) {
  for_each_item(backend, problem.rows, problem.classes,
                [&](int64_t row) { RowLoss<Real>(problem, row).run(); });
}

constexpr int64_t kCopiedAtOnce = 1024;

void* address_of(const RowsView& view, int64_t row, int64_t channel) {
  const int64_t size = view.dtype == DType::kF64 ? 8 : view.dtype == DType::kF32 ? 4 : 2;
  return static_cast<char*>(view.data) + (view.offset(row) + channel * view.channel_stride) * size;
}

template <class Real>
void copy_channels(const RowCopyProblem& problem, int64_t row, int64_t first) {
  const int64_t count = lesser(problem.channels - first, kCopiedAtOnce);
  const int64_t padded = round_up(count, kLanes<Real>);
  alignas(kVectorBytes) Real source[kCopiedAtOnce];
  if (problem.source.has(row)) {
    read_row(problem.source, address_of(problem.source, row, first), count, source, padded);
  } else {
    __builtin_memset(source, 0, padded * sizeof(Real));
  }
  const Vec<Real> scale = splat(problem.scale ? *static_cast<const Real*>(problem.scale) : 1);
  write_row<Real>(problem.target, address_of(problem.target, row, first), count,
                  [&](int64_t index) { return load(source + index) * scale; });
}

template <class Real>
void copy_rows(const Backend& backend, const RowCopyProblem& problem, std::byte* /*workspace*/) {
  const int64_t pieces = ceil_div(problem.channels, kCopiedAtOnce);
  for_each_item(backend, problem.rows * pieces, problem.channels / pieces, [&](int64_t item) {
    const int64_t row = item / pieces;
    if (problem.target.has(row)) copy_channels<Real>(problem, row, item % pieces * kCopiedAtOnce);
  });
}

}  // namespace

template <>
Kernel<LossWeightsProblem> select(const LossWeightsProblem& problem, const Threads& /*threads*/) {
  return {"loss_weights", 0, problem.real_type == DType::kF64 ? weigh<double> : weigh<float>};
}

template <>
Kernel<LossRowsProblem> select(const LossRowsProblem& problem, const Threads& /*threads*/) {
  return {SEQKERN_ISA_NAME "_loss_rows", 0,
          problem.dtype == DType::kF64 ? find_losses<double> : find_losses<float>};
}

template <>
Kernel<RowCopyProblem> select(const RowCopyProblem& problem, const Threads& /*threads*/) {
  return {"copy_rows", 0, problem.target.dtype == DType::kF64 ? copy_rows<double> : copy_rows<float>};
}

}  // namespace seqkern::cpu::SEQKERN_ISA
