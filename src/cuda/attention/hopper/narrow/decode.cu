// Decoding. The queries of all heads that share their keys are the rows of one tile, with the head varying
// fastest.
#include "cuda/attention/hopper/narrow/decode.h"

#include "cuda/attention/hopper/narrow/attender.cuh"
#include "cuda/attention/hopper/narrow/gathered_source.cuh"
#include "cuda/attention/hopper/narrow/slots.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/mma/split_plan.h"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace hopper::narrow {
namespace {

// Their stages fill a multiprocessor's shared memory.
template <int kColumns>
constexpr int kResidentBlocks = kColumns == kPanelChannels ? 4 : 2;

template <class Source>
struct Arguments {
  typename Source::Tensor streamed[2];  // k and v.
  mma::ForwardParameters parameters;
};

template <class T, int kColumns, class Source>
struct Storage {
  using Keys = Stream<T, kColumns, 2, kColumns == kPanelChannels ? 2 : 3, Source>;

  Tile<T, kColumns> q;
  typename Keys::Storage keys;
};

template <class T, int kCount>
__device__ __forceinline__ void write_row(const float (&sums)[kCount], int row, mma::SplitResults::Row totals,
                                          const AttentionProblem& problem, const ScoreRule& score_rule,
                                          const mma::GroupedQueries& queries) {
  const int head = queries.head(tile_row(row));
  const int query = queries.query(tile_row(row));
  const float factor = row_normaliser(totals.sum);
  T* out = static_cast<T*>(problem.out.at(queries.origin, head, query)) + first_column();
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 4) {
    if (column_of(i) >= problem.value_dim) break;
    const float2 pair{sums[i], sums[i + 1]};
    if (problem.out.dtype == problem.dtype)
      *reinterpret_cast<uint32_t*>(out + column_of(i)) = pack<T>(pair.x * factor, pair.y * factor);
    if (!problem.wants_exact_out()) continue;
    const HeadsView& view = exact_view(problem);
    store_exact_pair<T>(view, view.offset(queries.origin, head, query) + first_column() + column_of(i),
                        pair * row_normaliser(totals.rounded_sum), pair * factor);
  }
  if (problem.lse && first_column() == 0)
    *static_cast<float*>(problem.lse.at(queries.origin, head, query)) =
        row_lse(totals.maximum, totals.sum, score_rule.late, score_rule.damping);
}

template <class T, int kColumns, class Source>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kColumns>)
    decode_kernel(const __grid_constant__ Arguments<Source> arguments) {
  constexpr bool kPaged = std::is_same_v<Source, GatheredSource>;
  const auto& [problem, score_rule, blocks, slots, pages] = arguments.parameters;
  auto& shared = shared_storage<Storage<T, kColumns, Source>>();
  if constexpr (!kPaged) {
    if (threadIdx.x < 2) ptx::prefetch_map(arguments.streamed[threadIdx.x]);
  }
  const mma::Job job = mma::Job::following(blocks);
  if (!job.exists()) return;
  const Span sequence = blocks.schedule.sequence(job.item, problem);
  const auto queries = mma::GroupedQueries::of(job, sequence, blocks.group, kTileRows);
  // From here on, keys have the coordinates of their window.
  const Window window = Window::of_keys(problem, sequence);
  const KeyPattern pattern{sequence.first_shift + window.shift, sequence.last_shift + window.shift,
                           sequence.key_count + window.shift};
  const Range any = pattern.keys_of_any(queries.queries()).intersect({window.shift, INT32_MAX});
  const Range all = pattern.keys_of_all(queries.queries());
  const Share share{window.batch, job.head, static_cast<int>(any.begin) + job.split * kTileRows,
                    any.empty() ? 0 : static_cast<int>(any.end), job.splits * kTileRows};
  const auto source = [&] {
    if constexpr (kPaged) {
      // Each tile would otherwise wait for its entries of the table to come from memory.
      const int64_t ahead = share.begin + int64_t{threadIdx.x} * share.step;
      if (ahead < share.end) pages.prefetch(sequence.index, ahead);
      return Source(pages, sequence.index, job.head, share.end);
    } else {
      return Source(share.item, share.head);
    }
  };
  typename Storage<T, kColumns, Source>::Keys keys(shared.keys, arguments.streamed, 2, share, source());
  gather_rows(shared.q, problem.q, queries.count, problem.head_dim, [&](int row) {
    return problem.q.offset(queries.origin, queries.head(row), queries.query(row));
  });
  const bool has_pages = !kPaged || pages.has_pages_of(sequence, job.split, job.splits);
  publish_tiles();

  Attender attender(shared.q, queries.count, score_rule, problem.wants_exact_out());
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
    const auto bound = [&](Values& products) {
      if (arguments.parameters.score_rule.cap == 0) return;
#pragma unroll
      for (float& product : products) product = bounded<T>(arguments.parameters.score_rule, product);
    };
    attender.add(k, v, bound, hide, [](Values&, forward::RoundedSums&) {});
    keys.advance();
  }

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto totals = attender.totals(row, validity(problem, sequence.valid && has_pages));
    if (tile_row(row) >= queries.count) continue;
    if (job.splits == 1) {
      write_row<T>(attender.sums, row, totals, problem, score_rule, queries);
    } else {
      const int64_t slot =
          queries.first_slot(job, sequence, problem) + tile_row(row) * job.splits + job.split;
      write_slot(attender.sums, row, 1, slots, slot);
      if (first_column() == 0) slots.rows[slot] = totals;
    }
  }
}

