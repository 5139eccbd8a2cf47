// How a blocked product is cut up for an engine: into blocks of the depth, into tasks, and those into slices.
#pragma once

#include "cpu/isa.h"
#include "cpu/matmul/packing.h"
#include "cpu/matmul/partition.h"
#include "cpu/matmul/shapes.h"
#include "cpu/matmul/splits.h"

namespace seqkern::cpu::SEQKERN_ISA {

// What a worker does at once: some slices of a task.
struct Portion {
  int64_t first_item = 0;  // Of those that share a matrix of y.
  int64_t split = 0;
  Range strips;  // A strip is the rows of a tile. They are counted through those items.
  Range columns;
  Range blocks;

  bool shares_y_with(const Portion& other) const {
    return first_item == other.first_item && split == other.split && columns.begin == other.columns.begin &&
           columns.end == other.columns.end;
  }
};

template <class Engine>
class ProductBlocking {
  using Word = typename Engine::Word;
  using Sum = typename Engine::Sum;
  static constexpr int64_t kPack = Engine::Encoding::kPack;
  static constexpr int64_t kPanel = Panels<Word>::kWidth;

  // The most that the panels of all workers take together, and likewise their sums.
  static constexpr int64_t kSharedBytes = 16 << 20;
  // Of a task. With more, AMX waits for the level 3 cache.
  static constexpr int64_t kMostSumBytes = 640 << 10;
  static constexpr int64_t kMostColumns = 2048;
  static constexpr int64_t kNearBytes = 8 << 20;

 public:
  ProductBlocking(const MatmulProblem& given, const Threads& threads, WorkspaceCarver& carver)
      : problem(for_blocks(given)),
        workers(threads.workers_for(INT64_MAX, multiplications(problem) / (kPack * kPack))),
        sharers(sharers_of_y(problem)),
        strips_per_item(ceil_div(problem.m.size, Engine::kTileRows)),
        blocks(problem, block_terms(), kPack),
        splits(problem, split_count(), round_up(problem.m.size, Engine::kRowStep), carver),
        partition(divided()),
        slices(slice_count()) {}

  int64_t most_words() const { return round_up(blocks.most_words(), Engine::kWordStep); }

  // Whether sums wait in a worker's memory from one block to the next.
  bool keeps_sums() const { return blocks.count() > 1 && splits.count() == 1; }

  // Whether x and the result are too large to lie in the workers' level 2 caches, or a near part of level 3.
  bool needs_lookahead() const {
    const auto rows = static_cast<double>(problem.batches.count() * problem.m.size);
    const int64_t row_bytes = problem.sums.count() * problem.k.size * size_of(problem.x_dtype) +
                              problem.n.size * size_of(problem.out_dtype);
    return rows * static_cast<double>(row_bytes) >
           static_cast<double>(greater(workers * l2_cache_bytes(), kNearBytes));
  }

  // The same for y, whose packing would otherwise wait for memory.
  bool needs_lookahead_at_y() const {
    const int64_t columns = problem.batches.count() / sharers * problem.n.size;
    const double elements = static_cast<double>(columns) * static_cast<double>(problem.k.size);
    return Engine::kFetchesRight && problem.sums.rank == 0 &&
           elements * static_cast<double>(size_of(problem.y_dtype)) > kNearBytes;
  }

  Portion portion(int64_t task, Range some_slices) const {
    const int64_t y_block = task / partition.rows.parts;
    const int64_t product = y_block / partition.columns.parts;
    const int64_t split = product % splits.count();
    Range strips = partition.rows.part(task % partition.rows.parts);
    Range panels = partition.columns.part(y_block % partition.columns.parts);
    Range& sliced = slices_rows() ? strips : panels;
    sliced = {sliced.begin + sliced.size() * some_slices.begin / slices,
              sliced.begin + sliced.size() * some_slices.end / slices};
    return {product / splits.count() * sharers,
            split,
            strips,
            {panels.begin * kPanel, lesser(panels.end * kPanel, problem.n.size)},
            splits.share(split, blocks.count())};
  }

  const MatmulProblem problem;
  const int workers;
  const int64_t sharers;
  const int64_t strips_per_item;
  const DepthBlocks blocks;
  const Splits<Sum> splits;
  const Partition partition;
  const int64_t slices;  // Of each task.

 private:
  int64_t block_terms() const {
    const bool is_whole = problem.sums.rank == 0 && problem.k.size <= Engine::kWholeDepthWords * kPack;
    return (is_whole ? Engine::kWholeDepthWords : Engine::kDepthWords) * kPack;
  }

  // Up to 16 tasks of a good size, each deep enough to repay adding its sums to the others.
  int64_t split_count() const {
    const int64_t pieces =
        problem.batches.count() * ceil_div(problem.m.size, 256) * ceil_div(problem.n.size, 256);
    return greater(lesser(16 / pieces, blocks.count() / 8), 1);
  }

  // A task's panels get a part of the level 2 cache, or more of a small one, to repay the packing of x.
  Partition divided() const {
    const int64_t share = kSharedBytes / workers;
    const int64_t panel_bytes = (most_words() + 2 * kLanes<Word>)*kPanel * int64_t{sizeof(Word)};
    const auto panels_in = [&](int64_t sixteenths) {
      const int64_t cached = lesser(greater(l2_cache_bytes() * sixteenths / 16, 288 << 10), share);
      return clamped(cached / panel_bytes, 1, kMostColumns / kPanel);
    };
    const int64_t panels = ceil_div(problem.n.size, kPanel);
    const bool is_whole = !keeps_sums() && panels <= panels_in(Engine::kWholeCacheSixteenths);
    const int64_t most_panels = is_whole ? panels : panels_in(Engine::kCacheSixteenths);
    const int64_t most_sums = keeps_sums() ? lesser(kMostSumBytes, share) / int64_t{sizeof(Sum)} : INT64_MAX;
    const Partition coarsest{problem.batches.count() / sharers * splits.count(),
                             {sharers * strips_per_item, Engine::kTileRows, 1},
                             {panels, kPanel, ceil_div(panels, most_panels)}};
    return coarsest.balanced(workers, most_sums, Engine::kPackingCost);
  }

  // Panels that hold the whole depth are packed once for any number of rows. Otherwise each slice of the rows
  // would pack them again, which costs more than each slice of the columns reading x again.
  bool slices_rows() const { return blocks.count() == 1; }

  // A slice takes some tens of microseconds, and is large enough to repay its packing.
  int64_t slice_count() const {
    constexpr double kLeastWork = Engine::kPackingCost << 17;
    const double work = multiplications(problem) / kPack / static_cast<double>(partition.tasks());
    const int64_t most =
        slices_rows() ? partition.rows.most_size() / Engine::kGroupRows
                      : partition.columns.most_size() / greater(Engine::kPackingCost, Engine::kTileColumns);
    return greater(lesser(static_cast<int64_t>(work / kLeastWork), most), 1);
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
