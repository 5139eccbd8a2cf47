// The product of large matrices.
//
// A task owns a block of the result. For each block of the depth it packs its columns of y, which stay in the
// level 2 cache, and passes its rows of x over them, a group at a time. Those rows come from all the batch
// items that share that y, so that it is packed once for them.
#pragma once

#include "cpu/matmul/blocking.h"
#include "cpu/matmul/engines.h"
#include "cpu/matmul/team.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Engine>
class BlockWorker {
  using Encoding = typename Engine::Encoding;
  using Word = typename Engine::Word;
  using Sum = typename Engine::Sum;
  static constexpr int64_t kPack = Encoding::kPack;
  static constexpr int64_t kWidth = kLanes<Word>;
  static constexpr int64_t kPanel = Panels<Word>::kWidth;
  static constexpr int64_t kGroupRows = Engine::kGroupRows;
  static constexpr int64_t kTileRows = Engine::kTileRows;
  static constexpr int64_t kTileColumns = Engine::kTileColumns;

 public:
  using Scope = typename Engine::Scope;

  BlockWorker(const ProductBlocking<Engine>& job, WorkspaceCarver& carver)
      : job_(job),
        problem_(job.problem),
        looks_ahead_(job.needs_lookahead()),
        writer_(problem_, carver, job.partition.columns.most_size()),
        left_(take_staggered<Word>(carver, kGroupRows, job.most_words() + kWidth)) {
    const int64_t panel_size = (job.most_words() + kWidth + 1) * kPanel;
    right_ = {{carver.take<Word>(panel_size, job.partition.columns.most_units()), kPanel}, panel_size};
    kept_ = job.keeps_sums() ? carver.take<Sum>(job.partition.rows.most_size(),
                                                round_up(job.partition.columns.most_size(), kTileColumns))
                             : carver.take<Sum>(kTileRows, kTileColumns);
  }

  void run(int64_t task, Range slices) {
    portion_ = job_.portion(task, slices);
    if (portion_.strips.empty() || portion_.columns.empty()) return;
    writer_.select(portion_.columns);
    for (int64_t index = portion_.blocks.begin; index < portion_.blocks.end; ++index) {
      const DepthBlocks::Block block = job_.blocks[index];
      if (portion_.blocks.size() > 1 || !portion_.shares_y_with(packed_)) pack_right(block);
      Operand next_y = y_after(index, task, slices);
      const int64_t lines_of_y = next_y.lines * next_y.depth * next_y.element_size / kCacheLine;
      for (int64_t place = portion_.strips.begin; place < portion_.strips.end;) {
        const Group group = first_group_of({place, portion_.strips.end});
        const int64_t strips = ceil_div(group.rows.size(), kTileRows);
        const int64_t turns_left = (portion_.strips.end - place) * turns_per_strip(words_in(block));
        // At a line or two in each turn, and no earlier, so that they are still there when they are packed.
        if (next_y.data && (turns_left <= 2 * lines_of_y || place + strips == portion_.strips.end)) {
          ahead_.y.follow(next_y, turns_left);
          next_y.data = nullptr;
        }
        if (looks_ahead_) look_ahead_at_x(place + strips, index, strips * turns_per_strip(words_in(block)));
        multiply(group, place, pack_left(group, block), words_in(block),
                 index == portion_.blocks.begin ? Update::kAssign : Update::kAdd,
                 index + 1 == portion_.blocks.end);
        place += strips;
      }
    }
    packed_ = portion_;
  }

 private:
  // Rows of one batch item.
  struct Group {
    int64_t item;
    MatmulOffsets offsets;
    Range rows;
  };

  Group first_group_of(Range strips) const {
    const int64_t item = portion_.first_item + strips.begin / job_.strips_per_item;
    const int64_t row = strips.begin % job_.strips_per_item * kTileRows;
    const int64_t rows = lesser(strips.size() * kTileRows, kGroupRows);
    return {item, problem_.batches.offsets(item), {row, lesser(row + rows, problem_.m.size)}};
  }

  int64_t turns_per_strip(int64_t words) const {
    return ceil_div(portion_.columns.size(), kPanel) * ceil_div(greater(words, 1), kTurnSteps);
  }

  // The group that starts at this strip, or after the last one the first group of the next block.
  void look_ahead_at_x(int64_t strip, int64_t index, int64_t turns) {
    const bool wraps = strip == portion_.strips.end;
    if (wraps && index + 1 == portion_.blocks.end) return;
    const Group group = first_group_of({wraps ? portion_.strips.begin : strip, portion_.strips.end});
    const DepthBlocks::Block block = job_.blocks[wraps ? index + 1 : index];
    ahead_.x.follow(left_block(group, block).at(problem_.sums.offsets(block.items.begin).x), turns);
  }

  static int64_t words_in(const DepthBlocks::Block& block) {
    return round_up(block.items.size() * ceil_div(block.depth.size(), kPack), Engine::kWordStep);
  }

  // Calls body(offsets, first word, words) for each item of `sums` in the block. The last takes the padding.
  template <class Body>
  void for_each_item(const DepthBlocks::Block& block, Body body) const {
    const int64_t words = ceil_div(block.depth.size(), kPack);
    for (int64_t item = block.items.begin; item < block.items.end; ++item) {
      const int64_t first = (item - block.items.begin) * words;
      body(problem_.sums.offsets(item), first, item + 1 < block.items.end ? words : words_in(block) - first);
    }
  }

