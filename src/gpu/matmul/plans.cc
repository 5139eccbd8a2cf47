#include "gpu/matmul/plans.h"

#include <algorithm>
#include <bit>

#include "core/integers.h"

namespace seqkern::gpu::matmul {
namespace {

int power_of_two_up_to(int64_t wanted, int most) {
  return static_cast<int>(std::bit_floor<uint64_t>(clamped(wanted, 1, most)));
}

// The long side of a thin product becomes its columns, so that no thread's sums are mostly idle.
MatmulProblem with_few_rows(const MatmulProblem& problem) {
  return problem.n.size == 1 && problem.m.size > 1 ? problem.transposed() : problem;
}

// Lanes share a sum so that they read neighbours in y. Adding up 16 sums takes more terms to repay than 4.
int lanes_for(const MatmulProblem& problem) {
  if (!runs_along_depth(problem.n, problem.k, &MatmulOffsets::y)) return 1;
  return power_of_two_up_to(problem.k.size / (problem.m.size == 1 ? 8 : 32), 32);
}

QuadReading reading_of(const MatmulProblem& as_x, const MatmulLoops& loops, int64_t LoopOffsets::*operand,
                       const LoopNest& lines) {
  const bool along_depth = runs_along_depth(as_x.m, as_x.k, &MatmulOffsets::x);
  const LoopNest& along = along_depth ? loops.depth : lines;
  const LoopNest& across = along_depth ? lines : loops.depth;
  return {
      across.inner.stride.*operand, along.inner.stride.*operand, along_depth,
      is_aligned(as_x.x, kQuad * size_of(as_x.x_dtype)) && loops.has_whole_vectors(operand, along, kQuad)};
}

int64_t count_tiles(const MatmulLoops& loops, int side) {
  return loops.batches.count * ceil_div(loops.rows.count, side) * ceil_div(loops.columns.count, side);
}

}  // namespace

QuadAccess::QuadAccess(const MatmulProblem& problem, const MatmulLoops& loops, const DepthSplit& split)
    : x(reading_of(problem, loops, &LoopOffsets::x, loops.rows)),
      y(reading_of(problem.transposed(), loops, &LoopOffsets::y, loops.columns)),
      stores_vectors(split.parts > 1 ? problem.n.size % kQuad == 0
                                     : is_aligned(problem.out, kQuad * size_of(problem.out_dtype)) &&
                                           loops.has_whole_vectors(&LoopOffsets::out, loops.columns, kQuad)) {
}

DirectPlan::DirectPlan(const MatmulProblem& given, int multiprocessors)
    : problem(with_few_rows(given)),
      loops(problem, SharedAxes::kBatched),
      lanes(lanes_for(problem)),
      steps(problem.sums.count() * ceil_div(problem.k.size, kQuad)),
      split(loops, steps, int64_t{multiprocessors} * 2048 / (groups_in_part() * lanes), int64_t{8} * lanes) {}

DirectPlan::Work DirectPlan::work() const {
  return {.lane_bits = std::countr_zero<unsigned>(lanes),
          .column_quads = LoopSize(ceil_div(problem.n.size, kQuad)),
          .row_quads = LoopSize(ceil_div(problem.m.size, kQuad)),
          .batches = LoopSize(loops.batches.count),
          .k_steps = LoopSize(ceil_div(loops.depth.inner.size.value, kQuad)),
          .steps = steps,
          .groups = groups_in_part() * split.parts,
          .access = {problem, loops, split}};
}

int64_t DirectPlan::groups_in_part() const {
  return loops.batches.count * ceil_div(problem.m.size, kQuad) * ceil_div(problem.n.size, kQuad);
}

bool is_very_small(const MatmulLoops& loops) {
  const auto [fewer, more] = std::minmax(loops.rows.count, loops.columns.count);
  const int64_t k = loops.depth.inner.size.value;
  return (more <= 24 && k <= 64) || (fewer <= 16 && k <= 16);
}

bool is_thin(const MatmulLoops& loops) { return lesser(loops.rows.count, loops.columns.count) <= kQuad; }

TiledPlan::TiledPlan(const MatmulLoops& folded, int tile_side, int step_terms, int64_t blocks)
    : loops(folded),
      side(tile_side),
      steps(ceil_div(loops.depth.count, step_terms)),
      split(loops, steps, blocks / count_tiles(loops, side), 128 / step_terms) {}

TiledPlan::Work TiledPlan::work() const {
  const int64_t row_tiles = ceil_div(loops.rows.count, side);
  const int64_t column_tiles = ceil_div(loops.columns.count, side);
  return {row_tiles, column_tiles, LoopSize(row_tiles * column_tiles), LoopSize(loops.batches.count), steps};
}

int64_t TiledPlan::count_blocks() const { return count_tiles(loops, side) * split.parts; }

// A large tile does the work of four small ones in about the time of three.
bool prefers_large_tiles(const MatmulLoops& loops, int multiprocessors) {
  const int64_t large_tiles = count_tiles(loops, 128);
  return large_tiles >= multiprocessors && 3 * large_tiles < count_tiles(loops, 64);
}

PartsWork::PartsWork(const MatmulLoops& loops, const MatmulPartsProblem& problem, int most_lanes)
    : parts(problem.parts),
      lanes(power_of_two_up_to(parts / 8, most_lanes)),
      results(loops.results()),
      rows(loops.rows.count),
      columns(loops.columns.count),
      is_first(problem.is_first),
      is_last(problem.is_last) {}

}  // namespace seqkern::gpu::matmul
