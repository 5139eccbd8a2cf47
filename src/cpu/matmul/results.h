// From sums to the result: scales, conversion, and the adding up of a sum that several tasks shared.
#pragma once

#include "backend/matmul_problem.h"
#include "cpu/gemm/matrix.h"
#include "cpu/matmul/operand.h"
#include "cpu/matmul/shapes.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/integers.h"
#include "cpu/simd/partial.h"
#include "cpu/threads.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Sum>
class ResultWriter {
  static constexpr bool kIsInteger = std::is_integral_v<Sum>;
  static constexpr int64_t kWidth = kLanes<Sum>;

 public:
  using Real = std::conditional_t<kIsInteger, float, Sum>;

  // `factors` has room for the most columns that are selected at once, in whole vectors.
  ResultWriter(const MatmulProblem& problem, Real* factors)
      : problem_(problem), factors_(factors), element_size_(size_of(problem.out_dtype)) {}

  // Whether the sums are the result as they are, so that a microkernel may store them there.
  bool is_plain() const {
    const bool has_type = kIsInteger ? problem_.out_dtype == DType::kI32 : element_size_ == sizeof(Sum);
    return has_type && problem_.n.stride.out == 1 && problem_.scale == 1 &&
           !scales_by(problem_, ScaledAxis::kM) && !scales_by(problem_, ScaledAxis::kN);
  }

  Matrix<Sum> plain_result(int64_t item_offset) const {
    return {static_cast<Sum*>(problem_.out) + item_offset, problem_.m.stride.out};
  }

  void select(Range columns) {
    first_column_ = columns.begin;
    if (!scales_by(problem_, ScaledAxis::kN)) return;
    for (int64_t column = columns.begin; column < columns.begin + round_up(columns.size(), kWidth);
         ++column) {
      factors_[column - columns.begin] =
          column < columns.end ? static_cast<Real>(problem_.scales.real(column)) : 0;
    }
  }

  // Part of the result, in the form that a BlockFetcher takes.
  Operand block(int64_t item_offset, Range rows, Range columns) const {
    const Operand whole{static_cast<const char*>(problem_.out),
                        problem_.out_dtype,
                        element_size_,
                        problem_.m.size,
                        problem_.n.size,
                        problem_.m.stride.out,
                        problem_.n.stride.out};
    return whole.at(item_offset).slice(rows, columns);
  }

  // The columns are among those selected, and start a whole number of vectors into them.
  [[gnu::noinline]] void write(Matrix<Sum> sums, int64_t item_offset, Range rows, Range columns) const {
    const int64_t offset = item_offset + columns.begin * problem_.n.stride.out;
    const Real* factors = factors_ + (columns.begin - first_column_);
    with_result_type([&]<class Stored>(Stored) {
      write_as(sums, static_cast<Stored*>(problem_.out) + offset, rows, columns.size(), factors);
    });
  }

 private:
  template <class Body>
  SEQKERN_HOST_INLINE void with_result_type(Body body) const {
    if constexpr (kIsInteger) {
      if (problem_.out_dtype == DType::kI32) return body(uint32_t{});
      if (problem_.out_dtype == DType::kI8) return body(int8_t{});
      if (problem_.out_dtype == DType::kU8) return body(uint8_t{});
    }
    if constexpr (std::is_same_v<Real, double>) {
      body(double{});
    } else {
      with_stored_type<Real>(problem_.out_dtype, body);
    }
  }

  template <class Stored>
  SEQKERN_HOST_INLINE static void store_result(Stored* target, Vec<Sum> sums, Vec<Real> factors) {
    if constexpr (std::is_same_v<Stored, uint32_t>) {
      store(target, sums);
    } else if constexpr (!kIsInteger) {
      store_rounded(target, sums * factors);
    } else {
      store_rounded(target, __builtin_convertvector(bits_as<I32>(sums), F32) * factors);
    }
  }

  template <class Stored>
  SEQKERN_HOST_INLINE static void store_rounded(Stored* target, Vec<Real> values) {
    if constexpr (sizeof(Stored) == 1) {
      store_saturated(target, values);
#ifdef SEQKERN_SIMD_BF16
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), bits_as<__m256i>(_mm512_cvtneps_pbh(values)));
#elif defined(SEQKERN_SIMD_AVX2)
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      // Two shuffles take the upper halves, where store_as needs five instructions.
      const __m256i halves = _mm256_shuffle_epi8(bits_as<__m256i>(round_to_bfloat16(values)),
                                                 _mm256_set1_epi64x(0x0f0e0b0a07060302));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                       _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0b1000)));
