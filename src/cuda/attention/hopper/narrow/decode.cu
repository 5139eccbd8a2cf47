// Decoding with heads of up to 128 channels.
#include "cuda/attention/hopper/narrow/decode.h"

#include "cuda/attention/hopper/narrow/attender.cuh"
#include "cuda/attention/hopper/narrow/biases.cuh"
#include "cuda/attention/hopper/narrow/decoded_rows.cuh"
#include "cuda/attention/hopper/narrow/gathered_stream.cuh"
#include "cuda/attention/hopper/narrow/shared_mask.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/lookup.h"
#include "cuda/attention/mma/few_sequences.cuh"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/split_plan.h"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace hopper::narrow {
namespace {

__host__ __device__ constexpr int block_threads(bool is_paged) {
  return kThreads + (is_paged ? kWarpSize : 0);
}

// Their stages fill a multiprocessor's shared memory, or with pages or biases their registers its file.
__host__ __device__ constexpr int resident_blocks(int64_t channels, bool is_paged, bool is_biased) {
  return channels > kPanelChannels || (is_paged && is_biased) ? 2 : is_paged || is_biased ? 3 : 4;
}

// Each takes registers that a call without it should keep.
enum class Extra : uint8_t { kNone, kMask, kBias };

struct Arguments {
  ptx::TensorMap maps[2];  // Of k and v, unless they lie in pages.
  mma::ForwardParameters parameters;
  mma::FewSequences few;
};

template <class T, int kColumns, bool kPaged>
struct Storage {
  static constexpr bool kIsNarrow = kColumns == kPanelChannels;
  // Gathered rows pass through L1, so the stages must leave it some of the memory.
  using Keys = std::conditional_t<kPaged, GatheredStream<T, kColumns, kIsNarrow ? 3 : 2>,
                                  Stream<T, kColumns, 2, kIsNarrow ? 2 : 3, SharedMask>>;

