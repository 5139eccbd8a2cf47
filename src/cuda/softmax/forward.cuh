#pragma once

#include "cuda/softmax/dropout.cuh"
#include "cuda/softmax/post_ops.cuh"
#include "cuda/softmax/totals.cuh"

namespace seqkern::cuda::softmax {

// 2^(factor * x + term) for the elements of a vector, in one instruction less than from their differences to
// the peak, and two if it is scaled. A term is rounded, but under 1024 by too little to show in 16 bits.
template <class F>
struct QuickPowers {
  using Real = typename F::Real;

  Real factor;
  Real terms[F::kRows];
  bool is_accurate = true;

  // Of the differences to the rows' peaks, plus offset_of(row).
  template <class OffsetOf>
  __device__ __forceinline__ QuickPowers(LogitScale<Real> scale, const Summary<Real> (&rows)[F::kRows],
                                         OffsetOf offset_of)
      : factor(scale.sign * scale.slope()) {
    for (int i = 0; i < F::kRows; ++i) {
      terms[i] = fma(-rows[i].peak, scale.slope(), offset_of(i));
      is_accurate &= fabs(terms[i]) < 1024;
    }
  }

  __device__ __forceinline__ typename F::Values of(typename F::Values x) const {
    for (int i = 0; i < F::kWidth; ++i) x[i] = fast_exp2(fma(x[i], factor, terms[i % F::kRows]));
    return x;
  }
};

// Of sign * x, for each element of the thread's vectors. NaN is ignored here, and shows in the sum.
template <class F>
__device__ __forceinline__ typename F::Values peaks_of(const Share<F>& share, const Staged<F>& x,
                                                       typename F::Real sign) {
  auto peaks = F::filled(-INFINITY);
  const auto raise = [&](int step, unsigned live) {
    const auto values = x[step];
    for (int i = 0; i < F::kWidth; ++i)
      peaks[i] = live >> i & 1 ? fmax(peaks[i], values[i] * sign) : peaks[i];
  };
  if constexpr (F::kHasHalves) {
    using Half = typename F::Half;
    const uint32_t signs = sign < 0 ? 0x80008000 : 0;
    Vector<uint32_t, 4> pairs;
    for (int i = 0; i < 4; ++i) pairs[i] = pack<Half>(-INFINITY, -INFINITY);
    const Steps whole = share.whole_steps();
    whole.for_each([&](int step) {
      const auto next = *reinterpret_cast<const Vector<uint32_t, 4>*>(x.slot(step));
      for (int i = 0; i < 4; ++i) pairs[i] = larger_halves<Half>(pairs[i], next[i] ^ signs);
    });
    if constexpr (!F::kAcross) share.for_each_but(whole, [&](int step) { raise(step, share.live(step)); });
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<Half>(pairs[i]);
      peaks[2 * i] = fmax(peaks[2 * i], pair.x * fabs(sign));
      peaks[2 * i + 1] = fmax(peaks[2 * i + 1], pair.y * fabs(sign));
    }
  } else {
    share.for_each_live(raise);
  }
  return peaks;
}

template <class F, class Real>
__device__ __forceinline__ void summarise(const Share<F>& share, const Staged<F>& x, LogitScale<Real> scale,
                                          bool log, Summary<Real> (&rows)[F::kRows]) {
  const auto peaks = peaks_of(share, x, scale.sign);
  for (int i = 0; i < F::kWidth; ++i) rows[i % F::kRows].peak = fmax(rows[i % F::kRows].peak, peaks[i]);
  Real ones[F::kRows] = {};  // With `log`, the terms of the peak and its equals are counted apart.
  Real sums[F::kRows] = {};
  const auto add = [&](typename F::Values terms) {
    for (int i = F::kWidth - 1; i >= F::kRows; --i) terms[(i - 1) / 2] += terms[i];
    for (int i = 0; i < F::kRows; ++i) sums[i] += terms[i];
  };
  const auto add_exactly = [&](int step, unsigned live) {
    auto terms = x[step];
    for (int i = 0; i < F::kWidth; ++i)
      terms[i] = fast_exp2(scale.below(rows[i % F::kRows].peak, terms[i]) * scale.slope());
    terms = F::select(live, terms, 0);
    if (log) {
      for (int i = 0; i < F::kWidth; ++i) {
        const Real one = terms[i] == 1;
        ones[i % F::kRows] += one;
        terms[i] -= one;
      }
    }
    add(terms);
  };
  const QuickPowers<F> powers(scale, rows, [](int) { return Real{0}; });
  const Steps whole = share.whole_steps();
  if (F::kHasHalves && !log && powers.is_accurate) {
    whole.for_each([&](int step) { add(powers.of(x[step])); });
  } else {
    whole.for_each<F::kHasHalves ? 1 : 2>([&](int step) { add_exactly(step, F::kAll); });
  }
  if constexpr (!F::kAcross)
    share.for_each_but(whole, [&](int step) { add_exactly(step, share.live(step)); });
  for (int i = 0; i < F::kRows; ++i) rows[i].sum = sums[i] + (ones[i] - 1);
}

