// Decoding with heads of up to 128 channels.
#include "cuda/attention/hopper/narrow/decode.h"

#include "cuda/attention/hopper/narrow/attender.cuh"
#include "cuda/attention/hopper/narrow/biases.cuh"
#include "cuda/attention/hopper/narrow/decoded_rows.cuh"
#include "cuda/attention/hopper/narrow/gathered_stream.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/lookup.h"
#include "cuda/attention/mma/few_sequences.cuh"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/split_plan.h"
#include "cuda/attention/warp_decode/tiling.h"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace hopper::narrow {
namespace {

__host__ __device__ constexpr int block_threads(bool is_paged) {
  return kThreads + (is_paged ? kWarpSize : 0);
}

// Their stages fill a multiprocessor's shared memory, or with pages their registers its file.
__host__ __device__ constexpr int resident_blocks(int64_t channels, bool is_paged, bool is_biased) {
  return channels > kPanelChannels || is_biased ? 2 : is_paged ? 3 : 4;
}

struct Arguments {
  ptx::TensorMap maps[2];  // Of k and v.
  bool has_maps;           // Small pages have none.
  mma::ForwardParameters parameters;
  mma::FewSequences few;
};

template <class T, int kColumns, bool kPaged>
struct Storage {
  static constexpr bool kIsNarrow = kColumns == kPanelChannels;
  // Gathered rows pass through L1, so the stages must leave it some of the memory.
  static constexpr int kStages = kIsNarrow == kPaged ? 3 : 2;
  using Keys =
      std::conditional_t<kPaged, GatheredStream<T, kColumns, kStages>, Stream<T, kColumns, 2, kStages>>;

  Tile<T, kColumns> q;
  typename Keys::Storage keys;
};

template <class T, int kColumns, bool kPaged, bool kBiased = false>
__global__ void __launch_bounds__(block_threads(kPaged), resident_blocks(kColumns, kPaged, kBiased))
    decode_kernel(const __grid_constant__ Arguments arguments) {
  using Keys = typename Storage<T, kColumns, kPaged>::Keys;
  const auto& [problem, score_rule, blocks, slots, pages] = arguments.parameters;
  auto& shared = shared_storage<Storage<T, kColumns, kPaged>>();
  auto* biases = reinterpret_cast<BiasTile*>(&shared + 1);  // One for each stage.
  if (arguments.has_maps && threadIdx.x < 2) ptx::prefetch_map(arguments.maps[threadIdx.x]);
  if constexpr (kPaged) {
    if (threadIdx.x == 0) {
      shared.keys.init();
      ptx::fence_barrier_init();
    }
    __syncthreads();
  }
  const mma::OwnJob own = find_own_split(blocks, arguments.few, problem);
  const mma::Job& job = own.job;
  const Span& sequence = own.sequence;
  if (!job.exists()) return;
  // From here on, keys have the coordinates of their window.
  const Window window = Window::of_keys(problem, sequence);
  const DecodedRows rows(arguments.parameters, job, sequence, window.shift);
  Share share = rows.share(window.batch);
  // Most biases fall with the distance, so from the end the softmax has its reference at once.
  share.is_reversed = kBiased;
  Keys keys = [&] {
    if constexpr (kPaged) {
      return Keys(shared.keys);
    } else {
      return Keys(shared.keys, arguments.maps, 2, share);
    }
  }();
  if constexpr (kPaged) {
    if (ptx::warpgroup_index() > 0) {
      const int position = kBiased ? first_position(problem, sequence) : 0;
      int far_tiles = 0;
      // Beyond the reach all tiles have the same biases, which are slow to copy from one address.
      const auto fetch_biases = [&](int stage, int key) {
        const DistanceBias& bias = arguments.parameters.problem.distance_bias;
        far_tiles += BiasTile::is_far(bias, key - position);
        if (kBiased && far_tiles <= shared.kStages) biases[stage].fetch(bias, rows.queries, key - position);
      };
      const ptx::TensorMap* maps = arguments.has_maps ? arguments.maps : nullptr;
      __syncthreads_and(keys.fill(problem, pages, maps, sequence.index, share, fetch_biases));
      return;
    }
    // Each tile would otherwise wait for its entries of the table to come from memory.
    const int64_t ahead = share.begin + int64_t{threadIdx.x} * share.step;
    if (ahead < share.end) pages.prefetch(sequence.index, ahead);
  }
  const int count = rows.queries.count;
  gather_rows(shared.q, problem.q, count, problem.head_dim, [&](int row) { return rows.q_offset(row); });
  publish_tiles();

  Attender attender(shared.q, count, score_rule, problem.wants_exact_out());
  for (int turn = share.begin; turn < share.end; turn += share.step) {
    const int key = share.in_turn(turn);
    const auto hide = [&](Values& scores) { rows.hide(scores, key); };
    auto& tiles = keys.wait();
    auto& v = tiles[1];
    clear_rows(!kPaged && key + kTileRows > share.end ? ~uint64_t{0} << (share.end - key) : 0, v);
    attender.add(
        tiles[0], v, [&](Values& products) { rows.bound<T>(products); },
        [&](Values& scores) {
          if constexpr (kBiased) {
            biases[keys.stage()].add_to(scores, count, hide, v);
          } else {
            hide(scores);
          }
        },
        [](Values&, forward::RoundedSums&) {});
    keys.advance();
  }

  const bool has_pages = !kPaged || __syncthreads_and(rows.may_have_pages());
#pragma unroll
  for (int row = 0; row < 2; ++row)
    rows.write<T>(attender.sums, row, attender.totals(row, validity(problem, sequence.valid && has_pages)));
}

mma::BlockShape block_shape_of(const AttentionProblem& problem, const DeviceInfo& device) {
  // All but one of a multiprocessor's blocks are enough to keep the memory busy, unless they gather.
  const int64_t resident =
      resident_blocks(greater(problem.head_dim, problem.value_dim), problem.store.is_paged(),
                      static_cast<bool>(problem.distance_bias));
  const int64_t count = device.multiprocessors;
  return {kTileRows,
          kTileRows,
          1,
          true,
          {resident * count, (problem.store.is_paged() ? resident : resident - 1) * count, count, 2},
          true};
}

template <class T, int kColumns, bool kPaged>
void launch_decode(const Queue& queue, const Arguments& arguments) {
  using Shared = Storage<T, kColumns, kPaged>;
  Grid grid{arguments.parameters.blocks.count(), block_threads(kPaged), sizeof(Shared)};
  auto kernel = decode_kernel<T, kColumns, kPaged>;
  if constexpr (kPaged) {
    if (arguments.parameters.problem.distance_bias) {
      kernel = decode_kernel<T, kColumns, true, true>;
      grid.shared_memory += Shared::kStages * sizeof(BiasTile);
    }
  }
  launch_following(queue, kernel, grid, arguments);
}

void decode(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  const mma::SplitPlan plan(problem, block_shape_of(problem, queue.device), workspace);
  const bool is_paged = problem.store.is_paged();
  const bool has_maps = !is_paged || problem.store.page_size >= kWarpRows;
  const auto map_of = [&](const ConstHeadsView& view, int64_t channels) {
    return has_maps ? key_map(problem, view, channels, is_paged ? kWarpRows : kTileRows) : ptx::TensorMap{};
  };
  const Arguments arguments{{map_of(problem.k, problem.head_dim), map_of(problem.v, problem.value_dim)},
                            has_maps,
                            plan.parameters(),
                            plan.few()};
  plan.run(queue, [&] {
    with_tile_type(problem, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
      is_paged ? launch_decode<T, kColumns, true>(queue, arguments)
               : launch_decode<T, kColumns, false>(queue, arguments);
    });
  });
}

