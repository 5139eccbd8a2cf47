// The forward and decoding on 8-bit keys. Each kernel serves both of their types, both 16-bit types of
// queries, and keys in order or in pages.
#include "cuda/attention/mma/byte_cache.cuh"
#include "cuda/attention/mma/few_sequences.cuh"
#include "cuda/attention/mma/forward_loop.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::mma {
namespace {

template <Pass kPass, int kChannels>
struct ByteShape : Shape<kPass, Format::kF16, kChannels> {
  static constexpr bool kHasBytes = true;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    byte_forward_kernel(const __grid_constant__ ForwardParameters parameters, FewSequences few) {
  const Blocks& blocks = parameters.blocks;
  const OwnJob own =
      find_own_split(blocks, Shape::kPass == Pass::kDecode ? few : FewSequences{}, parameters.problem);
  const Job& job = own.job;
  if (!job.exists()) return;
  KeyWalk<Shape> walk(parameters.problem, blocks,
                      GroupedQueries::of(job, own.sequence, blocks.group, Shape::kRows), job.head,
                      own.sequence);
  walk.split(job);
  attend<Shape, true, ByteCache>(
      parameters,
      ByteWalk<Shape>{{walk, parameters.pages, job.split}, Shape::kThreads == kWarpSize && job.tiles == 1},
      job.first_channel<Shape>());
}

template <Pass kPass>
auto kernel_for(int channels) {
  if constexpr (kPass == Pass::kForward) {
    if (channels == kWholeChannels) return byte_forward_kernel<ByteShape<kPass, kWholeChannels>>;
  }
  return channels == 64    ? byte_forward_kernel<ByteShape<kPass, 64>>
         : channels == 128 ? byte_forward_kernel<ByteShape<kPass, 128>>
                           : byte_forward_kernel<ByteShape<kPass, kMostTileChannels>>;
}

}  // namespace

void launch_byte_forward(const Queue& queue, const Variant& variant, const SplitPlan& plan) {
  const ForwardParameters& parameters = plan.parameters();
  launch_following(queue,
                   variant.pass == Pass::kDecode ? kernel_for<Pass::kDecode>(variant.channels)
                                                 : kernel_for<Pass::kForward>(variant.channels),
                   {parameters.blocks.count(), variant.threads(), variant.shared_memory()}, parameters,
                   plan.few());
}

}  // namespace seqkern::cuda::mma
