// A variant as a type, and its launch.
#pragma once

#include <type_traits>

#include "cuda/attention/mma/parameters.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/tile/fragments.cuh"

namespace seqkern::cuda::mma {

template <Pass kItsPass, Format kFormat, int kItsChannels>
struct Shape {
  using T = std::conditional_t<kFormat == Format::kF16, Float16,
                               std::conditional_t<kFormat == Format::kBF16, BFloat16, float>>;

  static constexpr Pass kPass = kItsPass;
  static constexpr int kChannels = tile_channels(kItsChannels);
  static constexpr Tiling kTiling = tiling_of(kPass, kFormat, kChannels);
  static constexpr bool kStrided = kFormat == Format::kPlain;
  static constexpr bool kConvertsBytes = kStrided && kPass == Pass::kForward;
  static constexpr bool kHasBytes = false;  // As in Variant.
  static constexpr bool kIsLean = false;
  static constexpr bool kMayDrop = true;
  static constexpr bool kChunked = kStrided || kChannels < kItsChannels || kPass == Pass::kMaskGradient;
  static constexpr bool kReadsOnce = kPass == Pass::kDecode || kPass == Pass::kDecodeGradient;
  static constexpr bool kSwapped = kPass == Pass::kKeyGradient;
  static constexpr int kThreads = kTiling.warps * kWarpSize;
  static constexpr int kBlocks = kTiling.blocks;
  static constexpr int kRows = kTiling.rows();
  static constexpr int kColumns = kTiling.columns;
  static constexpr int kSlice = kTiling.slice;
  static constexpr bool kSliced = kStrided || kSlice < kItsChannels;
  static constexpr int kM = kTiling.warp_rows / 16;

  using Scores = Fragments<kM, kColumns / 8>;
  using Result = Fragments<kM, kSlice / 8>;
};

// For calls without a mask or a distance bias, whose code would slow the busiest kernels by a tenth.
template <class Shape>
struct Lean : Shape {
  static constexpr bool kIsLean = true;
  // This one forward spills more without the code for dropout.
  static constexpr bool kMayDrop = Shape::kPass == Pass::kForward && Shape::kChannels == 128;

  static bool serves(const AttentionInputs& inputs) {
    return !inputs.mask && !inputs.distance_bias && (kMayDrop || !inputs.has_dropout);
  }
};

// Calls visit(shape) with the shape that has these channels.
template <Pass kPass, Format kFormat, int kMostChannels = kWideChannels, class Visit>
void with_shape(int channels, Visit visit) {
  if constexpr (kFormat == Format::kPlain) {
    visit(Shape<kPass, kFormat, kChunkChannels>{});
  } else if (channels == 64) {
    visit(Shape<kPass, kFormat, 64>{});
  } else if (channels == 128) {
    visit(Shape<kPass, kFormat, 128>{});
  } else if (channels == kMostTileChannels) {
    if constexpr (kMostChannels >= kMostTileChannels) visit(Shape<kPass, kFormat, kMostTileChannels>{});
  } else if constexpr (kMostChannels == kWideChannels && kFormat != Format::kF32) {
    visit(Shape<kPass, kFormat, kWideChannels>{});
  }
}

template <class Kernel, class Parameters, class... More>
void launch_variant(const Queue& queue, Kernel kernel, const Variant& variant, const Parameters& parameters,
                    const More&... more) {
  launch(queue, kernel, {parameters.blocks.count(), variant.threads(), variant.shared_memory()}, parameters,
         more...);
}

// What a block does.
struct Job : Work {
  int slice;

  __device__ __forceinline__ explicit Job(const Blocks& blocks, int number = blockIdx.x)
      : Work(blocks.schedule.work(number / blocks.slices)), slice(number % blocks.slices) {}

  // For a kernel that is launched early. It does before the wait what it can, with any of meanwhile(job).
  template <class... Meanwhile>
  __device__ __forceinline__ static Job following(const Blocks& blocks, Meanwhile... meanwhile) {
    if (blocks.schedule.is_listed()) ptx::await_previous_kernel();
    const Job job(blocks);
    (meanwhile(job), ...);
    ptx::follow_previous_kernel();
    return job;
  }

  template <class Shape>
  __device__ __forceinline__ int first_channel() const {
    return Shape::kSliced ? slice * Shape::kSlice : 0;
  }
};

}  // namespace seqkern::cuda::mma
