// Decoding where the values are the first channels of wide keys, so that one tile serves both products.
//
// A tile's result fills the registers of two warpgroups. The scorer also computes the weights, and hands them
// to the loader in the layout that both need. The loader spends that time on fetching keys.
#include "cuda/attention/hopper/narrow/attender.cuh"
#include "cuda/attention/hopper/narrow/decode.h"
#include "cuda/attention/hopper/narrow/decoded_rows.cuh"
#include "cuda/attention/hopper/narrow/gathered_stream.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/lookup.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/few_sequences.cuh"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/split_plan.h"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace hopper::narrow {
namespace {

constexpr int kKeyChannels = 576;
constexpr int kOwnChannels = 256;  // Of the result, for each warpgroup.
constexpr int kStages = 2;         // With the queries, they fill the shared memory.

// Named barriers of both warpgroups.
enum : uint8_t { kHandedOver = 1, kTakenOver, kStageRead };

struct Arguments {
  ptx::TensorMap map;  // Of k, in boxes of a warp's rows.
  bool has_map;
  mma::ForwardParameters parameters;
  mma::FewSequences few;
};

template <class T>
struct Storage {
  Tile<T, kKeyChannels> q;
  Tile<T, kKeyChannels> keys[kStages];
  uint4 weights[sizeof(Pairs) / sizeof(uint4)][kThreads];
  float2 corrections[kThreads];
  mma::SplitResults::Row totals[kTileRows];
  ptx::Mbarrier q_loaded;
  ptx::Mbarrier loaded[kStages];
};

// The row of a tile that a thread finds for its warp to gather.
__device__ __forceinline__ int found_row() {
  return threadIdx.x % kThreads / kWarpSize * kWarpRows + threadIdx.x % kWarpRows;
}

template <class T>
class KeyLoader {
 public:
  __device__ __forceinline__ KeyLoader(const Arguments& arguments, const DecodedRows& rows,
                                       const Share& share)
      : arguments_(arguments), rows_(rows), share_(share), key_(share.begin), place_(place_of(key_)) {
    advance();
  }

  __device__ __forceinline__ void load(Storage<T>& shared, int stage) {
    if (key_ - share_.step >= share_.end) return;
    const int channels = static_cast<int>(rows_.parameters.problem.head_dim);
    fetch_tile<kWarpRows>(shared.keys[stage], first_row_, own_row_, channels,
                          arguments_.has_map ? &arguments_.map : nullptr, own_place_, share_.head,
                          shared.loaded[stage]);
    advance();
    // Two stages of gathered rows would leave the memory idle while a tile is scored.
    if (!arguments_.has_map && own_row_ && threadIdx.x % kWarpSize < kWarpRows)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(own_row_), "r"(2 * channels));
  }

  // Whether a row of this thread's was in a page outside the pool.
  __device__ __forceinline__ bool has_missed() const { return has_missed_; }

 private:
  __device__ __forceinline__ bool is_paged() const { return rows_.parameters.pages.entries != nullptr; }

  __device__ __forceinline__ PageTable::Place place_of(int first_key) const {
    const int key = first_key + found_row();
    if (!is_paged()) return {key < share_.end ? share_.item : -1, key};
    return rows_.parameters.pages.place(rows_.sequence.index, key, key < share_.end);
  }

  // The table is read yet another step ahead.
  __device__ __forceinline__ void advance() {
    const ConstHeadsView& k = rows_.parameters.problem.k;
    const bool exists = is_paged() ? rows_.parameters.pages.is_in_pool(place_.page) : place_.page >= 0;
    has_missed_ |= !exists && key_ + found_row() < share_.end;
    own_row_ =
        exists ? static_cast<const T*>(k.data) + k.offset(place_.page, share_.head, place_.token) : nullptr;
    own_place_ = place_;
    key_ += share_.step;
    place_ = place_of(key_);
  }

