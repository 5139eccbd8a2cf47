// Brings what a kernel will read next into the level 2 cache, a little at a time between its microkernels.
//
// Prefetching it all at once would stall as reading it does: a core awaits only a few lines at a time.
#pragma once

#include "cpu/gemm/matrix.h"

namespace seqkern::cpu::SEQKERN_ISA {

class Prefetcher {
 public:
  static constexpr int kStreams = 3;

  // Replaces what a stream fetches by `rows` rows of a tensor with `channels` channels, starting at `first`.
  template <class View>
  void follow(int stream, const View& view, const void* first, int64_t rows, int64_t channels) {
    streams_[stream] = {static_cast<const char*>(first), view.token_stride * view.element_size,
                        channels * view.element_size, view.channel_stride == 1 ? rows : 0};
  }

  // The same for rows that lie anywhere. The list must outlast the stream.
  template <class View>
  void follow_listed(int stream, const View& view, const char* const* listed, int64_t rows,
                     int64_t channels) {
    follow(stream, view, view.data, rows, channels);
    streams_[stream].listed = listed;
  }

  // The first stream speaks for all: keys and values share their pages.
  bool has_listed_rows() const { return streams_[0].listed && streams_[0].rows_left > 0; }

  // Puts these rows of a tensor, which may be absent, on top of a backlog of what is needed only once.
  template <class View>
  void add_to_backlog(const View& view, int64_t origin, Range heads, Range tokens, int64_t channels) {
    if (!view || view.channel_stride != 1 || tokens.empty() || backlog_size_ == kMostInBacklog) return;
    const auto* first = static_cast<const char*>(view.at(origin, heads.begin, tokens.begin));
    const int64_t size = view.element_size;
    backlog_[backlog_size_++] = {{first, view.token_stride * size, channels * size, tokens.size()},
                                 tokens.size(),
                                 heads.size(),
                                 view.head_stride * size};
  }

  void drop_backlog() { backlog_size_ = 0; }

  // Fetches the next rows of each stream, and of the backlog.
  SEQKERN_HOST_INLINE void advance(int rows) {
    for (Stream& stream : streams_) stream.advance(rows);
    if (backlog_size_ > 0 && !backlog_[backlog_size_ - 1].advance(rows)) --backlog_size_;
  }

 private:
  static constexpr int kMostInBacklog = 8;

  struct Stream {
    const char* next = nullptr;
    int64_t pitch = 0;
    int64_t row_bytes = 0;
    int64_t rows_left = 0;
    const char* const* listed = nullptr;

    SEQKERN_HOST_INLINE void advance(int rows) {
      for (int row = 0; row < rows && rows_left > 0; ++row, --rows_left, next += pitch) {
        if (listed) next = *listed++;
        for (int64_t byte = 0; byte < row_bytes; byte += kCacheLine) __builtin_prefetch(next + byte, 0, 2);
      }
    }
  };

  // The same tokens in several heads.
  struct Heads {
    Stream stream;
    int64_t tokens;
    int64_t heads_left;
    int64_t head_pitch;

    // Tells whether more is left.
    SEQKERN_HOST_INLINE bool advance(int rows) {
      stream.advance(rows);
      if (stream.rows_left > 0) return true;
      stream.next += head_pitch - tokens * stream.pitch;
      stream.rows_left = tokens;
      return --heads_left > 0;
    }
  };

  Stream streams_[kStreams];
  int backlog_size_ = 0;
  Heads backlog_[kMostInBacklog];
};

}  // namespace seqkern::cpu::SEQKERN_ISA
