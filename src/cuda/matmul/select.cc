#include "cuda/matmul/select.h"

#include "core/integers.h"
#include "cuda/matmul/families.h"
#include "cuda/matmul/finishing.h"
#include "cuda/matmul/packing.h"
#include "cuda/matmul/product.h"
#include "cuda/matmul/scales.h"

namespace seqkern::cuda {
namespace matmul {
namespace {

using Launch = Launcher<MatmulProblem>;
using Offer = Candidate<MatmulProblem>;

template <Launch kLaunch>
void prepare_and_launch(const Queue& queue, const MatmulProblem& given, std::byte* workspace) {
  MatmulProblem problem = with_rows_in_order(given);
  send_scales(queue, problem, workspace);
  kLaunch(queue, problem, workspace + scales_size(given));
}

template <Launch kLaunch>
Offer offer_if(const char* name, std::optional<size_t> workspace_size) {
  if (!workspace_size) return std::nullopt;
  return offer<MatmulProblem, prepare_and_launch<kLaunch>>(name, *workspace_size);
}

// The packing is part of the launcher: at a later run the addresses may be better aligned.
template <Launch kLaunch, Packing kPacking>
void pack_and_launch(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  launch_packed(queue, problem, workspace, kPacking, kLaunch);
}

void launch_addition(const Queue& queue, const MatmulPartsProblem& given, std::byte* workspace) {
  MatmulPartsProblem problem = given;
  send_scales(queue, problem.product, workspace);
  launch_finishing(queue, problem, workspace + scales_size(given.product));
}

class Chooser {
 public:
  Chooser(const MatmulProblem& problem, const DeviceInfo& device, CudaPath path)
      : problem_(with_rows_in_order(problem)), loops_(problem_), device_(device), path_(path) {}

  // cuBLASLt's kernels stop multiplying while they read out, and Hopper's does not.
  Offer offer_to_keep_out() const {
    if (!problem_.keeps_out || path_ != device_.best_path() || is_thin(loops_)) return std::nullopt;
    if (path_ == CudaPath::kHopper && hopper_keeps_out(problem_, device_))
      return offer_if<launch_hopper>("hopper", hopper_workspace(problem_, device_));
    return offer_if<launch_cublas>("cublas", cublas_workspace(problem_, device_));
  }

  Kernel<MatmulProblem> choose() const {
    if (const Offer kernel = offer_to_keep_out()) return *kernel;
    const bool is_plain = path_ == CudaPath::kPlain || problem_.k.size == 0;
    if (const Offer kernel = is_plain ? std::nullopt : first_offer()) return *kernel;
    return offer<MatmulProblem, prepare_and_launch<launch_direct>>("direct",
                                                                   direct_workspace(problem_, device_));
  }

 private:
  // Empty where the direct kernel is the best.
  Offer first_offer() const {
    if (suits_tiny(problem_)) return offer_if<launch_tiny>("tiny", tiny_workspace(problem_, device_));
    // A lone sum, such as a loss's, is more accurate there than in cuBLASLt.
    if (is_very_small(loops_) || loops_.results() == 1) return std::nullopt;
    // On misaligned rows cuBLASLt falls back to old kernels, which Hopper's beats even after a copy.
    const Packing unreadable{!hopper_reads_x(problem_), !hopper_reads_x(problem_.transposed())};
    const bool on_hopper = path_ == CudaPath::kHopper && suits_hopper(problem_);
    if (on_hopper && (unreadable.x || unreadable.y || scales_terms(problem_)) && repays(unreadable)) {
      if (Offer kernel = packed<launch_hopper>("hopper_packed", unreadable, hopper_workspace)) return kernel;
    }
    const bool hopper_serves = on_hopper && !unreadable.x && !unreadable.y && !scales_terms(problem_);
    const bool is_ragged =
        (problem_.n.size | problem_.k.size) * size_of(problem_.x_dtype) % kVectorBytes != 0;
    if (path_ == device_.best_path() && !(hopper_serves && is_ragged)) {
      if (Offer kernel = offer_if<launch_cublas>("cublas", cublas_workspace(problem_, device_)))
        return kernel;
    }
    if (hopper_serves) return offer_if<launch_hopper>("hopper", hopper_workspace(problem_, device_));
    if (is_thin(loops_)) return std::nullopt;
    // The tiled kernel gathers bytes one by one unless they run along k.
    const bool of_bytes = size_of(problem_.x_dtype) == 1;
    const Packing slow{of_bytes && unreadable.x, of_bytes && unreadable.y};
    if (scales_terms(problem_)) return packed<launch_tiled>("ampere_packed", slow, tiled_workspace);
    if ((slow.x || slow.y) && repays(slow)) {
      if (Offer kernel = packed<launch_tiled>("ampere_packed", slow, tiled_workspace)) return kernel;
    }
    return offer_if<launch_tiled>("ampere", tiled_workspace(problem_, device_));
  }

  // A copy costs a launch and two more passes over the operand, so its elements must be used many times.
  // Bytes need fewer uses, as the other kernels gather them one by one.
  bool repays(Packing packing) const {
    const int64_t least_uses = size_of(problem_.x_dtype) == 1 ? 2 * kQuad : 128;
    constexpr double kLeastTerms = 1 << 26;
    return (!packing.x || loops_.columns.count >= least_uses) &&
           (!packing.y || loops_.rows.count >= least_uses) &&
           static_cast<double>(loops_.results()) * static_cast<double>(loops_.depth.count) >= kLeastTerms;
  }

  // Where only scales by k ask for a copy, it is that of the smaller operand.
  template <Launch kLaunch>
  Offer packed(const char* name, Packing packing,
               size_t (*kernel_workspace)(const MatmulProblem&, const DeviceInfo&)) const {
    if (!packing.x && !packing.y) {
      packing.x = packed_size(problem_) < packed_size(problem_.transposed());
      packing.y = !packing.x;
    }
    const std::optional<size_t> size = packed_workspace(problem_, device_, packing, kernel_workspace);
    if (!packing.x) return offer_if<pack_and_launch<kLaunch, Packing{false, true}>>(name, size);
    if (!packing.y) return offer_if<pack_and_launch<kLaunch, Packing{true, false}>>(name, size);
    return offer_if<pack_and_launch<kLaunch, Packing{true, true}>>(name, size);
  }

  MatmulProblem problem_;
  MatmulLoops loops_;
  DeviceInfo device_;
  CudaPath path_;
};

}  // namespace
}  // namespace matmul

bool shifts_results(const MatmulProblem& problem, const DeviceInfo& device, CudaPath path) {
  return problem.keeps_out && problem.x_dtype != DType::kF64 &&
         matmul::Chooser(problem, device, path).offer_to_keep_out();
}

Kernel<MatmulProblem> select_kernel(const MatmulProblem& problem, const DeviceInfo& device, CudaPath path) {
  matmul::reject_f64("cuda", problem);
  Kernel<MatmulProblem> kernel = matmul::Chooser(problem, device, path).choose();
  kernel.workspace_size += matmul::scales_size(problem);
  return kernel;
}

Kernel<MatmulPartsProblem> select_kernel(const MatmulPartsProblem& problem) {
  return offer<MatmulPartsProblem, matmul::launch_addition>(
      "add_parts", matmul::scales_size(problem.product) + matmul::finishing_workspace(problem.product));
}

Kernel<MatmulFlipProblem> select_kernel(const MatmulFlipProblem& /*problem*/) {
  return offer<MatmulFlipProblem, matmul::launch_flip>("flip", 0);
}

}  // namespace seqkern::cuda