// Stores values(step) for every step, through dropout if that `drops` any. Whole vectors may take
// quick_values(step) instead, if those are `as_good`.
template <class F, class Values, class QuickValues>
__device__ __forceinline__ void write_results(const SoftmaxProblem& problem, const Share<F>& share,
                                              const Output<F>& output, bool drops, Values values,
                                              QuickValues quick_values, bool as_good) {
  const bool is_quick = as_good && output.is_packed() && !problem.mask;
  Steps quick = share.whole_steps(is_quick && !drops);
  quick.for_each([&](int step) { output.store_whole(step, quick_values(step)); });
  if (quick.end - quick.begin == share.steps) return;

  const Dropper<F> dropper(problem.dropout, share, drops);
  if (drops) {
    quick = share.whole_steps(is_quick && dropper.is_packed());
    quick.for_each<1>(
        [&](int step) { output.store_whole(step, dropper.drop_packed(step, quick_values(step))); });
  }
  const int64_t mask_start = problem.mask ? share.start(&SoftmaxOffsets::mask) : 0;
  share.for_each_but(quick, [&](int step) {
    const unsigned kept = share.live(step) & (drops ? dropper.kept(step) : F::kAll);
    if (problem.mask) {
      using Bytes = Vectors<float, F::kWidth>;
      Bytes::scatter(problem.mask, DType::kU8, share.offset(&SoftmaxOffsets::mask, mask_start, step),
                     share.stride().mask, share.stored(step), Bytes::select(kept, Bytes::filled(1), 0));
    }
    output.store(step, kept, values(step));
  });
}

template <class F>
__global__ void __launch_bounds__(kMaxThreads, F::kLeastBlocks)
    forward(const __grid_constant__ SoftmaxProblem problem, const __grid_constant__ Plan plan) {
  using Real = typename F::Real;
  if (problem.is_left_to_twin()) return;
  announce_start(plan);
  const bool has_post_ops = !F::kHasHalves && problem.post_op_count > 0;
  const Share<F> share(problem, plan);
  const Staged<F> x(share, plan.source, problem.source, problem.source_type, &SoftmaxOffsets::source,
                    has_post_ops);
  const Output<F> output(problem, share);
  const auto factors = factors_of<Real>(problem, plan, has_post_ops);
  const LogitScale<Real> scale(factors.logit);

  Totals<F, true> totals(plan, share, scale.slope());
  if (plan.phase == Phase::kFinish) totals.fetch();
  wait_for_staging();
  if (plan.phase != Phase::kFinish) {
    summarise(share, x, scale, problem.log, totals.of_row);
    totals.merge();
    if (plan.phase == Phase::kSummarise) return;
  }

  const Real gain = factors.before_post_ops;
  Real normaliser[F::kRows];
  for (int i = 0; i < F::kRows; ++i) {
    normaliser[i] = normaliser_of(totals.of_row[i].sum, gain, problem.log, problem.inf_as_zero);
  }
  const auto normalised = [&](int step) {
    auto values = x[step];
    for (int i = 0; i < F::kWidth; ++i) values[i] = scale.below(totals.of_row[i % F::kRows].peak, values[i]);
    if (problem.log) {
      for (int i = 0; i < F::kWidth; ++i)
        values[i] = fma(values[i], scale.size, normaliser[i % F::kRows]) * gain;
    } else {
      for (int i = 0; i < F::kWidth; ++i)
        values[i] = fast_exp2(values[i] * scale.slope()) * normaliser[i % F::kRows];
    }
    return values;
  };

  if (has_post_ops) {
    Steps{0, share.steps}.for_each<1>([&](int step) { x.widened(step) = normalised(step); });
    apply_post_ops(problem, share, x, output);
  }
  const auto exact = [&](int step) {
    if (!has_post_ops) return normalised(step);
    auto values = x.widened(step);
    for (int i = 0; i < F::kWidth; ++i) values[i] *= factors.after_post_ops;
    return values;
  };
  if constexpr (F::kHasHalves) {
    const QuickPowers<F> powers(scale, totals.of_row, [&](int i) { return __log2f(normaliser[i]); });
    const auto quick = [&](int step) { return problem.log ? normalised(step) : powers.of(x[step]); };
    write_results(problem, share, output, factors.drops, exact, quick, problem.log || powers.is_accurate);
  } else {
    write_results(problem, share, output, factors.drops, exact, exact, true);
  }
}

template <class Real>
__global__ void merge_forward_parts(const __grid_constant__ SoftmaxCommon problem,
                                    const __grid_constant__ Plan plan) {
  if (problem.is_left_to_twin()) return;
  merge_parts<Real, true>(plan, LogitScale<Real>(problem.logit_scale.fetch()).slope());
}

}  // namespace seqkern::cuda::softmax
