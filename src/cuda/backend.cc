#include "cuda/backend.h"

#include <algorithm>
#include <cstdlib>
#include <type_traits>

#include "cuda/attention/backward_stages.h"
#include "cuda/attention/key_gaps.h"
#include "cuda/attention/lookup.h"
#include "cuda/attention/mask_tiles.h"
#include "cuda/attention/page_table.h"
#include "cuda/attention/select.h"
#include "cuda/attention/small_inputs.h"
#include "cuda/candidate.h"
#include "cuda/ctc/select.h"
#include "cuda/fill.h"
#include "cuda/longformer/select.h"
#include "cuda/loss/select.h"
#include "cuda/matmul/select.h"
#include "cuda/runtime.h"
#include "cuda/softmax/select.h"

namespace seqkern::cuda {
namespace {

CudaPath effective_path(const DeviceInfo& device, const CudaOptions& options) {
  if (options.max_path) return std::min(device.best_path(), *options.max_path);
  const char* name = std::getenv("SEQKERN_CUDA_PATH");
  return name && *name ? std::min(device.best_path(), parse_cuda_path(name)) : device.best_path();
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Queue& queue, CudaPath path) : queue_(queue), path_(path) {}

  const Queue& queue() const { return queue_; }
  CudaPath path() const { return path_; }

  Device device() const override { return {DeviceType::kCuda, queue_.device.index}; }
  size_t kernel_alignment() const override { return 16; }

  std::byte* allocate(size_t bytes) const override {
    return cuda::allocate(queue_.device.index, queue_.stream, bytes);
  }

  void release(std::byte* memory) const noexcept override {
    cuda::release(queue_.device.index, queue_.stream, memory);
  }

  bool read(void* destination, const void* source, size_t bytes) const override {
    const DeviceScope scope(queue_.device.index);
    cudaStreamCaptureStatus capture{};
    check(cudaStreamIsCapturing(queue_.stream, &capture), "asking about graph capture");
    if (capture != cudaStreamCaptureStatusNone) return false;
    copy(queue_.device.index, queue_.stream, destination, source, bytes);
    cuda_synchronize(queue_.device.index, queue_.stream);
    return true;
  }

  void fill(const Tensor& tensor, float value) const override {
    const DeviceScope scope(queue_.device.index);
    cuda::fill(queue_, tensor, value);
  }

  Kernel<AttentionProblem> select(const AttentionProblem& problem) const override {
    if (const auto both = select_by_length(*this, problem)) return *both;
    return select_kernel(problem, queue_.device, path_);
  }

  Kernel<AttentionBackwardProblem> select(const AttentionBackwardProblem& problem) const override {
    return select_kernel(problem, queue_.device, path_);
  }

  Kernel<MergeAttentionProblem> select(const MergeAttentionProblem& problem) const override {
    return select_kernel(problem);
  }

  Kernel<LongformerProblem> select(const LongformerProblem& problem) const override {
    return select_kernel(problem, queue_.device, path_);
  }

  Kernel<LongformerBackwardProblem> select(const LongformerBackwardProblem& problem) const override {
    return select_kernel(problem, queue_.device, path_);
  }

  Kernel<CtcLossProblem> select(const CtcLossProblem& problem) const override {
    return select_kernel(problem);
  }

  Kernel<CtcAlignProblem> select(const CtcAlignProblem& problem) const override {
    return select_kernel(problem);
  }

  Kernel<CtcDecodeProblem> select(const CtcDecodeProblem& problem) const override {
    return select_kernel(problem);
  }

  bool shifts_results(const MatmulProblem& problem) const override {
    return cuda::shifts_results(problem, queue_.device, path_);
  }

  Kernel<MatmulProblem> select(const MatmulProblem& problem) const override {
    return select_kernel(problem, queue_.device, path_);
  }

  Kernel<MatmulPartsProblem> select(const MatmulPartsProblem& problem) const override {
    return select_kernel(problem);
  }
  Kernel<MatmulFlipProblem> select(const MatmulFlipProblem& problem) const override {
    return select_kernel(problem);
  }

  Kernel<LossWeightsProblem> select(const LossWeightsProblem& problem) const override {
    return select_kernel(problem);
  }

  Kernel<LossRowsProblem> select(const LossRowsProblem& problem) const override {
    return select_kernel(problem, path_);
  }

  Kernel<RowCopyProblem> select(const RowCopyProblem& problem) const override {
    return select_kernel(problem);
  }

