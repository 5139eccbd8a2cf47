// Some rows times a large y whose depth is contiguous, as a linear layer keeps its weights. Transposing y
// would take as long as the product, so it is read as it lies. All rows pass over a few of its lines, and
// meanwhile the next lines are fetched.
#pragma once

#include "cpu/matmul/packing.h"
#include "cpu/matmul/results.h"
#include "cpu/matmul/run_kernel.h"
#include "cpu/matmul/shapes.h"
#include "cpu/matmul/team.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Encoding, int kRunBytes, int kMostVectors>
class FewRowsProduct {
  using Runs = RunKernel<Encoding, kRunBytes, kMostVectors>;
  using Word = typename Encoding::Word;
  using Sum = typename Encoding::Sum;
  static constexpr int64_t kPack = Encoding::kPack;
  static constexpr int64_t kWidth = kLanes<Word>;
  static constexpr int64_t kGroupRows = Runs::kGroupRows;
  static constexpr int64_t kPieceColumns = 48;  // Whole tiles, and whole vectors.
  static constexpr int64_t kMostJoined = 16;
  // Of a block of x, and of the sums that wait for the next one. They share the level 2 cache.
  static constexpr int64_t kCachedWords = (384 << 10) / sizeof(Word);
  // A lane adds 256 words of 4 bytes in a row, which keeps its rounding error small.
  static constexpr int64_t kMostDepthWords = int64_t{64} * kRunBytes;
  static constexpr int64_t kMostFetchedBytes = 48 << 10;
  static constexpr int64_t kNearbyBytes = 2048;

 public:
  FewRowsProduct(const MatmulProblem& problem, const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem),
        threads_(threads),
        rows_(round_up(problem.m.size, kGroupRows)),
        blocks_(problem, lesser(round_down(kCachedWords / rows_, 64), kMostDepthWords) * kPack, kPack),
        pieces_per_item_(ceil_div(problem.n.size, kPieceColumns)),
        pieces_(problem.batches.count() * pieces_per_item_),
        most_joined_(lesser(kCachedWords / rows_ / kPieceColumns, lesser(kMostJoined, pieces_per_item_))) {
    // Reading y takes as long as several multiplications by each element.
    const int workers = threads.workers_for(pieces_, multiplications(problem) * (problem.m.size < 4 ? 4 : 1));
    pieces_per_task_ = ceil_div(pieces_, workers);
    team_.reserve(*this, workers, ceil_div(pieces_, pieces_per_task_), carver);
  }

  void run() const { team_.run_in_slices(*this, threads_, pieces_per_task_); }

 private:
  class Worker {
   public:
    struct Scope {};

