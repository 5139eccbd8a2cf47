// What the Hopper kernels need to apply a mask and a distance bias.
#pragma once

#include "cuda/attention/hopper/bias_table.h"
#include "cuda/attention/mask_tiles.h"
#include "cuda/divisor.h"

namespace seqkern::cuda::hopper {

struct Additions {
  MaskTiles tiles;
  Divisor block_queries;
  Divisor block_keys;
  BiasTable bias;

  static Additions of(const AttentionInputs& inputs, const BiasTable& bias) {
    return {MaskTiles::of(inputs), Divisor(inputs.mask_queries), Divisor(inputs.mask_keys), bias};
  }
};

// Blocks that are made of whole tiles leave none mixed, so that no kernel reads their mask.
inline bool reads_mask(const AttentionInputs& inputs) {
  const auto splits_tiles = [](int64_t stride, int64_t block) {
    return stride != 0 && block % MaskTiles::kSize != 0;
  };
  return inputs.mask &&
         (inputs.mask.dtype != DType::kBool || splits_tiles(inputs.mask.token_stride, inputs.mask_queries) ||
          splits_tiles(inputs.mask.channel_stride, inputs.mask_keys));
}

}  // namespace seqkern::cuda::hopper
