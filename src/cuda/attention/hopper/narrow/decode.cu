// Decoding. The queries of all heads that share their keys are the rows of one tile, with the head varying
// fastest.
#include "cuda/attention/hopper/narrow/decode.h"

#include "cuda/attention/hopper/narrow/attender.cuh"
#include "cuda/attention/hopper/narrow/slots.cuh"
#include "cuda/attention/hopper/shapes.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/waves.h"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace hopper::narrow {
namespace {

// Their stages fill a multiprocessor's shared memory.
template <int kColumns>
constexpr int kResidentBlocks = kColumns == kPanelChannels ? 4 : 2;

struct Arguments {
  ptx::TensorMap streamed[2];  // k and v.
  mma::ForwardParameters parameters;
};

template <class T, int kColumns>
struct Storage {
  using Keys = Stream<T, kColumns, 2, kColumns == kPanelChannels ? 2 : 3>;

  Tile<T, kColumns> q;
  typename Keys::Storage keys;
};

template <class T, int kCount>
__device__ __forceinline__ void write_row(const float (&sums)[kCount], int row, mma::SplitResults::Row totals,
                                          const AttentionProblem& problem, const Scaling& scaling,
                                          const mma::PackedQueries& queries) {
  const int head = queries.head(tile_row(row));
  const int query = queries.query(tile_row(row));
  const float factor = row_normaliser(totals.sum);
  T* out = static_cast<T*>(problem.out.at(queries.item, head, query)) + first_column();
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 4) {
    if (column_of(i) >= problem.value_dim) break;
    const float2 pair{sums[i], sums[i + 1]};
    if (problem.out.dtype == problem.dtype)
      *reinterpret_cast<uint32_t*>(out + column_of(i)) = pack<T>(pair.x * factor, pair.y * factor);
    if (!problem.wants_exact_out()) continue;
    const HeadsView& view = exact_view(problem);
    store_exact_pair<T>(view, view.offset(queries.item, head, query) + first_column() + column_of(i),
                        pair * row_normaliser(totals.rounded_sum), pair * factor);
  }
  if (problem.lse && first_column() == 0)
    *static_cast<float*>(problem.lse.at(queries.item, head, query)) =
        row_lse(totals.maximum, totals.sum, scaling.late, scaling.damping);
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kColumns>)
    decode_kernel(const __grid_constant__ Arguments arguments) {
  const auto& [problem, scaling, work, slots] = arguments.parameters;
  auto& shared = shared_storage<Storage<T, kColumns>>();
  if (threadIdx.x < 2) ptx::prefetch_map(arguments.streamed[threadIdx.x]);
  const mma::Job job(work);
  const auto queries = mma::PackedQueries::of(job, work, problem.q_len, kTileRows);
  ptx::follow_previous_kernel();
  const KeyPattern pattern = problem.pattern(job.item);
  const Range any = pattern.keys_of_any(queries.queries());
  const Range all = pattern.keys_of_all(queries.queries());
  const Share share{job.item, job.head, any.empty() ? 0 : static_cast<int>(any.begin) + job.split * kTileRows,
                    any.empty() ? 0 : static_cast<int>(any.end), slots.count * kTileRows};
  typename Storage<T, kColumns>::Keys keys(shared.keys, arguments.streamed, 2, share);
  gather_rows(shared.q, problem.q, queries.count, problem.head_dim,
              [&](int row) { return problem.q.offset(job.item, queries.head(row), queries.query(row)); });
  publish_tiles();

  Attender attender(shared.q, queries.count, scaling, problem.wants_exact_out());
  for (int key = share.begin; key < share.end; key += share.step) {
    auto& [k, v] = keys.wait();
    if (key + kTileRows > share.end) clear_rows(~uint64_t{0} << (share.end - key), v);
    const auto hide = [&](Values& scores) {
      if (key >= all.begin && key + kTileRows <= all.end) return;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Range visible = pattern.keys_of(queries.query(tile_row(row)));
        const int begin = static_cast<int>(visible.begin) - key - first_column();
        const int end = static_cast<int>(visible.end) - key - first_column();
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          if (row_of(i) == row && (column_of(i) < begin || column_of(i) >= end)) scores[i] = -INFINITY;
        }
      }
    };
    attender.add(k, v, hide, [](Values&, forward::RoundedSums&) {});
    keys.advance();
  }

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto totals = attender.totals(row, validity(problem, pattern));
    if (tile_row(row) >= queries.count) continue;
    if (slots.count == 1) {
      write_row<T>(attender.sums, row, totals, problem, scaling, queries);
    } else {
      const int64_t slot = queries.index(problem, tile_row(row)) * slots.count + job.split;
      write_slot(attender.sums, row, 1, slots, slot);
      if (first_column() == 0) slots.rows[slot] = totals;
    }
  }
}