bool can_add_bias(const AttentionProblem& problem) {
  return problem.store.is_paged() && problem.distance_bias.table.dtype == DType::kF32 &&
         problem.group_size() * most_queries(problem) <= kWarpRows;
}

// Decoding by warps starts and ends sooner, but streams a few percent more slowly.
bool outruns_warp_decoding(const AttentionProblem& problem) {
  constexpr int64_t kFewestKeys = 512;
  constexpr double kFewestBytes = 48 << 20;
  if (problem.batch_invariant) return problem.group_size() > warp_decode::kRows && !problem.distance_bias;
  const int64_t keys = lesser(mma::key_span(problem), typical_keys(problem));
  const double bytes = static_cast<double>(problem.batch * problem.kv_heads) * static_cast<double>(keys) *
                       static_cast<double>((problem.head_dim + problem.value_dim) * problem.k.element_size);
  return keys >= kFewestKeys && (bytes >= kFewestBytes || !has_few_rows(problem, warp_decode::kRows));
}

bool can_decode(const AttentionProblem& problem) {
  return has_decodable_options(problem) && (!problem.distance_bias || can_add_bias(problem)) &&
         has_few_rows(problem, kTileRows) && greater(problem.head_dim, problem.value_dim) <= kMostChannels &&
         ptx::tma_can_address(problem.k, key_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.v, key_shape(problem, problem.value_dim));
}

}  // namespace
}  // namespace hopper::narrow

bool has_decodable_options(const AttentionProblem& problem) {
  return problem.k.element_size == 2 && !problem.has_dropout && !problem.channel_scale && !problem.mask &&
         mma::fits_ampere_tiles(problem);
}

Candidate<AttentionProblem> hopper_decoding(const AttentionProblem& problem, const DeviceInfo& device) {
  using namespace hopper::narrow;
  if (!can_decode(problem) || !outruns_warp_decoding(problem)) return std::nullopt;
  const mma::SplitPlan plan(problem, block_shape_of(problem, device));
  return offer_after<decode, Lookup::kNothing>("hopper_decode", plan.workspace_size());
}

}  // namespace seqkern::cuda
