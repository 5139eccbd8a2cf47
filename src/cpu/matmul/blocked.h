// The product of large matrices.
//
// A task owns a block of the result. For each block of the depth it packs its columns of y, which stay in the
// level 2 cache, and passes its rows of x over them, a group at a time. Those rows come from all the batch
// items that share that y, so that it is packed once for them.
#pragma once

#include "cpu/matmul/engines.h"
#include "cpu/matmul/lookahead.h"
#include "cpu/matmul/partition.h"
#include "cpu/matmul/results.h"
#include "cpu/matmul/shapes.h"
#include "cpu/matmul/team.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Engine>
class BlockedProduct {
  using Encoding = typename Engine::Encoding;
  using Word = typename Engine::Word;
  using Sum = typename Engine::Sum;
  static constexpr int64_t kPack = Encoding::kPack;
  static constexpr int64_t kWidth = kLanes<Word>;
  static constexpr int64_t kPanel = Panels<Word>::kWidth;
  static constexpr int64_t kGroupRows = Engine::kGroupRows;
  static constexpr int64_t kTileRows = Engine::kTileRows;
  static constexpr int64_t kTileColumns = Engine::kTileColumns;

  // The most that the panels of all workers take together, and likewise their sums.
  static constexpr int64_t kSharedBytes = 16 << 20;
  static constexpr int64_t kMostSumBytes = 640
                                           << 10;  // Of a task. With more, AMX waits for the level 3 cache.
  static constexpr int64_t kMostColumns = 2048;

 public:
  BlockedProduct(const MatmulProblem& given, const Threads& threads, WorkspaceCarver& carver)
      : problem_(for_tiles(given)),
        threads_(threads),
        sharers_(sharers_of_y(problem_)),
        strips_per_item_(ceil_div(problem_.m.size, kTileRows)),
        blocks_(problem_, Engine::kDepthWords * kPack, kPack),
        splits_(problem_, split_count(), round_up(problem_.m.size, Engine::kRowStep), carver) {
    const int workers = threads.workers_for(INT64_MAX, multiplications(problem_) / (kPack * kPack));
    partition_ = divided_among(workers);
    team_.reserve(*this, workers, partition_.tasks(), carver);
  }

  void run() const {
    team_.run(*this, threads_);
    splits_.add_up(problem_, threads_);
  }

 private:
  class Worker;

  // Up to 16 tasks of a good size, each deep enough to repay adding its sums to the others.
  int64_t split_count() const {
    const int64_t pieces =
        problem_.batches.count() * ceil_div(problem_.m.size, 256) * ceil_div(problem_.n.size, 256);
    return greater(lesser(16 / pieces, blocks_.count() / 8), 1);
  }

  int64_t most_words() const { return round_up(blocks_.most_words(), Engine::kWordStep); }

  // Whether sums wait in a worker's memory from one block to the next.
  bool keeps_sums() const { return blocks_.count() > 1 && splits_.count() == 1; }

  // A task's panels get a third of the level 2 cache, or more of a small one, so that they repay the packing
  // of x.
  Partition divided_among(int workers) const {
    const int64_t share = kSharedBytes / workers;
    const int64_t cached = lesser(greater(l2_cache_bytes() * 5 / 16, 288 << 10), share);
    const int64_t panel_bytes = (most_words() + 2 * kWidth) * kPanel * int64_t{sizeof(Word)};
    const int64_t most_panels = clamped(cached / panel_bytes, 1, kMostColumns / kPanel);
    const int64_t panels = ceil_div(problem_.n.size, kPanel);
    const int64_t most_sums = keeps_sums() ? lesser(kMostSumBytes, share) / int64_t{sizeof(Sum)} : INT64_MAX;
    const Partition coarsest{problem_.batches.count() / sharers_ * splits_.count(),
                             {sharers_ * strips_per_item_, kTileRows, 1},
                             {panels, kPanel, ceil_div(panels, most_panels)}};
    return coarsest.balanced(workers, most_sums, Engine::kPackingCost);
  }

