// A mask's way to the scores: in tiles through shared memory where TMA can address it, else by elements.
#pragma once

#include <cmath>

#include "cuda/attention/hopper/backward/masked_steps.cuh"
#include "cuda/attention/hopper/backward/warp_step.cuh"
#include "cuda/attention/hopper/tile_bias.cuh"
#include "cuda/attention/scores.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::hopper::backward {

// The warp that feeds one warpgroup. A single buffer will do, since it is read at the start of a step.
template <class Config>
__device__ __forceinline__ void load_masks(const Arguments& arguments, Storage<Config>& shared, int group) {
  ptx::RingPosition<1> position;
  for_each_job(shared, [&](const Job& job) {
    MaskedSteps<Config>(arguments, job).for_each([&](int head, int query, uint32_t kinds) {
      if (StepNote::kind_in(kinds, group) != kMixedTile) return;
      ptx::Mbarrier& loaded = shared.mask_rings[group].wait_empty(position);
      position.advance();
      const auto load = [&](auto& tile) {
        if (!ptx::elect_one()) return;
        loaded.arrive_expecting(sizeof(tile));
        tile.load(arguments.mask, {job.index, head, query, job.first_key + Config::first_row(group)}, loaded);
      };
      // A panel is the same 128 bytes of each row, whatever the type.
      if (arguments.problem.mask.dtype == DType::kF32) {
        load(shared.mask_of(group).floats);
      } else {
        load(shared.mask_of(group).halves);
      }
      __syncwarp();
    });
  });
}

