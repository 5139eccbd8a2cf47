// Compiled once for each instruction set.
#include "cpu/ctc/frame_scan.h"

#include "cpu/ctc/frames.h"
#include "cpu/isa.h"
#include "cpu/simd/compress.h"
#include "cpu/simd/math.h"
#include "cpu/simd/shuffle.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

// Meanwhile it fetches `later`, a frame that may lie a whole batch further on.
template <class Real, class Stored>
double sum_of_exponentials(const Real* row, int64_t padded, Real top, const Stored* later, int64_t stride) {
  // Sums in Real end after this many terms, which bounds their rounding error.
  constexpr int64_t kRun = 64 * kLanes<Real>;
  double total = 0;
  for (int64_t first = 0; first < padded; first += kRun) {
    Vec<Real> sums[2] = {};
    for (int64_t pair = first; pair < lesser(first + kRun, padded); pair += 2 * kLanes<Real>) {
      unroll<2>([&](int half) {
        const int64_t index = pair + half * kLanes<Real>;
        __builtin_prefetch(later + index * stride);
        sums[half] += exp2((load(row + index) - top) * kLog2E<Real>);
      });
    }
    total += sum_of_lanes(sums[0] + sums[1]);
  }
  return total;
}

template <class Real>
void copy_frame(const Backend& /*backend*/, const FrameCopyProblem& problem, std::byte* workspace) {
  const CtcInputs& inputs = *problem.inputs;
  const ConstFramesView& logits = inputs.logits;
  const int64_t padded = round_up(inputs.classes, kScannedTogether);
  auto* row = reinterpret_cast<Real*>(workspace);
  with_frame<Real>(logits, problem.frame, problem.item, [&](const auto* source) {
    read_elements(source, logits.class_stride, inputs.classes, row, 0);
    for (int64_t index = inputs.classes; index < padded; ++index) row[index] = -kInfinity<Real>;
    const Real blank = row[inputs.blank];
    row[inputs.blank] = -kInfinity<Real>;

    Vec<Real> even = splat(-kInfinity<Real>), odd = even;
    BitsOf<Vec<Real>> has_nan{};
    for (int64_t index = 0; index < padded; index += 2 * kLanes<Real>) {
      const Vec<Real> first = load(row + index), second = load(row + index + kLanes<Real>);
      even = max(even, first);
      odd = max(odd, second);
      has_nan |= is_nan(first) | is_nan(second);
    }
    const Real best_label = any(has_nan) ? kNotANumber<Real> : max_of_lanes(max(even, odd));
    *problem.summary = {blank, best_label, 0};
    if (!problem.wants_sum) return;
    const Real top = max(blank, best_label);
    // The search of one frame is often over before memory could answer.
    const auto* later = problem.frame + 2 < inputs.frames ? source + 2 * logits.frame_stride : source;
    problem.summary->sum = __builtin_exp(double{blank} - top) +
                           sum_of_exponentials(row, padded, top, later, logits.class_stride == 1 ? 1 : 0);
  });
}

template <class Real>
void list_labels(const Backend& /*backend*/, const FrameListProblem& problem, std::byte* workspace) {
  const auto* row = reinterpret_cast<const Real*>(workspace);
  const Vec<Real> least = splat(static_cast<Real>(problem.least));
  int32_t* labels = problem.labels;
  int64_t count = 0;
  for (int64_t first = 0, classes = problem.inputs->classes; first < classes; first += kLanes<Real>)
    count += list_lanes_from(load(row + first), least, static_cast<int32_t>(first), labels + count);
  *problem.count = count;
}

}  // namespace

template <>
Kernel<FrameCopyProblem> select(const FrameCopyProblem& problem, const Threads& /*threads*/) {
  const bool is_f64 = problem.inputs->logits.dtype == DType::kF64;
  const size_t bytes = round_up(problem.inputs->classes, kScannedTogether) * (is_f64 ? 8 : 4);
  return {SEQKERN_ISA_NAME "_ctc_beam_search", bytes, is_f64 ? copy_frame<double> : copy_frame<float>};
}

template <>
Kernel<FrameListProblem> select(const FrameListProblem& problem, const Threads& /*threads*/) {
  const bool is_f64 = problem.inputs->logits.dtype == DType::kF64;
  return {SEQKERN_ISA_NAME "_ctc_beam_search", 0, is_f64 ? list_labels<double> : list_labels<float>};
}

}  // namespace seqkern::cpu::SEQKERN_ISA
