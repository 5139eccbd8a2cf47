#include "cpu/backend.h"

#include <cstring>

#include "backend/attention/by_length.h"
#include "core/views.h"
#include "cpu/attention/decoding_rule.h"
#include "cpu/ctc/frame_scan.h"
#include "cpu/isa.h"
#include "cpu/matmul/parts.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace seqkern::cpu {
namespace {

template <class Stored>
void fill_as(const Tensor& tensor, Stored value) {
  const HeadsView view = heads_view(tensor);
  const auto size = [&](int axis) { return axis < tensor.rank() ? tensor.size(axis) : 1; };
  for (int64_t item = 0; item < size(0); ++item) {
    for (int64_t head = 0; head < size(1); ++head) {
      for (int64_t token = 0; token < size(2); ++token) {
        auto* row = static_cast<Stored*>(view.at(item, head, token));
        for (int64_t channel = 0; channel < size(3); ++channel) row[channel * view.channel_stride] = value;
      }
    }
  }
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuOptions& options) : isa_(effective_cpu_isa(options)), threads_(options) {}

  const Threads& threads() const { return threads_; }

  Device device() const override { return {}; }
  size_t kernel_alignment() const override { return 1; }

  std::byte* allocate(size_t bytes) const override { return acquire_scratch(bytes); }
  void release(std::byte* memory) const noexcept override { release_scratch(memory); }

  bool read(void* destination, const void* source, size_t bytes) const override {
    std::memcpy(destination, source, bytes);
    return true;
  }

  void fill(const Tensor& tensor, float value) const override {
    switch (tensor.dtype) {
      case DType::kF16: return fill_as(tensor, Float16(value));
      case DType::kBF16: return fill_as(tensor, BFloat16(value));
      case DType::kF32: return fill_as(tensor, value);
      default: return fill_as(tensor, double{value});
    }
  }

  Kernel<AttentionProblem> select(const AttentionProblem& problem) const override {
    return select_by_length(problem);
  }
  Kernel<AttentionBackwardProblem> select(const AttentionBackwardProblem& problem) const override {
    return select_by_length(problem);
  }
  Kernel<MergeAttentionProblem> select(const MergeAttentionProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<LongformerProblem> select(const LongformerProblem& problem) const override {
    return select_by_products(problem);
  }
  Kernel<LongformerBackwardProblem> select(const LongformerBackwardProblem& problem) const override {
    return select_by_products(problem);
  }
  Kernel<SoftmaxProblem> select(const SoftmaxProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<SoftmaxBackwardProblem> select(const SoftmaxBackwardProblem& problem) const override {
    return select_by_vectors(problem);
  }
  bool shifts_results(const MatmulProblem& /*problem*/) const override { return true; }
  Kernel<MatmulProblem> select(const MatmulProblem& problem) const override {
    return select_by_products(problem);
  }
  Kernel<MatmulPartsProblem> select(const MatmulPartsProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<MatmulFlipProblem> select(const MatmulFlipProblem& problem) const override {
    return select_kernel(problem);
  }
  Kernel<LossWeightsProblem> select(const LossWeightsProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<LossRowsProblem> select(const LossRowsProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<RowCopyProblem> select(const RowCopyProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<CtcLossProblem> select(const CtcLossProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<CtcAlignProblem> select(const CtcAlignProblem& problem) const override {
    return select_by_vectors(problem);
  }
  Kernel<CtcDecodeProblem> select(const CtcDecodeProblem& problem) const override {
    return select_by_vectors(problem);
  }

  FrameScan select_frame_scan(const CtcInputs& inputs) const {
    return {select_by_vectors(FrameCopyProblem{&inputs}), select_by_vectors(FrameListProblem{&inputs})};
  }

 private:
  template <class Problem>
  Kernel<Problem> select_by_length(const Problem& problem) const {
    using Parts = ByLength<decoded_lengths>;
    return Parts::may_need_both(problem) ? Parts::kernel(*this, problem) : select_by_products(problem);
  }

  // For operators that gain nothing from the bf16 and int8 products above AVX-512.
  template <class Problem>
  Kernel<Problem> select_by_vectors(const Problem& problem) const {
#if defined(__x86_64__)
    if (isa_ >= CpuIsa::kAvx512) return avx512::select(problem, threads_);
    if (isa_ == CpuIsa::kAvx2) return avx2::select(problem, threads_);
#elif defined(__aarch64__)
    if (isa_ == CpuIsa::kNeon) return neon::select(problem, threads_);
#endif
    return generic::select(problem, threads_);
  }

  template <class Problem>
  Kernel<Problem> select_by_products(const Problem& problem) const {
#ifdef __x86_64__
    if (isa_ == CpuIsa::kAmx) return amx::select(problem, threads_);
    if (isa_ == CpuIsa::kAvx512Bf16) return avx512_bf16::select(problem, threads_);
#endif
    return select_by_vectors(problem);
  }

  CpuIsa isa_;
  Threads threads_;
};

}  // namespace

std::shared_ptr<const Backend> make_backend(const CpuOptions& options) {
  return std::make_shared<CpuBackend>(options);
}

FrameScan select_frame_scan(const Backend& backend, const CtcInputs& inputs) {
  return static_cast<const CpuBackend&>(backend).select_frame_scan(inputs);
}

const Threads& threads_of(const Backend& backend) {
  return static_cast<const CpuBackend&>(backend).threads();
}

}  // namespace seqkern::cpu