  const Arguments& arguments_;
  const DecodedRows& rows_;
  const Share& share_;
  int first_row_ = warp_row();
  int key_;  // Of place_.
  PageTable::Place place_;
  PageTable::Place own_place_;  // Of own_row_.
  const T* own_row_;
  bool has_missed_ = false;
};

template <class T>
__device__ __forceinline__ void run_scorer(Storage<T>& shared, const DecodedRows& rows, const Share& share) {
  const auto& [problem, score_rule, blocks, slots, pages] = rows.parameters;
  const int thread = threadIdx.x % kThreads;
  const T* q = static_cast<const T*>(problem.q.data) + rows.q_offset(found_row());
  gather_tile<kWarpRows>(shared.q, warp_row(), found_row() < rows.queries.count ? q : nullptr,
                         problem.head_dim, shared.q_loaded);
  shared.q_loaded.wait(0);

  Weigher<T> weigher(rows.queries.count, score_rule, problem.wants_exact_out());
  float sums[kOwnChannels / 2] = {};
  ptx::RingPosition<kStages> at;
  for (int key = share.begin; key < share.end; key += share.step, at.advance()) {
    shared.loaded[at.stage].wait(at.lap);
    Values scores;
    start_dot_products(scores, shared.q, shared.keys[at.stage]);
    finish_products(scores);
    float corrections[4] = {1, 1, 1, 1};
    weigher.weigh(
        scores, [&](Values& products) { rows.bound<T>(products); }, [&](Values& own) { rows.hide(own, key); },
        [](Values&, forward::RoundedSums&) {}, sums, corrections);

    if (key != share.begin) ptx::named_sync(kTakenOver, 2 * kThreads);
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4) {
      const uint32_t* pairs = weigher.weights + i;
      shared.weights[i / 4][thread] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    shared.corrections[thread] = {corrections[0], corrections[2]};
    ptx::pin(sums);
    start_weighted_sum(sums, weigher.weights, shared.keys[at.stage], 0, true);
    ptx::named_sync(kHandedOver, 2 * kThreads);
    finish_products(sums, weigher.weights);
    ptx::named_arrive(kStageRead, 2 * kThreads);
  }

  const bool has_pages = __syncthreads_and(rows.may_have_pages());
  mma::SplitResults::Row totals[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    totals[row] = weigher.totals(row, validity(problem, rows.sequence.valid && has_pages));
    if (first_column() == 0) shared.totals[tile_row(row)] = totals[row];
  }
  ptx::named_sync(kHandedOver, 2 * kThreads);
#pragma unroll
  for (int row = 0; row < 2; ++row) rows.write<T>(sums, row, totals[row]);
}

template <class T>
__device__ __forceinline__ void run_loader(Storage<T>& shared, const Arguments& arguments,
                                           const DecodedRows& rows, const Share& share) {
  const int thread = threadIdx.x % kThreads;
  KeyLoader<T> loader(arguments, rows, share);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) loader.load(shared, stage);

  float sums[kOwnChannels / 2] = {};
  ptx::RingPosition<kStages> at;
  for (int key = share.begin; key < share.end; key += share.step, at.advance()) {
    ptx::named_sync(kHandedOver, 2 * kThreads);
    Pairs weights;
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4)
      reinterpret_cast<uint4&>(weights[i]) = shared.weights[i / 4][thread];
    const float2 corrections = shared.corrections[thread];
    if (__any_sync(kAllLanes, corrections.x != 1 || corrections.y != 1)) {
#pragma unroll
      for (int i = 0; i < kOwnChannels / 2; ++i) sums[i] *= row_of(i) == 0 ? corrections.x : corrections.y;
    }
    ptx::pin(sums);
    start_weighted_sum(sums, weights, shared.keys[at.stage], kOwnChannels, true);
    if (key + share.step < share.end) ptx::named_arrive(kTakenOver, 2 * kThreads);
    finish_products(sums, weights);
    ptx::named_sync(kStageRead, 2 * kThreads);
    loader.load(shared, at.stage);
  }

  __syncthreads_and(!loader.has_missed());
  ptx::named_sync(kHandedOver, 2 * kThreads);