    Worker(const FewRowsProduct& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          writer_(problem_, carver, job.most_joined_ * kPieceColumns),
          staged_(take_staggered<Word>(carver, round_up(greater(kGroupRows, Runs::kLines), kWidth),
                                       job.blocks_.most_words())),
          left_(carver.take<Word>(job.rows_, round_up(job.blocks_.most_words(), Runs::kRun))),
          sums_(take_staggered<Sum>(carver, job.most_joined_ * kPieceColumns,
                                    Runs::place_of(round_up(job.rows_, Runs::kJoinedRows)))),
          results_(take_staggered<Sum>(carver, Runs::kJoinedRows, job.most_joined_ * kPieceColumns)) {}

    // Neighbouring pieces are joined, so that x is packed once for them.
    void run(int64_t task, Range slices) {
      const int64_t first = task * job_.pieces_per_task_;
      const int64_t end = lesser(first + slices.end, job_.pieces_);
      for (int64_t piece = first + slices.begin, joined = 0; piece < end; piece += joined) {
        const int64_t place = piece % job_.pieces_per_item_;
        joined = lesser(lesser(job_.most_joined_, job_.pieces_per_item_ - place), end - piece);
        run_columns(problem_.batches.offsets(piece / job_.pieces_per_item_),
                    {place * kPieceColumns, lesser((place + joined) * kPieceColumns, problem_.n.size)});
      }
    }

   private:
    void run_columns(const MatmulOffsets& offsets, Range columns) {
      for (int64_t index = 0; index < job_.blocks_.count(); ++index) {
        const Range depth = job_.blocks_[index].depth;
        const int64_t words = round_up(ceil_div(depth.size(), kPack), Runs::kRun);
        if (offsets.x != packed_offset_ || index != packed_block_)
          pack_left(left_operand(problem_).at(offsets.x).slice({0, problem_.m.size}, depth), words);
        packed_offset_ = offsets.x;
        packed_block_ = index;
        multiply(right_operand(problem_).at(offsets.y).slice(columns, depth), words,
                 index == 0 ? Update::kAssign : Update::kAdd);
      }
      write(offsets.out, columns);
    }

    // Some lines as words: where they lie if they can, and otherwise in `staged_`.
    Matrix<const Word> as_words(const Operand& lines, int64_t words) const {
      if (Packer<Encoding>::lies_as_words(lines, words))
        return {Packer<Encoding>::words_of(lines), lines.line_stride / kPack};
      Packer<Encoding>::pack_left(lines, words, staged_);
      return {staged_.data, staged_.pitch};
    }

    void pack_left(const Operand& x, int64_t words) const {
      for (int64_t row = 0; row < x.lines; row += kGroupRows) {
        const Operand group = x.slice({row, lesser(row + kGroupRows, x.lines)}, {0, x.depth});
        Runs::interleave(as_words(group, words), group.lines, words, left_ + row * words);
      }
    }

    void multiply(const Operand& y, int64_t words, Update update) const {
      const int64_t rows = problem_.m.size;
      const int64_t pitch = y.line_stride * y.element_size;
      // Each group of rows fetches its share of the next lines' depth.
      const int64_t groups = job_.rows_ / kGroupRows;
      const int64_t step = ceil_div(Runs::kTurnWords * kPack * y.element_size, groups);
      const int64_t group_bytes = y.depth * y.element_size / groups;
      // A single group fetches along its own lines instead, if the next follow them or would not fit in the
      // level 1 cache.
      const bool fetches_nearby =
          groups == 1 && (pitch == group_bytes || Runs::kLines * group_bytes > kMostFetchedBytes);
      // Lines that are read together lie far apart, so that each goes on where the one before it ended.
      const int64_t spacing = ceil_div(y.lines, Runs::kLines);
      for (int64_t line = 0; line < spacing; ++line) {
        const Operand some = y.spaced(line, spacing);
        const Matrix<const Word> lines = as_words(some, words);
        typename Runs::Tile tile{.lines = {}, .words = words};
        unroll<Runs::kLines>([&](int index) { tile.lines[index] = lines[lesser(index, some.lines - 1)]; });
        typename Runs::Fetch fetch{some.data + (fetches_nearby ? kNearbyBytes : pitch), spacing * pitch,
                                   step};
        const Matrix<Sum> sums{sums_[line], spacing * sums_.pitch};
        for (int64_t row = 0; row < rows; row += kGroupRows, fetch.first += group_bytes)
          Runs::multiply(left_ + row * words, rows - row, tile, fetch, sums.from(0, Runs::place_of(row)),
                         update);
      }
    }

    void write(int64_t offset, Range columns) {
      writer_.select(columns);
      for (int64_t row = 0; row < problem_.m.size; row += Runs::kJoinedRows) {
        for (int64_t column = 0; column < columns.size(); column += kWidth)
          Runs::separate_rows(sums_.from(column, Runs::place_of(row)), results_.from(0, column));
        writer_.write(results_, offset, {row, lesser(row + Runs::kJoinedRows, problem_.m.size)}, columns);
      }
    }

    const FewRowsProduct& job_;
    const MatmulProblem& problem_;
    ResultWriter<Sum> writer_;
    Matrix<Word> staged_;
    Word* left_;
    Matrix<Sum> sums_;  // (column, row)
    Matrix<Sum> results_;
    int64_t packed_offset_ = 0;  // What left_ holds.
    int64_t packed_block_ = -1;
  };

  MatmulProblem problem_;
  const Threads& threads_;
  int64_t rows_;  // In whole groups.
  DepthBlocks blocks_;
  int64_t pieces_per_item_;
  int64_t pieces_;
  int64_t most_joined_;
  int64_t pieces_per_task_;
  Team<Worker> team_;
};

template <class Encoding>
Kernel<MatmulProblem> few_rows_kernel(const MatmulProblem& problem, const Threads& threads) {
  constexpr const char* kName = SEQKERN_ISA_NAME "_matmul_few_rows";
  const auto kernel = [&]<int kRunBytes, int kMostVectors> {
    return kernel_of<FewRowsProduct<Encoding, kRunBytes, kMostVectors>>(kName, problem, threads);
  };
  const int64_t rows = problem.m.size;
  if (rows <= kMostThinRows) return kernel.template operator()<kVectorBytes, 4>();
  if constexpr (kVectorBytes == 64 && sizeof(typename Encoding::Word) == 4) {
    // Short runs would pad these rows by much. Nine or ten must stay in the level 1 cache to gain.
    if (rows <= 6) return kernel.template operator()<64, 6>();
    if ((rows == 9 || rows == 10) && problem.k.size <= 1024 * Encoding::kPack)
      return kernel.template operator()<32, 6>();
  }
  return kernel.template operator()<kShortRunBytes, 4>();
}

}  // namespace seqkern::cpu::SEQKERN_ISA
