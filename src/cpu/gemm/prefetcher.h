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

  // Fetches the next rows of each stream.
  SEQKERN_HOST_INLINE void advance(int rows) {
    for (Stream& stream : streams_) {
      for (int row = 0; row < rows && stream.rows_left > 0;
           ++row, --stream.rows_left, stream.next += stream.pitch) {
        if (stream.listed) stream.next = *stream.listed++;
        for (int64_t byte = 0; byte < stream.row_bytes; byte += kCacheLine)
          __builtin_prefetch(stream.next + byte, 0, 2);
      }
    }
  }

 private:
  struct Stream {
    const char* next = nullptr;
    int64_t pitch = 0;
    int64_t row_bytes = 0;
    int64_t rows_left = 0;
    const char* const* listed = nullptr;
  };

  Stream streams_[kStreams];
};

}  // namespace seqkern::cpu::SEQKERN_ISA
