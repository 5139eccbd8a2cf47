// A mask's way to the scores: in tiles through shared memory where TMA can address it, else by elements.
#pragma once

#include "cuda/attention/hopper/forward/masked_tiles.cuh"

namespace seqkern::cuda::hopper::forward {

// A warp's job. A single buffer for each warpgroup will do, since it is read at the start of a step.
template <class Config>
__device__ __forceinline__ void load_masks(const Parameters& parameters, Storage<Config>& storage) {
  const ConstHeadsView& mask = parameters.problem.mask;
  const bool has_rows = mask.token_stride != 0;
  const int panel_keys = ptx::kSwizzleBytes / mask.element_size;
  const int panels = (Config::kKeys + panel_keys - 1) / panel_keys;
  uint32_t laps = 0;  // A bit for each warpgroup.
  ptx::RingPosition<Config::kQueryStages> query_position;
  for (MaskedWork work; (work = storage.copy_work(query_position)).steps > 0;) {
    MaskedTiles<Config> tiles(parameters, work);
    for (StepNote step; (step = tiles.next([](StepKinds kinds) { return kinds.has_mixed(); })).place >= 0;) {
#pragma unroll 1
      for (int group = 0; group < Config::kGroups; ++group) {
        if (!step.kinds.of_group(group).has_mixed()) continue;
        auto& tile = storage.masks[group];
        ptx::Mbarrier& full = storage.mask_rings[group].wait_empty({0, laps >> group & 1});
        laps ^= 1U << group;
        if (ptx::elect_one()) {
          full.arrive_expecting(panels * (has_rows ? tile.kPanelBytes : ptx::kSwizzleBytes));
          const int query = has_rows ? work.first_query + group * kGroupRows : 0;
#pragma unroll 1
          for (int panel = 0; panel < panels; ++panel) {
            const int key = work.first_key + step.place * Config::kKeys + panel * panel_keys;
            ptx::tma_load(tile.address() + panel * tile.kPanelBytes, parameters.mask,
                          {work.item, work.head, query, key}, full);
          }
        }
        __syncwarp();
      }
    }
  }
}

// Each `add_*` turns a thread's scores into `factor * score + mask`, after `capped` where it takes that.
template <class Config>
class MaskReader {
 public:
  static constexpr int kCount = Config::kKeys / 2;

  __device__ __forceinline__ MaskReader(const Parameters& parameters, Storage<Config>& storage, int group)
      : problem_(parameters.problem), additions_(parameters.additions), storage_(storage), group_(group) {}

  template <class Capped>
  __device__ __forceinline__ void add_staged(float (&scores)[kCount], float factor, Capped capped) {
    storage_.mask_rings[group_].wait_full(position_);
    if (problem_.mask.element_size == 2) {
      add_staged_halves(scores, factor, capped);
    } else if (Config::kMaskBytes < 4 || problem_.mask.element_size == 1) {
      add_staged_pairs<uchar2>(scores, factor, capped);
    } else {
      add_staged_pairs<float2>(scores, factor, capped);
    }
    storage_.mask_rings[group_].release(position_);
    position_.advance();
  }

  __device__ __forceinline__ void add_strided(float (&scores)[kCount], float factor, const Row& row,
                                              int first_key) const {
    const auto add = [&]<class Stored>(Stored) {
      const ConstHeadsView& mask = problem_.mask;
      // What lies outside the queries or the keys is never used, so any element will do in its place.
      const auto start = [&](int index) {
        return static_cast<const Stored*>(mask.data) +
               mask.offset(
                   row.item, row.head,
                   static_cast<int>(clamped(index, 0, problem_.q_len - 1)) / additions_.block_queries);
      };
      const Stored* rows[2] = {start(row.query), start(row.query + 8)};
      const int last_key = static_cast<int>(problem_.k_len) - 1;
      const int key = first_key + first_column();
      if (mask.channel_stride == 1 && problem_.mask_keys == 1 && first_key + Config::kKeys - 1 <= last_key) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          scores[i] = masked(scores[i], factor, __ldg(rows[row_of(i)] + key + column_of(i)));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const int64_t offset =
              min(key + column_of(i), last_key) / additions_.block_keys * mask.channel_stride;
          scores[i] = masked(scores[i], factor, __ldg(rows[row_of(i)] + offset));
        }
      }
    };
    if (problem_.mask.element_size == 2) {
      add(uint16_t{});
    } else if (problem_.mask.element_size == 1) {
      add(uint8_t{});
    } else {
      add(float{});
    }
  }

 private:
  using MaskTile = typename Storage<Config>::MaskTile;

  __device__ __forceinline__ static float masked(float score, float factor, uint8_t visible) {
    return visible ? score * factor : -INFINITY;
  }

  __device__ __forceinline__ static float masked(float score, float factor, uint16_t bits) {
    return masked(score, factor, unpack<typename Config::Element>(bits).x);
  }

  __device__ __forceinline__ static float masked(float score, float factor, float bias) {
    return fmaf(score, factor, bias);
  }

  // A mask without rows of its own has been loaded into row 0.
  __device__ __forceinline__ uint32_t tile_row(int row_in_warp) const {
    return problem_.mask.token_stride != 0 ? threadIdx.x / kWarpSize % 4 * kWarpRows + row_in_warp : 0;
  }

  template <class Capped>
  __device__ __forceinline__ void add_staged_halves(float (&scores)[kCount], float factor,
                                                    Capped capped) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    const uint32_t first = storage_.masks[group_].address(tile_row(lane % 16), lane / 16 * 16);
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      uint32_t pairs[4];
      ptx::load_matrices(pairs, MaskTile::moved_right(first, 2 * column_of(i)));
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        const float2 bias = unpack<typename Config::Element>(pairs[j / 2]);
        scores[i + j] = masked(capped(scores[i + j]), factor, bias.x);
        scores[i + j + 1] = masked(capped(scores[i + j + 1]), factor, bias.y);
      }
    }
  }

  template <class Pair, class Capped>
  __device__ __forceinline__ void add_staged_pairs(float (&scores)[kCount], float factor,
                                                   Capped capped) const {
    constexpr int kSize = sizeof(Pair) / 2;
    const uint32_t first[2] = {MaskTile::offset(tile_row(first_row_in_warp()), first_column() * kSize),
                               MaskTile::offset(tile_row(first_row_in_warp() + 8), first_column() * kSize)};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const uint32_t offset = MaskTile::moved_right(first[row_of(i)], column_of(i) * kSize);
      const Pair pair = *reinterpret_cast<const Pair*>(storage_.masks[group_].bytes + offset);
      scores[i] = masked(capped(scores[i]), factor, pair.x);
      scores[i + 1] = masked(capped(scores[i + 1]), factor, pair.y);
    }
  }

  const AttentionProblem& problem_;
  const Additions& additions_;
  Storage<Config>& storage_;
  int group_;
  ptx::RingPosition<1> position_;
};

}  // namespace seqkern::cuda::hopper::forward
