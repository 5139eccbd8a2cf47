// When the narrow kernels take the global rows, and how they are launched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/longformer/companion.h"
#include "cuda/longformer/gathered_rows.h"
#include "cuda/longformer/narrow/global_rows.h"
#include "cuda/longformer/narrow/splits.h"
#include "gpu/as_const.h"

namespace seqkern::cuda::hopper::narrow {

// For a LongformerProblem or a LongformerBackwardProblem.
template <class Problem>
class RowsPlan {
  static constexpr bool kIsForward = std::is_same_v<Problem, LongformerProblem>;

 public:
  RowsPlan(const Problem& problem, const DeviceInfo& device, std::byte* workspace = nullptr)
      : problem_(problem), device_(device) {
    if (!may_serve()) return;
    const AttentionInputs& global = problem.global;
    // At head size 64 that is one wave of the forward's blocks, and two of the backward's slower ones.
    const int count = splits_for(global, device, kIsForward ? 4 : 6);
    const int64_t slots = global.batch * global.q_heads * count * kTileRows;
    WorkspaceCarver carver(workspace);
    slots_ = {count, static_cast<int>(global.head_dim),
              kIsForward ? carver.take<mma::SplitResults::Row>(slots) : nullptr,
              carver.take<float>(slots, global.head_dim)};
    workspace_size_ = carver.size();
  }

  size_t workspace_size() const { return workspace_size_; }

  bool serves(CudaPath path) const { return path == CudaPath::kHopper && may_serve() && has_right_layouts(); }

  // Of the items that it serves. In the backward, several tiles of rows would add to the same dk and dv.
  int most_globals() const { return kIsForward ? slots_.count * kTileRows : kTileRows; }

  // It cannot add to gradients that the ordinary rows are still writing.
  bool is_companion() const {
    if constexpr (kIsForward) {
      return true;
    } else {
      const AttentionBackwardProblem& ordinary = problem_.ordinary;
      const AttentionBackwardProblem& global = problem_.global;
      return !problem_.shares_dk && !problem_.shares_dv && (ordinary.dq || ordinary.dk || ordinary.dv) &&
             (global.dq || global.dk || global.dv);
    }
  }

  // What the companion has left at the end runs on the whole device.
  Division division() const {
    const AttentionInputs& ordinary = problem_.ordinary;
    const int64_t keys = lesser(2 * lesser(ordinary.visibility.left, ordinary.k_len), ordinary.k_len) + 128;
    const double left =
        device_.multiprocessors * cost_in_keys() / (cost_in_keys() + static_cast<double>(keys));
    return {device_.multiprocessors, static_cast<float>(left / static_cast<double>(ordinary.batch))};
  }

  void launch(const Queue& queue, const TokenIndex& index) const {
    GlobalRows rows{index, slots_, problem_.roles.compact_global_q, is_companion()};
    if constexpr (!kIsForward) {
      rows.adds_dk = problem_.shares_dk;
      rows.adds_dv = problem_.shares_dv;
    }
    launch_global_rows(queue, problem_.global, rows);
  }

  // Writes the rows, or their dq.
  void merge(const Queue& queue, const TokenIndex& index) const {
    GatheredMerge merge{.splits = slots_, .tile_rows = kTileRows, .to = {}, .lone_blocks_write_rows = false};
    if constexpr (kIsForward) {
      merge.to = mma::MergedViews::of(problem_.global);
    } else {
      merge.to.plain = problem_.global.dq;
      merge.is_compact = problem_.roles.compact_global_q;
    }
    longformer::merge_gathered_rows(queue, problem_.global,
                                    {.index = index, .gathers_rows = true, .most_globals = most_globals()},
                                    merge);
  }

 private:
  using GatheredMerge = longformer::GatheredMerge;

  // The global rows take as long as this many more keys in every ordinary row would.
  double cost_in_keys() const {
    if constexpr (kIsForward) {
      return problem_.ordinary.wants_exact_out() ? 66 : 78;
    } else {
      return problem_.ordinary.head_dim <= 64 ? 90 : 140;
    }
  }

  // Only then does the workspace have slots.
  bool may_serve() const {
    const AttentionInputs& global = problem_.global;
    if (device_.best_path() != CudaPath::kHopper || !problem_.roles.is_global) return false;
    if (global.dtype == DType::kF32 || global.head_dim > kMostChannels) return false;
    // Heads that are many enough to reach either limit on the slots have one block each.
    const int64_t slots = global.batch * global.q_heads * kTileRows;
    if constexpr (kIsForward) {
      // For shorter heads the slots would be more than a tenth of the inputs.
      constexpr int64_t kShortest = 512;
      constexpr size_t kWorkspaceLimit = size_t{30} << 20;
      const size_t slot_bytes = global.head_dim * sizeof(float) + sizeof(mma::SplitResults::Row);
      return global.k_len >= kShortest && slots * slot_bytes <= kWorkspaceLimit;
    } else {
      // The merge finds the values by 32-bit indices.
      return !problem_.ordinary.deterministic && slots * global.head_dim <= UINT32_MAX;
    }
  }

  bool has_right_layouts() const {
    const auto& global = problem_.global;
    const auto suits_tma = [&](const ConstHeadsView& view) {
      return !view || ptx::tma_can_address(view, key_shape(global, global.head_dim));
    };
    if constexpr (!kIsForward) {
      if (!suits_tma(gpu::as_const(global.dk)) || !suits_tma(gpu::as_const(global.dv))) return false;
    }
    return mma::fits_ampere_tiles(global) && suits_tma(global.k) && suits_tma(global.v);
  }

  const Problem& problem_;
  const DeviceInfo& device_;
  mma::SplitResults slots_{};
  size_t workspace_size_ = 0;
};

}  // namespace seqkern::cuda::hopper::narrow