#endif
    } else {
      store_as(target, values);
    }
  }

  template <class Stored>
  SEQKERN_HOST_INLINE void write_as(Matrix<Sum> sums, Stored* item, Range rows, int64_t count,
                                    const Real* factors) const {
    const int64_t row_stride = problem_.m.stride.out;
    const int64_t stride = problem_.n.stride.out;
    const bool by_rows = scales_by(problem_, ScaledAxis::kM);
    const bool by_columns = scales_by(problem_, ScaledAxis::kN);
    Stored* target = item + rows.begin * row_stride;
    if (stride == 1 && row_stride == count && sums.pitch == count && !by_rows && !by_columns) {
      count *= rows.size();
      rows.end = rows.begin + 1;
    }
    const int64_t whole = stride == 1 ? round_down(count, kWidth) : 0;
    Vec<Real> factor = splat(static_cast<Real>(problem_.scale));
    const Sum* source = sums.data;
    for (int64_t row = rows.begin; row < rows.end; ++row, target += row_stride, source += sums.pitch) {
      if (by_rows) factor = splat(static_cast<Real>(problem_.scales.real(row)));
      int64_t index = 0;
      if (by_columns) {
        for (; index < whole; index += kWidth)
          store_result(target + index, load(source + index), load(factors + index));
      }
#ifdef SEQKERN_SIMD_BF16
      if constexpr (std::is_same_v<Stored, BFloat16> && !kIsInteger) {  // One instruction rounds two vectors.
        for (; index + 2 * kWidth <= whole; index += 2 * kWidth) {
          const U32 pairs =
              pair_neighbours(load(source + index) * factor, load(source + index + kWidth) * factor);
          store(&target[index].bits, bits_as<Vec<uint16_t>>(pairs));
        }
      }
#endif
      for (; index < whole; index += kWidth) store_result(target + index, load(source + index), factor);
      for (; index < count; index += kWidth) {
        Staged<Stored> staged;
        store_result(staged, load(source + index), by_columns ? load(factors + index) : factor);
        write_partial(staged, lesser(count - index, kWidth), target + index * stride, stride);
      }
    }
  }

  const MatmulProblem& problem_;
  Real* factors_;
  int64_t element_size_;
  int64_t first_column_ = 0;
};

// A small result with a long sum has too few blocks for all threads, so that its depth is split too. The
// splits follow from the shape alone and are added in order, which gives the same bits on any number of
// threads.
template <class Sum>
class Splits {
  static constexpr int64_t kRows = 16;
  static constexpr int64_t kColumns = 256;

 public:
  // `rows` is m, or more where a microkernel writes beyond it.
  Splits(const MatmulProblem& problem, int64_t count, int64_t rows, WorkspaceCarver& carver)
      : count_(count), items_(problem.batches.count()), rows_(rows) {
    if (count > 1)
      parts_ = take_dense<Sum>(carver, count * items_ * rows, round_up(problem.n.size, kLanes<Sum>));
  }

  int64_t count() const { return count_; }
  Range share(int64_t split, int64_t blocks) const {
    return {split * blocks / count_, (split + 1) * blocks / count_};
  }

  // Where a split leaves its sums, if there are several.
  Matrix<Sum> part(int64_t split, int64_t item) const { return parts_.from((split * items_ + item) * rows_); }

  void add_up(const MatmulProblem& problem, const Threads& threads) const {
    if (count_ == 1) return;
    const int64_t row_blocks = ceil_div(problem.m.size, kRows);
    const int64_t column_blocks = ceil_div(problem.n.size, kColumns);
    const int64_t tasks = items_ * row_blocks * column_blocks;
    // Each sum comes from another core's cache, which takes as long as many multiplications.
    const auto operations = static_cast<double>(16 * count_ * items_ * problem.m.size * parts_.pitch);
    threads.run(threads.workers_for(tasks, operations), tasks, [&](int /*worker*/, TaskQueue& queue) {
      for (int64_t task = 0; queue.pop(task);) {
        const int64_t row = task / column_blocks % row_blocks * kRows;
        const int64_t column = task % column_blocks * kColumns;
        add_block(problem, task / column_blocks / row_blocks, {row, lesser(row + kRows, problem.m.size)},
                  {column, lesser(column + kColumns, problem.n.size)});
      }
    });
  }

 private:
  void add_block(const MatmulProblem& problem, int64_t item, Range rows, Range columns) const {
    const Matrix<Sum> total = part(0, item);
    for (int64_t split = 1; split < count_; ++split) {
      const Matrix<Sum> other = part(split, item);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for (int64_t column = columns.begin; column < columns.end; column += kLanes<Sum>) {
          store(&total(row, column), load(&total(row, column)) + load(&other(row, column)));
        }
      }
    }
    typename ResultWriter<Sum>::Real factors[kColumns];
    ResultWriter<Sum> writer(problem, factors);
    writer.select(columns);
    writer.write(total.from(rows.begin, columns.begin), problem.batches.offsets(item).out, rows, columns);
  }

  int64_t count_;
  int64_t items_;
  int64_t rows_;
  Matrix<Sum> parts_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
