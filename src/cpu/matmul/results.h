// From sums to the result: scales, bias and conversion.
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

  // The memory that a writer needs, for the most columns that are selected at once.
  static constexpr int64_t room_for(int64_t columns) {
    return 2 * ((columns + kWidth - 1) / kWidth * kWidth);
  }

  ResultWriter(const MatmulProblem& problem, Real* memory)
      : problem_(problem),
        factors_(memory),
        element_size_(size_of(problem.out_dtype)),
        is_shifted_(problem.bias || problem.zero_points.out != 0 || problem.keeps_out) {}

  ResultWriter(const MatmulProblem& problem, WorkspaceCarver& carver, int64_t most_columns)
      : ResultWriter(problem, carver.take<Real>(room_for(most_columns))) {}

  // Whether the sums are the result as they are, so that a microkernel may store them there.
  bool is_plain() const {
    const bool has_type = kIsInteger ? problem_.out_dtype == DType::kI32 : element_size_ == sizeof(Sum);
    return has_type && problem_.n.stride.out == 1 && problem_.scale == 1 && !is_shifted_ &&
           !scales_by(problem_, ScaledAxis::kM) && !scales_by(problem_, ScaledAxis::kN);
  }

  Matrix<Sum> plain_result(int64_t item_offset) const {
    return {static_cast<Sum*>(problem_.out) + item_offset, problem_.m.stride.out};
  }

  void select(Range columns) {
    first_column_ = columns.begin;
    addends_ = factors_ + round_up(columns.size(), kWidth);
    if (problem_.scaled_axis != ScaledAxis::kN) return;
    if (problem_.scales) read_columns(problem_.scales, columns, factors_);
    if (problem_.bias) read_columns(problem_.bias, columns, addends_);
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
  void write(Matrix<Sum> sums, int64_t item_offset, Range rows, Range columns) const {
    if (is_shifted_) return write_block<true>(sums, item_offset, rows, columns);
    write_block<false>(sums, item_offset, rows, columns);
  }

 private:
  template <bool kIsShifted>
  [[gnu::noinline, gnu::flatten]] void write_block(Matrix<Sum> sums, int64_t item_offset, Range rows,
                                                   Range columns) const {
    const int64_t offset = item_offset + columns.begin * problem_.n.stride.out;
    with_result_type([&]<class Stored>(Stored) {
      write_as<kIsShifted>(sums, static_cast<Stored*>(problem_.out) + offset, rows, columns.size(),
                           columns.begin - first_column_);
    });
  }

  [[gnu::noinline]] static void read_columns(const VectorView& values, Range columns, Real* target) {
    const int64_t padded = round_up(columns.size(), kWidth);
    if (std::is_same_v<Real, double> || values.dtype == DType::kF64) {
      for (int64_t index = 0; index < padded; ++index)
        target[index] = index < columns.size() ? static_cast<Real>(values.real(columns.begin + index)) : 0;
      return;
    }
    with_stored_type<Real>(values.dtype, [&]<class Stored>(Stored) {
      read_elements(static_cast<const Stored*>(values.data) + columns.begin * values.stride, values.stride,
                    columns.size(), target, padded);
    });
  }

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

  SEQKERN_HOST_INLINE static Vec<Real> as_reals(Vec<Sum> sums) {
    if constexpr (kIsInteger) {
      return __builtin_convertvector(bits_as<I32>(sums), F32);
    } else {
      return sums;
    }
  }

  // Rounds first, as a tie would go the other way after an odd zero point. What is too large to be rounded
  // in this way saturates.
  SEQKERN_HOST_INLINE static F32 with_zero_point(F32 values, int32_t zero_point) {
    constexpr float kRounder = 0x1.8p23F;
    return ((is_nan(values) ? F32{} : values) + kRounder) - (kRounder - static_cast<float>(zero_point));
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

  template <bool kIsShifted, class Stored>
  SEQKERN_HOST_INLINE void write_as(Matrix<Sum> sums, Stored* item, Range rows, int64_t count,
                                    int64_t place) const {
    const Real* factors = factors_ + place;
    const Real* addends = addends_ + place;
    const bool adds_to_rows = kIsShifted && problem_.bias && problem_.scaled_axis == ScaledAxis::kM;
    const bool adds_to_columns = kIsShifted && problem_.bias && !adds_to_rows;
    constexpr bool kMayAdd = kIsShifted && std::is_same_v<Stored, Sum> && !kIsInteger;
    const bool adds_to_out =
        kMayAdd && problem_.keeps_out && *static_cast<const Sum*>(problem_.keeps_out) != 0;
    const int32_t zero_point = problem_.zero_points.out;
    const int64_t row_stride = problem_.m.stride.out;
    const int64_t stride = problem_.n.stride.out;
    const bool by_rows = scales_by(problem_, ScaledAxis::kM);
    const bool by_columns = scales_by(problem_, ScaledAxis::kN);
    Stored* target = item + rows.begin * row_stride;
    if (stride == 1 && row_stride == count && sums.pitch == count && !by_rows && !by_columns && !kIsShifted) {
      count *= rows.size();
      rows.end = rows.begin + 1;
    }
    const int64_t whole = stride == 1 ? round_down(count, kWidth) : 0;
    Vec<Real> factor = splat(static_cast<Real>(problem_.scale));
    Vec<Real> addend{};
    const Sum* source = sums.data;
    const auto value_at = [&](int64_t index, Vec<Real> scale) {
      const Vec<Real> scaled = as_reals(load(source + index)) * scale;
      return !kIsShifted ? scaled : scaled + (adds_to_columns ? load(addends + index) : addend);
    };
    const auto store_result = [&](Stored* to, int64_t index, Vec<Real> scale) {
      if constexpr (std::is_same_v<Stored, uint32_t>) {
        store(to, load(source + index) + static_cast<uint32_t>(kIsShifted ? zero_point : 0));
      } else if constexpr (kIsShifted && sizeof(Stored) == 1) {
        store_rounded(to, with_zero_point(value_at(index, scale), zero_point));
      } else if constexpr (kMayAdd) {
        store(to, adds_to_out ? value_at(index, scale) + load(to) : value_at(index, scale));
      } else {
        store_rounded(to, value_at(index, scale));
      }
    };
    for (int64_t row = rows.begin; row < rows.end; ++row, target += row_stride, source += sums.pitch) {
      if (by_rows) factor = splat(static_cast<Real>(problem_.scales.real(row)));
      if (adds_to_rows) addend = splat(static_cast<Real>(problem_.bias.real(row)));
      int64_t index = 0;
      if (by_columns) {
        for (; index < whole; index += kWidth) store_result(target + index, index, load(factors + index));
      }
#ifdef SEQKERN_SIMD_BF16
      if constexpr (std::is_same_v<Stored, BFloat16> && !kIsInteger) {  // One instruction rounds two vectors.
        for (; index + 2 * kWidth <= whole; index += 2 * kWidth) {
          const U32 pairs = pair_neighbours(value_at(index, factor), value_at(index + kWidth, factor));
          store(&target[index].bits, bits_as<Vec<uint16_t>>(pairs));
        }
      }
#endif
      for (; index < whole; index += kWidth) store_result(target + index, index, factor);
      for (; index < count; index += kWidth) {
        Staged<Stored> staged;
        if (adds_to_out) read_partial(target + index * stride, stride, lesser(count - index, kWidth), staged);
        store_result(staged, index, by_columns ? load(factors + index) : factor);
        write_partial(staged, lesser(count - index, kWidth), target + index * stride, stride);
      }
    }
  }

  const MatmulProblem& problem_;
  Real* factors_;
  Real* addends_ = nullptr;
  int64_t element_size_;
  bool is_shifted_;
  int64_t first_column_ = 0;
};

struct BlockWork {
  int64_t rows;
  int64_t columns;
  int64_t operations;  // For each result.
};

// Shares the result out among the threads, as calls of body(batch item, rows, columns).
template <class Body>
void for_each_block(const MatmulProblem& problem, const Threads& threads, BlockWork work, Body body) {
  const int64_t row_blocks = ceil_div(problem.m.size, work.rows);
  const int64_t column_blocks = ceil_div(problem.n.size, work.columns);
  const int64_t tasks = problem.batches.count() * row_blocks * column_blocks;
  const auto operations = static_cast<double>(work.operations * count_results(problem));
  threads.for_each(threads.workers_for(tasks, operations), tasks, [&](int /*worker*/, int64_t task) {
    const int64_t row = task / column_blocks % row_blocks * work.rows;
    const int64_t column = task % column_blocks * work.columns;
    body(task / column_blocks / row_blocks, Range{row, lesser(row + work.rows, problem.m.size)},
         Range{column, lesser(column + work.columns, problem.n.size)});
  });
}

}  // namespace seqkern::cpu::SEQKERN_ISA
