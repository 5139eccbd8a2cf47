// A matrix times one vector, or a few. The matrix, which is y here, is read once, in place and in the order
// in which it lies in memory.
#pragma once

#include "cpu/matmul/packing.h"
#include "cpu/matmul/shapes.h"
#include "cpu/matmul/splits.h"
#include "cpu/matmul/team.h"

namespace seqkern::cpu::SEQKERN_ISA {

// sums += left y, for kRows rows of `left`, whose words are padded with zeros to whole vectors.
template <class Encoding, class Stored, int kRows>
class StreamingProduct {
  using Word = typename Encoding::Word;
  using Sum = typename Encoding::Sum;
  static constexpr int64_t kPack = Encoding::kPack;
  static constexpr int64_t kWidth = kLanes<Word>;
  static constexpr int kStreams = 8;  // Rows of y in memory that are read side by side.

 public:
  // For a y whose depth is contiguous. Lanes run along it.
  [[gnu::noinline]] static void along(Matrix<Word> left, const Operand& y, Matrix<Sum> sums) {
    constexpr int kLines = kRows == 1 ? kStreams : kVectorRegisters / 8;
    const Reader<Encoding, Stored> reader(y);
    const int64_t whole = reader.whole_words();
    // Without gaps, lines that are read together lie far apart, so each goes on where the one before ended.
    const int64_t turns = ceil_div(y.lines, kLines);
    const int64_t spacing = y.line_stride == y.depth ? turns : 1;
    for (int64_t turn = 0; turn < turns; ++turn) {
      const int64_t line = spacing > 1 ? turn : turn * kLines;
      const int64_t count = lesser(ceil_div(y.lines - line, spacing), kLines);
      Vec<Word> edges[kLines] = {};
      const bool has_edge = whole * kPack < y.depth;
      for (int64_t index = 0; has_edge && index < count; ++index)
        edges[index] = reader.along_edge(line + index * spacing, whole);
      const Stored* lines[kLines];
      unroll<kLines>(
          [&](int index) { lines[index] = reader.at(line + lesser(index, count - 1) * spacing, 0); });
      Vec<Sum> totals[kRows][kLines] = {};
      const auto add = [&](int64_t word, auto right_at) {
        unroll<kLines>([&](int index) {
          const Vec<Word> right = right_at(index);
          unroll<kRows>([&](int row) {
            totals[row][index] = Encoding::accumulate(load(&left(row, word)), right, totals[row][index]);
          });
        });
      };
      for (int64_t word = 0; word < whole; word += kWidth) {
        add(word, [&](int index) { return Encoding::along(lines[index] + word * kPack); });
      }
      if (has_edge) add(whole, [&](int index) { return edges[index]; });
      unroll<kLines>([&](int index) {
        if (index >= count) return;
        unroll<kRows>(
            [&](int row) { sums(row, line + index * spacing) += sum_of_lanes(totals[row][index]); });
      });
    }
  }

  // For a y whose lines are contiguous. Lanes run across them.
  [[gnu::noinline]] static void across(Matrix<Word> left, const Operand& y, Matrix<Sum> sums) {
    const Reader<Encoding, Stored> reader(y);
    const int64_t whole_words = y.depth / kPack;
    const int64_t whole_lines = reader.whole_lines();
    constexpr int kWords = kStreams / kPack;
    const int64_t spanned = round_down(whole_lines, kSpan * kWidth);
    int64_t word = 0;
    for (; word + kWords <= whole_words; word += kWords) {
      add_words<kWords, kSpan>(left.from(0, word), reader.at(0, word), y.depth_stride, {0, spanned}, sums);
      add_words<kWords, 1>(left.from(0, word), reader.at(0, word), y.depth_stride, {spanned, whole_lines},
                           sums);
    }
    for (; word < whole_words; ++word) {
      add_words<1, 1>(left.from(0, word), reader.at(0, word), y.depth_stride, {0, whole_lines}, sums);
    }
    for (word = whole_lines < y.lines ? 0 : whole_words; word * kPack < y.depth; ++word) {
      for (int64_t line = word < whole_words ? whole_lines : 0; line < y.lines; line += kWidth) {
        const Vec<Word> right = reader.across_edge(line, word);
        unroll<kRows>([&](int row) {
          store(&sums(row, line),
                Encoding::accumulate(splat(left(row, word)), right, load(&sums(row, line))));
        });
      }
    }
  }

