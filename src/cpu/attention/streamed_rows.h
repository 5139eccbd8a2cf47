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
  }

  void note_next(const KeyList& list, Range run, KeyPlace place) {
    rows_[1 - present_].set(run, list.row_in(view_, place), view_.token_stride * view_.element_size);
    if (const ConstHeadsView& scales = scales_.rows)
      scale_rows_[1 - present_].set(run, list.row_in(scales, place),
                                    scales.token_stride * scales.element_size);
    next_keys_ = run.end;
  }

  // What the present tile's 8-bit rows are to be multiplied by.
  const Real* factors(int64_t keys) {
    if (!scales_.rows) return factors_;
    for (int64_t key = 0; key < next_keys_; ++key) __builtin_prefetch(scale_rows_[1 - present_][key]);
    for (int64_t key = 0; key < keys; ++key)
      factors_[key] = *reinterpret_cast<const float*>(scale_rows_[present_][key]);
    return factors_;
  }

  // Calls body(a StreamedTile) for the present tile. Unless `is_seen` is null, the keys for which it is 0
  // count as zero.
  template <class Body>
  void with_tile(int64_t keys, int64_t query_rows, const Real* is_seen, Body body) {
    TileRows& rows = rows_[present_];
    rows.pad(keys);
    NextTile next;
    if (next_keys_ > 0) {
      rows_[1 - present_].pad(next_keys_);
      next = {view_, rows_[1 - present_], channels_, query_rows};
    }
    if (in_place_) {
      for (int64_t key = 0; is_seen && key < keys; ++key)
        rows.replace(key, is_seen[key] == 0 ? static_cast<const void*>(copy_.data) : rows[key]);
      return with_cache_type<Real>(view_.dtype, [&]<class Stored>(Stored) {
        body(StreamedTile<Stored>{rows, keys, channels_, next});
      });
    }
    copy(keys, is_seen);
    body(StreamedTile<Real>{rows, keys, padded(), next});
  }

 private:
  [[gnu::noinline]] void copy(int64_t keys, const Real* is_seen) {
    TileRows& rows = rows_[present_];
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
  TileRows scale_rows_[2];
  Real factors_[kKeys];
  const ConstHeadsView& view_;
  const RowScales& scales_;
  int64_t channels_;
  int64_t next_keys_ = 0;
  int present_ = 0;
  bool in_place_;
  Matrix<Real> copy_;  // In place, one row of zeros.
};

}  // namespace seqkern::cpu::SEQKERN_ISA
