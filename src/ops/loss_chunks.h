// A linear cross-entropy runs on a chunk of tokens at a time:
//
//   gather the tokens' rows of x            ignored ones are left out, or become zeros
//   logits = rows @ weight.T                in the type of sums
//   losses, and logits -> dlogits           in place, in x's type
//   dx = dlogits @ weight                   scattered to the tokens
//   dweight += dlogits.T @ rows             and likewise dbias and the loss, with ones for the rows
//
// A back end may fuse the second and third step: see backend/fused_loss_problem.h.
#pragma once

#include <array>
#include <optional>

#include "backend/fused_loss_problem.h"
#include "ops/matmul_pieces.h"
#include "seqkern/linear_cross_entropy.h"

namespace seqkern {

// A checked call of the forward or of the backward.
struct LinearLoss {
  ConstTensor x;
  ConstTensor weight;
  ConstTensor labels;
  std::optional<ConstTensor> bias;
  std::optional<Tensor> dx;
  std::optional<Tensor> dweight;
  std::optional<Tensor> dbias;
  LinearCrossEntropyOptions options;
  std::optional<Tensor> loss = {};
  std::optional<ConstTensor> dloss = {};
};

LossLabels labels_of(const LinearLoss& call);

// What a back end's FusedLossProblem takes over.
enum class Fusion : uint8_t { kNone, kLosses, kLossesAndShortTotals };

// As a Kernel, it serves any call with the same layouts, options and alignment. `tokens` are those that take
// a row: all if the labels are on a device, and otherwise those that are not ignored.
class LossKernels {
 public:
  LossKernels() = default;
  LossKernels(const Backend& backend, const LinearLoss& call, int64_t most_tokens);

  size_t workspace_size() const { return workspace_size_; }
  const char* name() const { return name_; }
  void run(const Backend& backend, const LinearLoss& call, int64_t tokens, std::byte* workspace) const;

 private:
  // Takes chunks of at most so many rows. Returns the workspace's bytes, less the gradients' totals.
  size_t choose(const Backend& backend, const LinearLoss& call, int64_t tokens, int64_t most_rows,
                Fusion fusion);

  int64_t rows_ = 0;  // Of every chunk.
  bool has_several_chunks_ = false;
  Fusion fusion_ = Fusion::kNone;
  const char* name_ = nullptr;
  size_t workspace_size_ = 0;
  std::optional<Kernel<FusedLossProblem>> fused_;
  MatmulKernels logits_;  // Unless they are fused.
  MatmulKernels dx_;
  std::array<std::array<MatmulKernels, 2>, 3> sums_;  // For the body and the tail of each.
};

}  // namespace seqkern