mma::SplitResults slots_for(const AttentionProblem& problem, const DeviceInfo& device,
                            WorkspaceCarver& carver) {
  Waves waves{};
  with_tile_type(problem, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
    // All but one of a multiprocessor's blocks are enough to keep the memory busy.
    constexpr int64_t kResident = kResidentBlocks<kColumns>;
    waves = {kResident * device.multiprocessors, (kResident - 1) * device.multiprocessors,
             device.multiprocessors, 2};
  });
  const int count =
      waves.best_split_count(problem.batch * problem.kv_heads, ceil_div(mma::key_span(problem), kTileRows),
                             mma::most_splits(problem));
  const int64_t slots = count > 1 ? problem.batch * problem.q_heads * problem.q_len * count : 0;
  return {count, static_cast<int>(problem.value_dim), carver.take<mma::SplitResults::Row>(slots),
          carver.take<float>(slots, problem.value_dim)};
}

void decode(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  WorkspaceCarver carver(workspace);
  const mma::SplitResults slots = slots_for(problem, queue.device, carver);
  const mma::Work work{.slices = Divisor(),
                       .tiles = Divisor(),
                       .heads = Divisor(problem.kv_heads),
                       .splits = Divisor(slots.count),
                       .items = problem.batch,
                       .group = Divisor(problem.group_size())};
  const Arguments arguments{
      {ptx::make_tensor_map(problem.k, key_shape(problem, problem.head_dim), kTileRows),
       ptx::make_tensor_map(problem.v, key_shape(problem, problem.value_dim), kTileRows)},
      {problem, scaling_of(problem), work, slots}};
  with_tile_type(problem, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
    launch_following(queue, decode_kernel<T, kColumns>,
                     {work.blocks(), kThreads, sizeof(Storage<T, kColumns>)}, arguments);
  });
  if (slots.count > 1) mma::launch_split_merge(queue, arguments.parameters);
}

bool can_decode(const AttentionProblem& problem) {
  return problem.dtype != DType::kF32 && !problem.mask && problem.softcap == 0 && !problem.has_dropout &&
         !problem.channel_scale && problem.group_size() * problem.q_len <= kTileRows &&
         greater(problem.head_dim, problem.value_dim) <= kMostChannels && mma::fits_ampere_tiles(problem) &&
         ptx::tma_can_address(problem.k, key_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.v, key_shape(problem, problem.value_dim));
}

}  // namespace
}  // namespace hopper::narrow

Candidate<AttentionProblem> hopper_decoding(const AttentionProblem& problem, const DeviceInfo& device) {
  using namespace hopper::narrow;
  // A block's start is slower than on the Ampere path, which a few tiles of keys do not make up for.
  constexpr int64_t kFewestKeys = 512;
  if (!can_decode(problem) || mma::key_span(problem) < kFewestKeys) return std::nullopt;
  WorkspaceCarver sizes;
  slots_for(problem, device, sizes);
  return offer<AttentionProblem, decode>("hopper_decode", sizes.size());
}

}  // namespace seqkern::cuda