  Operand left_block(const Group& group, const DepthBlocks::Block& block) const {
    return left_operand(problem_).at(group.offsets.x).slice(group.rows, block.depth);
  }

  Operand right_block(const Portion& portion, const DepthBlocks::Block& block) const {
    return right_operand(problem_)
        .at(problem_.batches.offsets(portion.first_item).y)
        .slice(portion.columns, block.depth);
  }

  // What this worker is likely to pack after a block. It has no data where that is not worth fetching.
  Operand y_after(int64_t index, int64_t task, Range slices) const {
    if (!job_.needs_lookahead_at_y()) return {};
    if (index + 1 < portion_.blocks.end) return right_block(portion_, job_.blocks[index + 1]);
    if (slices.end < job_.slices || task + 1 == job_.partition.tasks()) return {};
    const Portion next = job_.portion(task + 1, {0, job_.slices});
    if (portion_.blocks.size() == 1 && next.shares_y_with(portion_)) return {};
    return right_block(next, job_.blocks[next.blocks.begin]);
  }

  void pack_right(const DepthBlocks::Block& block) {
    const Operand y = right_block(portion_, block);
    for_each_item(block, [&](const MatmulOffsets& offsets, int64_t first, int64_t words) {
      Packer<Encoding>::pack_right(y.at(offsets.y), words, right_.from(first));
    });
    Engine::adapt_right(right_, portion_.columns.size(), words_in(block));
  }

  Matrix<Word> pack_left(const Group& group, const DepthBlocks::Block& block) {
    const Operand x = left_block(group, block);
    if (Engine::kReadsLeftInPlace && block.items.size() == 1 && !scales_by(problem_, ScaledAxis::kK)) {
      const Operand item = x.at(problem_.sums.offsets(block.items.begin).x);
      if (Packer<Encoding>::lies_as_words(item, words_in(block))) return Packer<Encoding>::lines_of(item);
    }
    for_each_item(block, [&](const MatmulOffsets& offsets, int64_t first, int64_t words) {
      Packer<typename Engine::LeftEncoding>::pack_left(x.at(offsets.x), words, left_.from(0, first));
      scale_depth<Encoding>(problem_, block.depth, x.lines, left_.from(0, first));
    });
    return left_;
  }

  // A tile is summed in its split's part, or else in this worker's memory. Only one that a single block
  // completes goes straight to the result, whose rows may all fall in one set of the cache.
  void multiply(const Group& group, int64_t place, Matrix<Word> left, int64_t words, Update update,
                bool is_last) {
    const bool is_split = job_.splits.count() > 1;
    const bool is_plain = writer_.is_plain() && job_.blocks.count() == 1;
    const Matrix<Sum> home = is_split   ? job_.splits.part(portion_.split, group.item)
                             : is_plain ? writer_.plain_result(group.offsets.out)
                                        : Matrix<Sum>{};
    const int64_t kept_step = job_.keeps_sums() ? kTileRows * kTileColumns : 0;
    Sum* kept =
        kept_ + (place - portion_.strips.begin) * ceil_div(portion_.columns.size(), kTileColumns) * kept_step;
    for (int64_t row = group.rows.begin; row < group.rows.end; row += kTileRows) {
      const Range rows{row, lesser(row + kTileRows, group.rows.end)};
      if (looks_ahead_ && is_last && !is_split && rows.end < problem_.m.size) {
        const Range next{rows.end, lesser(rows.end + kTileRows, problem_.m.size)};
        ahead_.result.follow(writer_.block(group.offsets.out, next, portion_.columns),
                             turns_per_strip(words));
      }
      for (int64_t column = portion_.columns.begin; column < portion_.columns.end;
           column += kTileColumns, kept += kept_step) {
        const Range columns{column, lesser(column + kTileColumns, portion_.columns.end)};
        const bool is_home =
            is_split || (is_plain && columns.size() % kWidth == 0 && rows.size() % Engine::kRowStep == 0);
        const Matrix<Sum> sums = is_home ? home.from(row, column) : Matrix<Sum>{kept, kTileColumns};
        Engine::multiply(left.from(row - group.rows.begin),
                         right_.at(0, column - portion_.columns.begin).data, right_.panel_stride, sums,
                         {rows.size(), round_up(columns.size(), kWidth), words}, update, ahead_);
        if (is_last && !is_home) writer_.write(sums, group.offsets.out, rows, columns);
      }
    }
  }

  const ProductBlocking<Engine>& job_;
  const MatmulProblem& problem_;
  bool looks_ahead_;
  ResultWriter<Sum> writer_;
  Matrix<Word> left_;
  Panels<Word> right_;
  Sum* kept_;  // Tile after tile, in the order of their use.
  Lookahead ahead_;
  Portion portion_;
  Portion packed_;  // The last one done, whose y is still in right_.
};

template <class Engine>
class BlockedProduct {
 public:
  BlockedProduct(const MatmulProblem& problem, const Threads& threads, WorkspaceCarver& carver)
      : threads_(threads), blocking_(problem, threads, carver) {
    team_.reserve(blocking_, blocking_.workers, blocking_.partition.tasks(), carver);
  }

  void run() const {
    team_.run_in_slices(blocking_, threads_, blocking_.slices);
    blocking_.splits.add_up(blocking_.problem, threads_);
  }

 private:
  const Threads& threads_;
  ProductBlocking<Engine> blocking_;
  Team<BlockWorker<Engine>> team_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
