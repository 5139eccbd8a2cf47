// The keys or the values of decoding, a tile at a time: in place where their rows are whole vectors, and
// otherwise as a padded copy.
#pragma once

#include "cpu/attention/decode_products.h"
#include "cpu/attention/pattern.h"
#include "cpu/simd/bytes.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class StreamedRows {
  static constexpr int64_t kKeys = kDecodeKeys;

 public:
  StreamedRows(const ConstHeadsView& view, const RowScales& scales, int64_t channels, WorkspaceCarver& carver)
      : view_(view),
        scales_(scales),
        channels_(channels),
        in_place_(view.channel_stride == 1 && channels % kLanes<Real> == 0),
        copy_(take_staggered<Real>(carver, in_place_ ? 1 : kKeys, padded())) {}

  int64_t padded() const { return round_up(channels_, kLanes<Real>); }

  void prepare() {
    if (in_place_) clear(copy_, 1, padded());
    fill<Real>(factors_, kKeys, scales_.all);
  }

  // Makes the next tile the present one. The rows of the new next tile are then noted, a run at a time.
  void advance() {
    present_ = 1 - present_;
    next_keys_ = 0;
    scale_runs_[1 - present_].count = 0;
  }

  void note_next(const KeyList& list, Range run, KeyPlace place) {
    rows_[1 - present_].set(run, list.row_in(view_, place), view_.token_stride * view_.element_size);
    next_keys_ = run.end;
    if (!scales_.rows) return;
    ScaleRuns& runs = scale_runs_[1 - present_];
    const auto* first = static_cast<const float*>(list.row_in(scales_.rows, place));
    runs.all[runs.count++] = {run.begin, run.size(), first};
  }

  // What the present tile's 8-bit rows are to be multiplied by.
  const Real* factors(Abreast head) {
    const int64_t stride = scales_.rows.token_stride;
    const int64_t offset = head.index * scales_.rows.head_stride;
    const int64_t step = stride == 0 || stride == 1 ? kCacheLine / sizeof(float) : 1;
    const ScaleRuns& next = scale_runs_[1 - present_];
    for (int64_t index = 0; index < next.count; ++index) {
      for (int64_t key = 0; key < next.all[index].size; key += step)
        __builtin_prefetch(next.all[index].first + offset + key * stride);
    }
    const ScaleRuns& runs = scale_runs_[present_];
    for (int64_t index = 0; index < runs.count; ++index) {
      const auto [begin, size, of_first_head] = runs.all[index];
      const float* first = of_first_head + offset;
      if constexpr (std::is_same_v<Real, float>) {
        if (stride == 1 && size == kKeys) return first;
      }
      if (stride == 0) {
        fill<Real>(factors_ + begin, size, *first);
      } else if (stride == 1 && size >= kLanes<Real>) {
        read_elements(first, 1, size, factors_ + begin, 0);
      } else {
        for (int64_t key = 0; key < size; ++key) factors_[begin + key] = first[key * stride];
      }
    }
    return factors_;
  }

  // Calls body(a StreamedTile) for the present tile. Unless `is_seen` is null, the keys for which it is 0
  // count as zero.
  template <class Body>
  void with_tile(Abreast head, int64_t keys, int64_t query_rows, const Real* is_seen, Body body) {
    TileRows shifted;
    if (head.count > 1)
      shifted.assign_shifted(rows_[present_], head.index * view_.head_stride * view_.element_size);
    TileRows& rows = head.count > 1 ? shifted : rows_[present_];
    rows.pad(keys);
    NextTile next;
    if (next_keys_ > 0) {
      rows_[1 - present_].pad(next_keys_);
      // Short rows that lie far apart would crowd into a few sets of the level 1 cache.
      const bool are_long = head.count > 1 || view_.token_stride < 2 * channels_;
      next = {view_, rows_[1 - present_], channels_, query_rows, head, are_long ? fetch_ : FarFetch{}};
    }
    if (in_place_) {
      for (int64_t key = 0; is_seen && key < keys; ++key)
        rows.replace(key, is_seen[key] == 0 ? static_cast<const void*>(copy_.data) : rows[key]);
      return with_cache_type<Real>(view_.dtype, [&]<class Stored>(Stored) {
        body(StreamedTile<Stored>{rows, keys, channels_, next});
      });
    }
    copy(rows, keys, is_seen);
    body(StreamedTile<Real>{rows, keys, padded(), next});
  }

 private:
  // Where a tile's scales lie.
  struct ScaleRuns {
    struct {
      int64_t begin;
      int64_t size;
      const float* first;
    } all[kKeys];
    int64_t count = 0;
  };

  [[gnu::noinline]] void copy(TileRows& rows, int64_t keys, const Real* is_seen) {
    with_cache_type<Real>(view_.dtype, [&]<class Stored>(Stored) {
      for (int64_t key = 0; key < keys; ++key) {
        read_elements(reinterpret_cast<const Stored*>(rows[key]), view_.channel_stride,
                      is_seen && is_seen[key] == 0 ? 0 : channels_, copy_[key], padded());
      }
    });
    rows.set({0, keys}, copy_.data, copy_.pitch * static_cast<int64_t>(sizeof(Real)));
    rows.pad(keys);
  }

  TileRows rows_[2];
  Real factors_[kKeys + kLanes<Real>];
  ScaleRuns scale_runs_[2];
  const ConstHeadsView& view_;
  const RowScales& scales_;
  int64_t channels_;
  int64_t next_keys_ = 0;
  int present_ = 0;
  FarFetch fetch_ = FarFetch::best();
  bool in_place_;
  Matrix<Real> copy_;  // In place, one row of zeros.
};

}  // namespace seqkern::cpu::SEQKERN_ISA