 private:
  // The rows of y often fall in one set of the cache, so a step uses up as much of each cache line as it can.
  static constexpr int kSpan = lesser(kCacheLine / (kWidth * sizeof(Stored)), kVectorRegisters / 2 / kRows);

  template <int kWords, int kVectors>
  SEQKERN_HOST_INLINE static void add_words(Matrix<Word> left, const Stored* first, int64_t depth_stride,
                                            Range lines, Matrix<Sum> sums) {
    for (int64_t line = lines.begin; line < lines.end; line += kVectors * kWidth) {
      Vec<Sum> totals[kRows][kVectors];
      const auto for_each_total = [&](auto body) {
        unroll<kRows * kVectors>([&](int index) {
          body(&sums(index / kVectors, line + index % kVectors * kWidth),
               totals[index / kVectors][index % kVectors]);
        });
      };
      for_each_total([](const Sum* /*target*/, Vec<Sum>& total) { total = Vec<Sum>{}; });
#pragma GCC unroll 2
      for (int word = 0; word < kWords; ++word) {
        const Stored* source = first + word * kPack * depth_stride + line;
        unroll<kVectors>([&](int vector) {
          const Vec<Word> right = Encoding::across(source + vector * kWidth, depth_stride);
          unroll<kRows>([&](int row) {
            totals[row][vector] = Encoding::accumulate(splat(left(row, word)), right, totals[row][vector]);
          });
        });
      }
      for_each_total([](Sum* target, Vec<Sum> total) { store(target, load(target) + total); });
    }
  }
};

template <class Encoding>
class ThinProduct {
  using Word = typename Encoding::Word;
  using Sum = typename Encoding::Sum;
  static constexpr int64_t kPack = Encoding::kPack;
  static constexpr int64_t kWidth = kLanes<Word>;

 public:
  // A piece of work is long in the direction in which y is contiguous, and its sums and its part of x fit in
  // the level 1 cache.
  ThinProduct(const MatmulProblem& given, const Threads& threads, WorkspaceCarver& carver)
      : problem_(for_streaming(given)),
        threads_(threads),
        rows_(problem_.m.size == 1 ? 1 : kMostThinRows),
        is_along_(problem_.k.stride.y == 1 &&
                  (problem_.n.stride.y != 1 || problem_.k.size > problem_.n.size)),
        width_(lesser(is_along_ ? 64 : 4096 / rows_, round_up(problem_.n.size, kWidth))),
        column_blocks_(ceil_div(problem_.n.size, width_)),
        blocks_(problem_, is_along_ ? 4096 / rows_ * kPack : 128, kPack),
        splits_(problem_, split_count(), rows_, carver),
        pieces_(problem_.batches.count() * column_blocks_ * splits_.count()) {
    // Reading y takes as long as several multiplications by each element.
    const int workers = threads.workers_for(pieces_, 4 * multiplications(problem_));
    // Short tasks do not repay drawing them, nor moving their part of y to another core's cache.
    constexpr double kTaskWork = 1 << 17;
    const double tasks_each = __builtin_fmin(multiplications(problem_) / workers / kTaskWork, 16);
    pieces_per_task_ = ceil_div(pieces_, greater(static_cast<int64_t>(tasks_each), 1) * workers);
    team_.reserve(*this, workers, ceil_div(pieces_, pieces_per_task_), carver);
  }

  void run() const {
    team_.run(*this, threads_);
    splits_.add_up(problem_, threads_);
  }

 private:
  // Up to 32 pieces, none of them short.
  int64_t split_count() const {
    constexpr int64_t kLeastElements = 1 << 16;
    const int64_t most = problem_.sums.count() * problem_.k.size / ceil_div(kLeastElements, width_);
    return greater(lesser(lesser(32 / (problem_.batches.count() * column_blocks_), blocks_.count()), most),
                   1);
  }

  class Worker {
   public:
    struct Scope {};