  Candidate<FusedLossProblem> offer(const FusedLossProblem& problem) const override {
    return offer_kernel(problem, queue_.device, path_);
  }

  Kernel<SoftmaxProblem> select(const SoftmaxProblem& problem) const override {
    return select_kernel(problem, queue_.device, path_);
  }

  Kernel<SoftmaxBackwardProblem> select(const SoftmaxBackwardProblem& problem) const override {
    return select_kernel(problem, queue_.device, path_);
  }

 private:
  Queue queue_;
  CudaPath path_;
};

// Points `inputs` at what it sends or finds, and returns the rest of the workspace.
std::byte* prepare_attention(const Queue& queue, AttentionInputs& inputs, Lookup lookup,
                             std::byte* workspace) {
  const AttentionInputs given = inputs;
  narrow_pages(queue, inputs, workspace);
  workspace += narrow_pages_size(given);
  send_small_inputs(queue, inputs, workspace);
  workspace += small_inputs_size(given);
  if (lookup == Lookup::kTilesAndKeyGaps) look_through_mask(queue, inputs, workspace);
  workspace += mask_tiles_size(given);
  if (lookup != Lookup::kNothing) find_spoiled_keys(queue, inputs, workspace);
  return workspace + spoiled_keys_size(given);
}

}  // namespace

void run_forward_on_device(const Backend& backend, Launcher<AttentionProblem> launcher, Lookup lookup,
                           const AttentionProblem& problem, std::byte* workspace) {
  const Queue& queue = static_cast<const CudaBackend&>(backend).queue();
  const DeviceScope scope(queue.device.index);
  AttentionProblem on_device = problem;
  workspace = prepare_attention(queue, on_device, lookup, workspace);
  launcher(queue, on_device, workspace);
}

void run_backward_on_device(const Backend& backend, Launcher<AttentionBackwardProblem> launcher,
                            BiasGradient bias_gradient, const AttentionBackwardProblem& problem,
                            std::byte* workspace) {
  const auto& own = static_cast<const CudaBackend&>(backend);
  const DeviceScope scope(own.queue().device.index);
  AttentionBackwardProblem on_device = problem;
  workspace = prepare_attention(own.queue(), on_device, Lookup::kTilesAndKeyGaps, workspace);
  BackwardStages(on_device, workspace).launch(own.queue(), own.path(), launcher, bias_gradient);
}

template <class Problem>
void run_on_device(const Backend& backend, Launcher<Problem> launcher, const Problem& problem,
                   std::byte* workspace) {
  if constexpr (std::is_same_v<Problem, AttentionProblem>) {
    run_forward_on_device(backend, launcher, Lookup::kTilesAndKeyGaps, problem, workspace);
  } else {
    const Queue& queue = static_cast<const CudaBackend&>(backend).queue();
    const DeviceScope scope(queue.device.index);
    launcher(queue, problem, workspace);
  }
}

template void run_on_device(const Backend&, Launcher<AttentionProblem>, const AttentionProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<MergeAttentionProblem>, const MergeAttentionProblem&,
                            std::byte*);
template void run_on_device(const Backend&, Launcher<LongformerProblem>, const LongformerProblem&,
                            std::byte*);
template void run_on_device(const Backend&, Launcher<LongformerBackwardProblem>,
                            const LongformerBackwardProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<CtcLossProblem>, const CtcLossProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<CtcAlignProblem>, const CtcAlignProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<CtcDecodeProblem>, const CtcDecodeProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<MatmulProblem>, const MatmulProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<MatmulPartsProblem>, const MatmulPartsProblem&,
                            std::byte*);
template void run_on_device(const Backend&, Launcher<MatmulFlipProblem>, const MatmulFlipProblem&,
                            std::byte*);
template void run_on_device(const Backend&, Launcher<LossWeightsProblem>, const LossWeightsProblem&,
                            std::byte*);
template void run_on_device(const Backend&, Launcher<LossRowsProblem>, const LossRowsProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<RowCopyProblem>, const RowCopyProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<FusedLossProblem>, const FusedLossProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<SoftmaxProblem>, const SoftmaxProblem&, std::byte*);
template void run_on_device(const Backend&, Launcher<SoftmaxBackwardProblem>, const SoftmaxBackwardProblem&,
                            std::byte*);

std::shared_ptr<const Backend> make_backend(int device, CudaStream stream, const CudaOptions& options) {
  const DeviceInfo& info = device_info(device);
  return std::make_shared<CudaBackend>(Queue{info, stream}, effective_path(info, options));
}

}  // namespace seqkern::cuda
