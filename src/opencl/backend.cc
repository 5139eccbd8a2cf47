#include "opencl/backend.h"

#include <list>
#include <mutex>

#include "opencl/addresses.h"
#include "opencl/attention/select.h"
#include "opencl/ctc/select.h"
#include "opencl/fill.h"
#include "opencl/longformer/select.h"
#include "opencl/loss/select.h"
#include "opencl/matmul/select.h"
#include "opencl/queue.h"
#include "opencl/softmax/select.h"

namespace seqkern::opencl {
namespace {

// Making a buffer can take longer than a kernel, and freeing one can wait for the device, so the last
// workspace is kept for the next call. The queue's order makes that safe.
class Workspaces {
 public:
  std::byte* take(OpenClQueue queue, size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (!spare_.empty() && spare_.front().size() >= bytes) {
      in_use_.splice(in_use_.begin(), spare_);
    } else {
      spare_.clear();
      in_use_.emplace_front(queue, bytes);
    }
    return static_cast<std::byte*>(in_use_.front().data());
  }

  void give_back(std::byte* memory) noexcept {
    const std::lock_guard lock(mutex_);
    auto buffer = in_use_.begin();
    while (buffer->data() != memory) ++buffer;
    spare_.clear();
    spare_.splice(spare_.begin(), in_use_, buffer);
    if (spare_.front().size() > kMostKept) spare_.clear();
  }

 private:
  static constexpr size_t kMostKept = size_t{256} << 20;

  std::mutex mutex_;
  std::list<OpenClBuffer> in_use_;
  std::list<OpenClBuffer> spare_;  // At most one.
};

class OpenClBackend final : public Backend {
 public:
  OpenClBackend(OpenClQueue queue, const OpenClOptions& options) : queue_(queue, options) {}

  const Queue& queue() const { return queue_; }

  Device device() const override { return {DeviceType::kOpenCl, queue_.device().index}; }
  size_t kernel_alignment() const override { return kKernelAlignment; }
  bool holds(const void* data, const Layout& layout) const override { return queue_.holds(data, layout); }

  std::byte* allocate(size_t bytes) const override { return workspaces_.take(queue_.handle(), bytes); }
  void release(std::byte* memory) const noexcept override { workspaces_.give_back(memory); }

  bool read(void* destination, const void* source, size_t bytes) const override {
    queue_.read(destination, source, bytes);
    return true;
  }

  void fill(const Tensor& tensor, float value) const override { opencl::fill(queue_, tensor, value); }

  Kernel<AttentionProblem> select(const AttentionProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<AttentionBackwardProblem> select(const AttentionBackwardProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<MergeAttentionProblem> select(const MergeAttentionProblem& problem) const override {
    return select_kernel(problem);
  }

  Kernel<LongformerProblem> select(const LongformerProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<LongformerBackwardProblem> select(const LongformerBackwardProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<CtcLossProblem> select(const CtcLossProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<CtcAlignProblem> select(const CtcAlignProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<CtcDecodeProblem> select(const CtcDecodeProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<MatmulProblem> select(const MatmulProblem& problem) const override {
    return select_kernel(problem, queue_.device());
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
    return select_kernel(problem);
  }

  Kernel<RowCopyProblem> select(const RowCopyProblem& problem) const override {
    return select_kernel(problem);
  }

  Kernel<SoftmaxProblem> select(const SoftmaxProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

  Kernel<SoftmaxBackwardProblem> select(const SoftmaxBackwardProblem& problem) const override {
    return select_kernel(problem, queue_.device());
  }

 private:
  Queue queue_;
  mutable Workspaces workspaces_;
};

}  // namespace

const Queue& queue_of(const Backend& backend) { return static_cast<const OpenClBackend&>(backend).queue(); }

std::shared_ptr<const Backend> make_backend(OpenClQueue queue, const OpenClOptions& options) {
  return std::make_shared<OpenClBackend>(queue, options);
}

}  // namespace seqkern::opencl