// Gives each of a thread's scores its mask and bias less its lse, in units of log 2. A mask of finfo.min
// overflows to -inf there, which does no harm unless the lse is coarse. A step with such rows gets the mask
// as it is.
template <class Config>
class MaskReader {
 public:
  __device__ __forceinline__ MaskReader(const Arguments& arguments, Storage<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void read(const WarpStep& at, const StepNote& note, bool as_it_is,
                                       StepValues& offsets) {
    const ConstHeadsView& mask = arguments_.problem.mask;
    const uint32_t flags = at.flags;
    if (kHoldsKeyMask && mask && mask.token_stride == 0 && (flags & StepNote::kStartsHead) != 0)
      key_mask_ = read_key_mask(at);
    as_it_is_ = as_it_is;
    const TileKind kind = Config::kMayMask ? StepNote::kind_in(flags, at.group) : kWholeTile;
    if (Config::kMayMask && __any_sync(kAllLanes, kind == kMixedTile)) {
      read_mask(at, offsets);
    } else {
      fill(at, offsets, [bias = kind == kWholeTile ? 0 : -INFINITY](int) { return bias; });
    }
    if (Config::kMayBias && (!Config::kIsGeneral || arguments_.additions.bias))
      add_bias(at, {note.bias_corner, note.bias_line}, offsets);
  }

 private:
  using T = typename Config::T;
  // Where two registers can be spared, a mask that is the same for all queries is read once a head.
  static constexpr bool kHoldsKeyMask = Config::kMayMask && (Config::kHasSpareRegisters || !Config::kMayCap);

  __device__ __forceinline__ float unit() const { return as_it_is_ ? 1 : kLog2e; }

  // The second key's biases are those of the first, eight queries earlier.
  __device__ __forceinline__ void add_bias(const WarpStep& at, const TileBias& bias,
                                           StepValues& offsets) const {
    const int lane = thread_in_branch() % kWarpSize;
    const int first = at.row + lane / 4 - (lane % 4 * 2 + 1);
    const auto add = [&](auto pair_at) {
      float2 earlier = pair_at(8);
#pragma unroll
      for (int i = 0; i < kStepScores; i += 4) {
        const float2 pair = pair_at(-2 * i);
        offsets[i] = fmaf(pair.y, unit(), offsets[i]);
        offsets[i + 1] = fmaf(pair.x, unit(), offsets[i + 1]);
        offsets[i + 2] = fmaf(earlier.y, unit(), offsets[i + 2]);
        offsets[i + 3] = fmaf(earlier.x, unit(), offsets[i + 3]);
        earlier = pair;
      }
    };
    if (as_it_is_ || !bias.is_straight()) {
      const float2* pairs = bias.pairs_from(arguments_.additions.bias, first);
      return add([&](int step) { return __ldg(pairs + step); });
    }
    const float slope = bias.line.slope;
    const float start = fmaf(slope, first, bias.line.start);
    add([&](int step) { return float2{fmaf(slope, step, start), fmaf(slope, step + 1, start)}; });
  }

  __device__ __forceinline__ void read_mask(const WarpStep& at, StepValues& offsets) {
    if constexpr (Config::kStagesMask) {
      if (arguments_.is_mask_staged) return read_staged(at, offsets);
    }
    const ConstHeadsView& mask = arguments_.problem.mask;
    if (!Config::kIsGeneral || mask.token_stride == 0) {
      const float2 bias = kHoldsKeyMask ? key_mask_ : read_key_mask(at);
      fill(at, offsets, [&](int value) { return value / 2 % 2 == 0 ? bias.x : bias.y; });
    } else if (mask.dtype == DType::kBool) {
      read_strided<uint8_t>(at, offsets);
    } else if (mask.dtype == DType::kF32) {
      read_strided<float>(at, offsets);
    } else {
      read_strided<uint16_t>(at, offsets);
    }
  }

  __device__ __forceinline__ static float bias_of(uint8_t is_visible) { return is_visible ? 0.F : -INFINITY; }
  __device__ __forceinline__ static float bias_of(uint16_t bits) { return unpack<T>(bits).x; }
  __device__ __forceinline__ static float bias_of(float bias) { return bias; }

  template <class OfValue>
  __device__ __forceinline__ void fill(const WarpStep& at, StepValues& offsets, OfValue of_value) const {
    const QueryValues lse(as_it_is_ ? shared_.zeros : at.statistics.log_sum);
#pragma unroll
    for (int i = 0; i < kStepScores; ++i) offsets[i] = fmaf(of_value(i), unit(), -lse[i]);
  }

  __device__ __forceinline__ void read_staged(const WarpStep& at, StepValues& offsets) {
    const auto& tile = shared_.mask_of(at.group);
    shared_.mask_rings[at.group].wait_full(position_);
    if (arguments_.problem.mask.dtype == DType::kBool) {
      read_elements<uint8_t>(tile.booleans, at, offsets);
    } else if (arguments_.problem.mask.dtype == DType::kF32) {
      read_elements<float>(tile.floats, at, offsets);
    } else {
      StepPairs pairs;
#pragma unroll
      for (int query = 0; query < kStepQueries; query += 16) {
        tile.halves.read_block_transposed(query, at.row % ptx::kWgmmaRows, pairs + query / 4);
      }
      fill(at, offsets, [&](int value) {
        const float2 pair = unpack<T>(pairs[value / 2]);
        return value % 2 == 0 ? pair.x : pair.y;
      });
    }
    shared_.mask_rings[at.group].release(position_);
    position_.advance();
  }

  template <class Stored, class Tile>
  __device__ __forceinline__ void read_elements(const Tile& tile, const WarpStep& at,
                                                StepValues& offsets) const {
    fill(at, offsets, [&](int value) {
      // Rows that are 8 apart have the same swizzle.
      const uint32_t first = Tile::offset(at.column(value % 2), at.row_of(value) % ptx::kWgmmaRows);
      return bias_of(*reinterpret_cast<const Stored*>(tile.bytes + first + Tile::offset(value / 4 * 8, 0)));
    });
  }

  // Of a value's key, for query 0. A key past the end takes the last one's.
  __device__ __forceinline__ int64_t offset(const WarpStep& at, int value) const {
    const AttentionInputs& inputs = arguments_.problem;
    return inputs.mask.offset(
        at.job.index, at.head, 0,
        min(at.key(value), static_cast<int>(inputs.k_len) - 1) / arguments_.additions.block_keys);
  }

  __device__ __forceinline__ float2 read_key_mask(const WarpStep& at) const {
    const ConstHeadsView& mask = arguments_.problem.mask;
    return {mask_bias(mask, offset(at, 0)), mask_bias(mask, offset(at, 2))};
  }

  template <class Stored>
  __device__ __forceinline__ void read_strided(const WarpStep& at, StepValues& offsets) const {
    const AttentionInputs& inputs = arguments_.problem;
    const auto* data = static_cast<const Stored*>(inputs.mask.data);
    const Stored* keys[2] = {data + offset(at, 0), data + offset(at, 2)};
    // All loads are issued before the first is needed. A query past the end takes the last one's.
    Stored elements[kStepScores];
#pragma unroll
    for (int i = 0; i < kStepScores; ++i) {
      const int query = min(at.query + at.column(i), static_cast<int>(inputs.q_len) - 1);
      elements[i] =
          __ldg(keys[i / 2 % 2] + query / arguments_.additions.block_queries * inputs.mask.token_stride);
    }
    fill(at, offsets, [&](int value) { return bias_of(elements[value]); });
  }

  const Arguments& arguments_;
  Storage<Config>& shared_;
  ptx::RingPosition<1> position_;
  float2 key_mask_ = {};
  bool as_it_is_ = false;
};

}  // namespace seqkern::cuda::hopper::backward
