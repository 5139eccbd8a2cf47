// What the operators ask of a back end.
#pragma once

#include <cstddef>
#include <optional>

#include "backend/kernel.h"
#include "seqkern/tensor.h"

namespace seqkern {

// Only declared, so that a change to one operator does not recompile the others.
struct AttentionProblem;
struct AttentionBackwardProblem;
struct MergeAttentionProblem;
struct LongformerProblem;
struct LongformerBackwardProblem;
struct CtcLossProblem;
struct CtcAlignProblem;
struct CtcDecodeProblem;
struct SoftmaxProblem;
struct SoftmaxBackwardProblem;
struct MatmulProblem;
struct MatmulPartsProblem;
struct MatmulFlipProblem;
struct LossWeightsProblem;
struct LossRowsProblem;
struct RowCopyProblem;
struct FusedLossProblem;

class Backend {
 public:
  virtual ~Backend() = default;

  virtual Device device() const = 0;
  bool is_cpu() const { return device() == Device{}; }

  // The most alignment of an address, in bytes, that the choice of a kernel depends on.
  virtual size_t kernel_alignment() const = 0;

  // False if the back end can tell that some element of a tensor on its device is outside its memory.
  virtual bool holds(const void* /*data*/, const Layout& /*layout*/) const { return true; }

  // Workspaces for the one-call forms. Memory that is released stays valid for the work already queued.
  virtual std::byte* allocate(size_t bytes) const = 0;
  virtual void release(std::byte* memory) const noexcept = 0;

  // Copies from the device to the host, after the work already queued, and waits for that. False, with
  // nothing copied, while the work is being captured into a graph.
  virtual bool read(void* destination, const void* source, size_t bytes) const = 0;

  // Sets every element of a floating tensor of rank 4 or less that is not empty. Its `device` is not read.
  virtual void fill(const Tensor& tensor, float value) const = 0;

  // Whether a kernel can shift this product's results as it writes them: see is_shifted.
  virtual bool shifts_results(const MatmulProblem& /*problem*/) const { return false; }

  // Each throws BackendError for a problem that it cannot serve.
  virtual Kernel<AttentionProblem> select(const AttentionProblem&) const = 0;
  virtual Kernel<AttentionBackwardProblem> select(const AttentionBackwardProblem&) const = 0;
  virtual Kernel<MergeAttentionProblem> select(const MergeAttentionProblem&) const = 0;
  virtual Kernel<LongformerProblem> select(const LongformerProblem&) const = 0;
  virtual Kernel<LongformerBackwardProblem> select(const LongformerBackwardProblem&) const = 0;
  virtual Kernel<CtcLossProblem> select(const CtcLossProblem&) const = 0;
  virtual Kernel<CtcAlignProblem> select(const CtcAlignProblem&) const = 0;
  virtual Kernel<CtcDecodeProblem> select(const CtcDecodeProblem&) const = 0;
  virtual Kernel<SoftmaxProblem> select(const SoftmaxProblem&) const = 0;
  virtual Kernel<SoftmaxBackwardProblem> select(const SoftmaxBackwardProblem&) const = 0;
  virtual Kernel<MatmulProblem> select(const MatmulProblem&) const = 0;
  virtual Kernel<MatmulPartsProblem> select(const MatmulPartsProblem&) const = 0;
  virtual Kernel<MatmulFlipProblem> select(const MatmulFlipProblem&) const = 0;
  virtual Kernel<LossWeightsProblem> select(const LossWeightsProblem&) const = 0;
  virtual Kernel<LossRowsProblem> select(const LossRowsProblem&) const = 0;
  virtual Kernel<RowCopyProblem> select(const RowCopyProblem&) const = 0;

  // Empty where the product and the rows' losses are to be steps of their own.
  virtual std::optional<Kernel<FusedLossProblem>> offer(const FusedLossProblem& /*problem*/) const {
    return {};
  }
};

}  // namespace seqkern