#pragma unroll
  for (int row = 0; row < 2; ++row) rows.write<T>(sums, row, shared.totals[tile_row(row)], kOwnChannels);
}

template <class T>
__global__ void __launch_bounds__(2 * kThreads, 1)
    latent_kernel(const __grid_constant__ Arguments arguments) {
  const mma::ForwardParameters& parameters = arguments.parameters;
  auto& shared = shared_storage<Storage<T>>();
  if (threadIdx.x == 0) {
    if (arguments.has_map) ptx::prefetch_map(arguments.map);
    shared.q_loaded.init(kThreads);
    for (ptx::Mbarrier& barrier : shared.loaded) barrier.init(kThreads);
  }
  __syncthreads();
  const auto [job, sequence] = find_own_split(parameters.blocks, arguments.few, parameters.problem);
  if (!job.exists()) return;
  const DecodedRows rows(parameters, job, sequence);
  const Share share = rows.share(sequence.k_origin);
  if (ptx::warpgroup_index() == 0) {
    run_loader(shared, arguments, rows, share);
  } else {
    run_scorer(shared, rows, share);
  }
}

mma::BlockShape block_shape_of(const DeviceInfo& device) {
  const int64_t count = device.multiprocessors;
  return {kTileRows, kTileRows, 1, true, {count, count, count, 2}, true};
}

void decode(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  // The choice of a kernel cannot go by addresses.
  if (problem.v.data != problem.k.data) return launch_ampere_attention(queue, problem, workspace);
  const mma::SplitPlan plan(problem, block_shape_of(queue.device), workspace);
  const bool has_map = !problem.packing.kv_starts &&
                       (!problem.store.is_paged() || problem.store.page_size >= kWarpRows) &&
                       ptx::tma_can_address(problem.k, key_shape(problem, problem.head_dim));
  const Arguments arguments{
      has_map ? key_map(problem, problem.k, problem.head_dim, kWarpRows) : ptx::TensorMap{}, has_map,
      plan.parameters(), plan.few()};
  plan.run(queue, [&] {
    launch_following(queue, problem.dtype == DType::kF16 ? latent_kernel<Float16> : latent_kernel<BFloat16>,
                     {plan.parameters().blocks.count(), 2 * kThreads, sizeof(Storage<Float16>)}, arguments);
  });
}

bool values_may_be_in_keys(const AttentionProblem& problem) {
  const ConstHeadsView& k = problem.k;
  const ConstHeadsView& v = problem.v;
  return problem.value_dim < problem.head_dim && v.batch_stride == k.batch_stride &&
         v.head_stride == k.head_stride && v.token_stride == k.token_stride;
}

// With many queries for a head, keys in order are better served by a kernel that does not group the heads.
bool suits_queries(const AttentionProblem& problem) {
  if (problem.batch_invariant)
    return most_queries(problem) <= greater(kFewPackedRows / problem.group_size(), 1);
  return problem.store.is_paged() || is_decoding_step(problem) || most_queries(problem) <= kTileRows;
}

}  // namespace
}  // namespace hopper::narrow

Candidate<AttentionProblem> latent_decoding(const AttentionProblem& problem, const DeviceInfo& device) {
  using namespace hopper::narrow;
  if (!mma::is_wide(problem) || problem.head_dim > kKeyChannels || problem.value_dim > 2 * kOwnChannels ||
      !has_decodable_options(problem) || problem.distance_bias || !values_may_be_in_keys(problem) ||
      !suits_queries(problem))
    return std::nullopt;
  const mma::SplitPlan plan(problem, block_shape_of(device));
  return offer_after<decode, Lookup::kNothing>(
      "hopper_latent",
      std::max(plan.workspace_size(), ampere_attention(problem, device).value().workspace_size));
}

}  // namespace seqkern::cuda