  MatmulProblem problem_;
  const Threads& threads_;
  int64_t sharers_;
  int64_t strips_per_item_;  // A strip is the rows of a tile.
  DepthBlocks blocks_;
  Splits<Sum> splits_;
  Partition partition_;
  Team<Worker> team_;
};

template <class Engine>
class BlockedProduct<Engine>::Worker {
 public:
  using Scope = typename Engine::Scope;

  Worker(const BlockedProduct& job, WorkspaceCarver& carver)
      : job_(job),
        problem_(job.problem_),
        writer_(problem_, carver.take<typename ResultWriter<Sum>::Real>(job.partition_.columns.most_size())),
        left_(take_staggered<Word>(carver, kGroupRows, job.most_words() + kWidth)) {
    const int64_t panel_size = (job.most_words() + kWidth + 1) * kPanel;
    right_ = {{carver.take<Word>(panel_size, job.partition_.columns.most_units()), kPanel}, panel_size};
    kept_ = job.keeps_sums() ? carver.take<Sum>(job.partition_.rows.most_size(),
                                                round_up(job.partition_.columns.most_size(), kTileColumns))
                             : carver.take<Sum>(kTileRows, kTileColumns);
  }

  void run(int64_t task) {
    const Partition& partition = job_.partition_;
    const Range strips = partition.rows.part(task % partition.rows.parts);
    const int64_t y_block = task / partition.rows.parts;
    const Range panels = partition.columns.part(y_block % partition.columns.parts);
    const int64_t product = y_block / partition.columns.parts;
    columns_ = {panels.begin * kPanel, lesser(panels.end * kPanel, problem_.n.size)};
    split_ = product % job_.splits_.count();
    first_item_ = product / job_.splits_.count() * job_.sharers_;
    writer_.select(columns_);

    const Range blocks = job_.splits_.share(split_, job_.blocks_.count());
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      const DepthBlocks::Block block = job_.blocks_[index];
      if (blocks.size() > 1 || y_block != packed_y_block_) pack_right(block);
      if (index + 1 < blocks.end) {
        const DepthBlocks::Block next = job_.blocks_[index + 1];
        next_right_.follow(right_block(next).at(problem_.sums.offsets(next.items.begin).y),
                           strips.size() * ceil_div(columns_.size(), kTileColumns));
      }
      for (int64_t place = strips.begin; place < strips.end;) {
        const Group group = first_group_of({place, strips.end});
        multiply(group, place - strips.begin, pack_left(group, block), words_in(block),
                 index == blocks.begin ? Update::kAssign : Update::kAdd, index + 1 == blocks.end);
        place += ceil_div(group.rows.size(), kTileRows);
      }
    }
    packed_y_block_ = y_block;
  }

 private:
  // Rows of one batch item.
  struct Group {
    int64_t item;
    MatmulOffsets offsets;
    Range rows;
  };

  Group first_group_of(Range strips) const {
    const int64_t item = first_item_ + strips.begin / job_.strips_per_item_;
    const int64_t row = strips.begin % job_.strips_per_item_ * kTileRows;
    const int64_t rows = lesser(strips.size() * kTileRows, kGroupRows);
    return {item, problem_.batches.offsets(item), {row, lesser(row + rows, problem_.m.size)}};
  }

  static int64_t words_in(const DepthBlocks::Block& block) {
    return round_up(block.items.size() * ceil_div(block.depth.size(), kPack), Engine::kWordStep);
  }

  // Calls body(offsets, first word, words) for each item of `sums` in the block. The last one takes the
  // padding.
  template <class Body>
  void for_each_item(const DepthBlocks::Block& block, Body body) const {
    const int64_t words = ceil_div(block.depth.size(), kPack);
    for (int64_t item = block.items.begin; item < block.items.end; ++item) {
      const int64_t first = (item - block.items.begin) * words;
      body(problem_.sums.offsets(item), first, item + 1 < block.items.end ? words : words_in(block) - first);
    }
  }

  Operand right_block(const DepthBlocks::Block& block) const {
    return right_operand(problem_).at(problem_.batches.offsets(first_item_).y).slice(columns_, block.depth);
  }

  void pack_right(const DepthBlocks::Block& block) {
    const Operand y = right_block(block);
    for_each_item(block, [&](const MatmulOffsets& offsets, int64_t first, int64_t words) {
      Packer<Encoding>::pack_right(y.at(offsets.y), words, right_.from(first));
    });
    Engine::adapt_right(right_, columns_.size(), words_in(block));
  }

  Matrix<Word> pack_left(const Group& group, const DepthBlocks::Block& block) {
    const Operand x = left_operand(problem_).at(group.offsets.x).slice(group.rows, block.depth);

    if (Packer<Encoding>::is_encoded(x) && x.depth_stride == 1 && block.items.size() == 1 &&
        !scales_by(problem_, ScaledAxis::kK)) {
      return {Packer<Encoding>::words_of(x.at(problem_.sums.offsets(block.items.begin).x)), x.line_stride};
    }
    for_each_item(block, [&](const MatmulOffsets& offsets, int64_t first, int64_t words) {
      Packer<Encoding>::pack_left(x.at(offsets.x), words, left_.from(0, first));
      scale_depth<Encoding>(problem_, block.depth, x.lines, left_.from(0, first));
    });
    Engine::adapt_left(left_, x.lines, words_in(block));
    return left_;
  }

  // A tile is summed in its split's part, or else in this worker's memory. Only one that a single block
  // completes goes straight to the result, whose rows may all fall in one set of the cache.
  void multiply(const Group& group, int64_t place, Matrix<Word> left, int64_t words, Update update,
                bool is_last) {
    const bool is_split = job_.splits_.count() > 1;
    const bool is_plain = writer_.is_plain() && job_.blocks_.count() == 1;
    const Matrix<Sum> home = is_split   ? job_.splits_.part(split_, group.item)
                             : is_plain ? writer_.plain_result(group.offsets.out)
                                        : Matrix<Sum>{};
    const int64_t kept_step = job_.keeps_sums() ? kTileRows * kTileColumns : 0;
    Sum* kept = kept_ + place * ceil_div(columns_.size(), kTileColumns) * kept_step;
    for (int64_t row = group.rows.begin; row < group.rows.end; row += kTileRows) {
      const Range rows{row, lesser(row + kTileRows, group.rows.end)};
      for (int64_t column = columns_.begin; column < columns_.end;
           column += kTileColumns, kept += kept_step) {
        const Range columns{column, lesser(column + kTileColumns, columns_.end)};
        const bool is_home =
            is_split || (is_plain && columns.size() % kWidth == 0 && rows.size() % Engine::kRowStep == 0);
        const Matrix<Sum> sums = is_home ? home.from(row, column) : Matrix<Sum>{kept, kTileColumns};
        if (is_last && !is_split) writer_.template prefetch<kTileRows>(group.offsets.out, rows.end, columns);
        next_right_.advance();
        Engine::multiply(left.from(row - group.rows.begin), right_.at(0, column - columns_.begin).data,
                         right_.panel_stride, sums, {rows.size(), round_up(columns.size(), kWidth), words},
                         update);
        if (is_last && !is_home) writer_.write(sums, group.offsets.out, rows, columns);
      }
    }
  }

  const BlockedProduct& job_;
  const MatmulProblem& problem_;
  ResultWriter<Sum> writer_;
  Matrix<Word> left_;
  Panels<Word> right_;
  Sum* kept_;  // Tile after tile, in the order of their use.
  int64_t packed_y_block_ = -1;
  Lookahead next_right_;

  // Of the current task.
  Range columns_;
  int64_t split_ = 0;
  int64_t first_item_ = 0;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