  Tile<T, kColumns> q;
  typename Keys::Storage keys;
  Biases::Storage biases;
};

template <class T, int kColumns, bool kPaged, Extra kExtra>
__global__ void __launch_bounds__(block_threads(kPaged),
                                  resident_blocks(kColumns, kPaged, kExtra == Extra::kBias))
    decode_kernel(const __grid_constant__ Arguments arguments) {
  using Keys = typename Storage<T, kColumns, kPaged>::Keys;
  constexpr bool kBiased = kExtra == Extra::kBias;
  const auto& [problem, score_rule, blocks, slots, pages] = arguments.parameters;
  auto& shared = shared_storage<Storage<T, kColumns, kPaged>>();
  if constexpr (kPaged) {
    if (threadIdx.x == 0) shared.keys.init();
    __syncthreads();
  } else {
    if (threadIdx.x < 2) ptx::prefetch_map(arguments.maps[threadIdx.x]);
  }
  const mma::OwnJob own = find_own_split(blocks, arguments.few, problem);
  const mma::Job& job = own.job;
  const Span& sequence = own.sequence;
  if (!job.exists()) return;
  // From here on, keys have the coordinates of their window.
  const Window window = Window::of_keys(problem, sequence);
  const DecodedRows rows(arguments.parameters, job, sequence, window.shift);
  const Share share = rows.share(window.batch);
  SharedMask mask(kExtra == Extra::kMask ? key_gaps(problem, sequence, job.head) : Gaps{}, share);
  Keys keys = [&] {
    if constexpr (kPaged) {
      return Keys(shared.keys);
    } else {
      return Keys(shared.keys, arguments.maps, 2, share, mask);
    }
  }();
  if constexpr (kPaged) {
    if (ptx::warpgroup_index() > 0) {
      __syncthreads_and(keys.fill(problem, pages, sequence.index, share));
      return;
    }
    // Each tile would otherwise wait for its entries of the table to come from memory.
    const int64_t ahead = share.begin + int64_t{threadIdx.x} * share.step;
    if (ahead < share.end) pages.prefetch(sequence.index, ahead);
  }
  const int count = rows.queries.count;
  gather_rows(shared.q, problem.q, count, problem.head_dim, [&](int row) { return rows.q_offset(row); });
  const int position = kBiased ? first_position(problem, sequence) : 0;
  publish_tiles();

  Attender attender(shared.q, count, score_rule, problem.wants_exact_out());
  Biases biases(count);
  const auto read_biases = [&](int key) {
    biases.read([&](int row) { return rows.bias_line(row, key + first_column(), position); });
  };
  if (kBiased && warp_row() < count) read_biases(share.begin);
  for (int key = mask(share.begin); key < share.end; key = mask(key + share.step)) {
    const uint64_t masked = mask.hidden_keys(key);
    const auto hide = [&](Values& scores) {
      rows.hide(scores, key);
      hide_columns(scores, masked);
    };
    auto& tiles = keys.wait();
    auto& v = tiles[1];
    clear_rows(masked | (!kPaged && key + kTileRows > share.end ? ~uint64_t{0} << (share.end - key) : 0), v);
    attender.add(
        tiles[0], v, [&](Values& products) { rows.bound<T>(products); },
        [&](Values& scores) {
          if constexpr (kBiased) {
            biases.add_to(scores, hide);
            read_biases(key + share.step);
          } else {
            hide(scores);
          }
        },
        [](Values&, forward::RoundedSums&) {},
        [&] {
          if (kBiased) clear_rows(biases.unseen_keys(shared.biases), v);
        });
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
  const AttentionProblem& problem = arguments.parameters.problem;
  auto kernel = problem.distance_bias ? decode_kernel<T, kColumns, kPaged, Extra::kBias>
                                      : decode_kernel<T, kColumns, kPaged, Extra::kNone>;
  if constexpr (!kPaged) {
    if (problem.mask) kernel = decode_kernel<T, kColumns, kPaged, Extra::kMask>;
  }
  launch_following(
      queue, kernel,
      {arguments.parameters.blocks.count(), block_threads(kPaged), sizeof(Storage<T, kColumns, kPaged>)},
      arguments);
}

void decode(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  const mma::SplitPlan plan(problem, block_shape_of(problem, queue.device), workspace);
  const bool is_paged = problem.store.is_paged();
  const auto map_of = [&](const ConstHeadsView& view, int64_t channels) {
    return is_paged ? ptx::TensorMap{} : key_map(problem, view, channels, kTileRows);
  };
  const Arguments arguments{{map_of(problem.k, problem.head_dim), map_of(problem.v, problem.value_dim)},
                            plan.parameters(),
                            plan.few()};
  plan.run(queue, [&] {
    with_tile_type(problem, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
      is_paged ? launch_decode<T, kColumns, true>(queue, arguments)
               : launch_decode<T, kColumns, false>(queue, arguments);
    });
  });
}

bool can_decode(const AttentionProblem& problem) {
  return has_decodable_options(problem) &&
         (!problem.mask ||
          (SharedMask::suits(problem) && !problem.distance_bias && !problem.store.is_paged())) &&
         has_few_rows(problem, kTileRows) && greater(problem.head_dim, problem.value_dim) <= kMostChannels &&
         ptx::tma_can_address(problem.k, key_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.v, key_shape(problem, problem.value_dim));
}

}  // namespace
}  // namespace hopper::narrow

bool has_decodable_options(const AttentionProblem& problem) {
  return problem.k.element_size == 2 && !problem.has_dropout && !problem.channel_scale &&
         mma::fits_ampere_tiles(problem);
}

Candidate<AttentionProblem> hopper_decoding(const AttentionProblem& problem, const DeviceInfo& device) {
  using namespace hopper::narrow;
  // A block's start is slower than on the Ampere path, which a few tiles of keys do not make up for.
  constexpr int64_t kFewestKeys = 512;
  // Its kernel for masks starts sooner than the Ampere path's, but then it is slower.
  constexpr int64_t kMostMaskedHeads = 32;
  if (problem.mask && (problem.batch_invariant || problem.batch * problem.kv_heads > kMostMaskedHeads))
    return std::nullopt;
  if (!can_decode(problem) ||
      (!problem.batch_invariant && lesser(mma::key_span(problem), typical_keys(problem)) < kFewestKeys))
    return std::nullopt;
  const mma::SplitPlan plan(problem, block_shape_of(problem, device));
  constexpr const char* kName = "hopper_decode";
  return problem.mask ? offer_after<decode, Lookup::kKeyGaps>(kName, plan.workspace_size())
                      : offer_after<decode, Lookup::kNothing>(kName, plan.workspace_size());
}

}  // namespace seqkern::cuda