mma::BlockShape block_shape_of(const AttentionProblem& problem, const DeviceInfo& device) {
  // All but one of a multiprocessor's blocks are enough to keep the memory busy.
  const int64_t resident = greater(problem.head_dim, problem.value_dim) <= kPanelChannels
                               ? kResidentBlocks<kPanelChannels>
                               : kResidentBlocks<kMostChannels>;
  const int64_t count = device.multiprocessors;
  return {kTileRows, kTileRows, 1, true, {resident * count, (resident - 1) * count, count, 2}};
}

template <class Source, class Describe>
void decode_from(const Queue& queue, const AttentionProblem& problem, std::byte* workspace,
                 Describe describe) {
  const mma::SplitPlan plan(problem, block_shape_of(problem, queue.device), workspace);
  const Arguments<Source> arguments{
      {describe(problem.k, problem.head_dim), describe(problem.v, problem.value_dim)}, plan.parameters()};
  plan.run(queue, [&] {
    with_tile_type(problem, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
      launch_following(queue, decode_kernel<T, kColumns, Source>,
                       {plan.parameters().blocks.count(), kThreads, sizeof(Storage<T, kColumns, Source>)},
                       arguments);
    });
  });
}

void decode(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  if (problem.store.is_paged()) {
    decode_from<GatheredSource>(queue, problem, workspace, [](const ConstHeadsView& view, int64_t channels) {
      return GatheredSource::Tensor{view, static_cast<int>(channels)};
    });
  } else {
    decode_from<InOrderSource>(queue, problem, workspace, [&](const ConstHeadsView& view, int64_t channels) {
      return key_map(problem, view, channels, kTileRows);
    });
  }
}

bool can_decode(const AttentionProblem& problem) {
  return problem.dtype != DType::kF32 && !problem.mask && !problem.has_dropout && !problem.channel_scale &&
         has_few_rows(problem, kTileRows) && greater(problem.head_dim, problem.value_dim) <= kMostChannels &&
         mma::fits_ampere_tiles(problem) &&
         ptx::tma_can_address(problem.k, key_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.v, key_shape(problem, problem.value_dim));
}

}  // namespace
}  // namespace hopper::narrow

Candidate<AttentionProblem> hopper_decoding(const AttentionProblem& problem, const DeviceInfo& device) {
  using namespace hopper::narrow;
  // A block's start is slower than on the Ampere path, which a few tiles of keys do not make up for.
  constexpr int64_t kFewestKeys = 512;
  if (!can_decode(problem) ||
      (!problem.batch_invariant && lesser(mma::key_span(problem), typical_keys(problem)) < kFewestKeys))
    return std::nullopt;
  const mma::SplitPlan plan(problem, block_shape_of(problem, device));
  return offer<AttentionProblem, decode>("hopper_decode", plan.workspace_size());
}

}  // namespace seqkern::cuda
