// Batches of matrices that fit in the level 1 cache. Whatever the microkernels can take as it lies, they do.
#pragma once

#include "cpu/matmul/engines.h"
#include "cpu/matmul/results.h"
#include "cpu/matmul/shapes.h"
#include "cpu/matmul/team.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Encoding>
class SmallProducts {
  using Word = typename Encoding::Word;
  using Sum = typename Encoding::Sum;
  static constexpr int64_t kWidth = kLanes<Word>;

 public:
  SmallProducts(const MatmulProblem& given, const Threads& threads, WorkspaceCarver& carver)
      : problem_(for_tiles(given)),
        threads_(threads),
        shape_{problem_.m.size, round_up(problem_.n.size, kWidth),
               ceil_div(problem_.k.size, Encoding::kPack)},
        items_(problem_.batches.count()) {
    constexpr int64_t kOverhead = 1 << 10;  // Of an item, in multiplications.
    const int64_t cost = shape_.rows * shape_.columns * shape_.depth + kOverhead;
    const int workers = threads.workers_for(items_, static_cast<double>(items_) * static_cast<double>(cost));
    items_per_task_ = ceil_div(items_, int64_t{8} * workers);
    team_.reserve(*this, workers, ceil_div(items_, items_per_task_), carver);
  }

  void run() const { team_.run(*this, threads_); }

 private:
  class Worker {
   public:
    struct Scope {};

    Worker(const SmallProducts& job, WorkspaceCarver& carver)
        : job_(job),
          writer_(job.problem_, carver, job.shape_.columns),
          left_(take_dense<Word>(carver, round_up(job.shape_.rows, kWidth) + 1,
                                 round_up(job.shape_.depth, kWidth))),
          right_(take_dense<Word>(carver, left_.pitch + 1, job.shape_.columns)),
          sums_(take_dense<Sum>(carver, job.shape_.rows, job.shape_.columns)) {}

    void run(int64_t task) {
      const MatmulProblem& problem = job_.problem_;
      const Range items{task * job_.items_per_task_, lesser((task + 1) * job_.items_per_task_, job_.items_)};
      writer_.select({0, problem.n.size});
      const int64_t overrunning = may_overrun() ? greater(items.size() - kWidth, 0) : 0;
      multiply({items.begin, items.begin + overrunning}, true);
      multiply({items.begin + overrunning, items.end}, problem.n.size == job_.shape_.columns);
    }

   private:
    // How an operand reaches the microkernels.
    enum class Way { kInPlace, kConverted, kPacked };

    Way way_of_x(const Operand& x) const {
      if (Encoding::kPack > 1 || scales_by(job_.problem_, ScaledAxis::kK)) return Way::kPacked;
      if (Packer<Encoding>::is_encoded(x)) return Way::kInPlace;
      const bool is_dense = (x.depth_stride == 1 && x.line_stride == x.depth) ||
                            (x.line_stride == 1 && x.depth_stride == x.lines);
      return is_dense ? Way::kConverted : Way::kPacked;
    }

    static Way way_of_y(const Operand& y, bool takes_vectors) {
      if (Encoding::kPack > 1 || y.line_stride != 1) return Way::kPacked;
      if (Packer<Encoding>::is_encoded(y) && takes_vectors) return Way::kInPlace;
      return y.depth_stride == y.lines ? Way::kConverted : Way::kPacked;
    }

    // Whether rows that are shorter than a vector follow each other in y and in the result without gaps. Then
    // whole vectors can be read and written, as long as later rows of the same task lie under their ends.
    bool may_overrun() const {
      const MatmulProblem& problem = job_.problem_;
      const int64_t columns = problem.n.size;
      const MatmulOffsets& item = problem.batches.axes[0].stride;
      return columns < kWidth && problem.batches.rank == 1 && problem.k.stride.y == columns &&
             item.y == problem.k.size * columns && problem.m.stride.out == columns &&
             item.out == problem.m.size * columns;
    }

    [[gnu::noinline]] void multiply(Range items, bool takes_vectors) const {
      const MatmulProblem& problem = job_.problem_;
      const ProductShape& shape = job_.shape_;
      const Operand x = left_operand(problem);
      const Operand y = right_operand(problem);
      const Way x_way = way_of_x(x);
      const Way y_way = way_of_y(y, takes_vectors);
      const bool is_plain = writer_.is_plain() && takes_vectors;
      // Short rows overrun here too, which lets the writer take them as one.
      const Matrix<Sum> sums{sums_.data, y.lines < kWidth ? y.lines : sums_.pitch};
      Strided<Word> a{left_.data, x.line_stride, x.depth_stride};
      if (x_way == Way::kPacked) a = {left_.data, left_.pitch, 1};
      Matrix<Word> b{right_.data, y_way == Way::kPacked ? right_.pitch : y.depth_stride};
      const char* last_y = nullptr;
      for (int64_t item = items.begin; item < items.end; ++item) {
        const MatmulOffsets offsets = problem.batches.offsets(item);
        const Operand left = x.at(offsets.x);
        const Operand right = y.at(offsets.y);
        if (x_way == Way::kInPlace) a.data = Packer<Encoding>::words_of(left);
        if (x_way == Way::kConverted) Packer<Encoding>::convert_dense(left, left_.data);
        if (x_way == Way::kPacked) {
          Packer<Encoding>::pack_left(left, shape.depth, left_);
          scale_depth<Encoding>(problem, {0, x.depth}, x.lines, left_);
        }
        if (right.data != last_y) {
          if (y_way == Way::kInPlace) b.data = Packer<Encoding>::words_of(right);
          if (y_way == Way::kConverted) Packer<Encoding>::convert_dense(right, right_.data);
          if (y_way == Way::kPacked) Packer<Encoding>::pack_right(right, shape.depth, {right_});
          last_y = right.data;
        }
        multiply_any<Encoding>(a, b, is_plain ? writer_.plain_result(offsets.out) : sums, shape,
                               Update::kAssign);
        if (!is_plain) writer_.write(sums, offsets.out, {0, x.lines}, {0, y.lines});
      }
    }

    const SmallProducts& job_;
    ResultWriter<Sum> writer_;
    Matrix<Word> left_;
    Matrix<Word> right_;
    Matrix<Sum> sums_;
  };

  MatmulProblem problem_;
  const Threads& threads_;
  ProductShape shape_;
  int64_t items_;
  int64_t items_per_task_;
  Team<Worker> team_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