    Worker(const ThinProduct& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          writer_(problem_, carver, job.width_),
          left_(take_staggered<Word>(carver, job.rows_ == 1 ? 1 : greater(kWidth, job.rows_),
                                     job.blocks_.most_words())),
          sums_(take_staggered<Sum>(carver, job.rows_, job.width_)),
          recent_(take_staggered<Sum>(carver, job.rows_, job.width_)) {}

    void run(int64_t task) {
      clear(left_.from(problem_.m.size), job_.rows_ - problem_.m.size, left_.pitch);
      const int64_t end = lesser((task + 1) * job_.pieces_per_task_, job_.pieces_);
      for (int64_t piece = task * job_.pieces_per_task_; piece < end; ++piece) {
        const int64_t column = piece % job_.column_blocks_ * job_.width_;
        const int64_t product = piece / job_.column_blocks_;
        run_piece(product / job_.splits_.count(), product % job_.splits_.count(),
                  {column, lesser(column + job_.width_, problem_.n.size)});
      }
    }

   private:
    void run_piece(int64_t item, int64_t split, Range columns) {
      const bool is_split = job_.splits_.count() > 1;
      const Matrix<Sum> sums = is_split ? job_.splits_.part(split, item).from(0, columns.begin) : sums_;
      clear(sums, job_.rows_, columns.size());
      const MatmulOffsets offsets = problem_.batches.offsets(item);
      const Range blocks = job_.splits_.share(split, job_.blocks_.count());
      // Later runs of blocks are summed from zero too, which keeps the rounding error of long sums small.
      constexpr int64_t kRun = 4;
      add_blocks(offsets, blocks.intersect({blocks.begin, blocks.begin + kRun}), columns, sums);
      for (int64_t first = blocks.begin + kRun; first < blocks.end; first += kRun) {
        clear(recent_, job_.rows_, columns.size());
        add_blocks(offsets, blocks.intersect({first, first + kRun}), columns, recent_);
        for (int64_t row = 0; row < problem_.m.size; ++row) {
          for (int64_t column = 0; column < columns.size(); column += kWidth)
            store(&sums(row, column), load(&sums(row, column)) + load(&recent_(row, column)));
        }
      }
      if (is_split) return;
      writer_.select(columns);
      writer_.write(sums, offsets.out, {0, problem_.m.size}, columns);
    }

    void add_blocks(const MatmulOffsets& offsets, Range blocks, Range columns, Matrix<Sum> sums) {
      const Range rows{0, problem_.m.size};
      for (int64_t index = blocks.begin; index < blocks.end; ++index) {
        const auto [terms, depth] = job_.blocks_[index];
        for (int64_t term = terms.begin; term < terms.end; ++term) {
          const MatmulOffsets within = problem_.sums.offsets(term);
          Packer<Encoding>::pack_left(left_operand(problem_).at(offsets.x + within.x).slice(rows, depth),
                                      ceil_div(depth.size(), kPack), left_);
          scale_depth<Encoding>(problem_, depth, rows.size(), left_);
          add_product(right_operand(problem_).at(offsets.y + within.y).slice(columns, depth), sums);
        }
      }
    }

    void add_product(const Operand& y, Matrix<Sum> sums) const {
      Encoding::with_type(y.dtype, [&]<class Stored>(Stored) {
        using One = StreamingProduct<Encoding, Stored, 1>;
        using Several = StreamingProduct<Encoding, Stored, kMostThinRows>;
        if (job_.rows_ == 1) return (job_.is_along_ ? One::along : One::across)(left_, y, sums);
        (job_.is_along_ ? Several::along : Several::across)(left_, y, sums);
      });
    }

    const ThinProduct& job_;
    const MatmulProblem& problem_;
    ResultWriter<Sum> writer_;
    Matrix<Word> left_;
    Matrix<Sum> sums_;
    Matrix<Sum> recent_;
  };

  MatmulProblem problem_;
  const Threads& threads_;
  int64_t rows_;  // m, or more that are zero.
  bool is_along_;
  int64_t width_;
  int64_t column_blocks_;
  DepthBlocks blocks_;
  Splits<Sum> splits_;
  int64_t pieces_;
  int64_t pieces_per_task_;
  Team<Worker> team_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
