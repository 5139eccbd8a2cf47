// A list that is filled and thinned out without branches on the data, which would be mispredicted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace seqkern::beam {

template <class T>
class Shortlist {
 public:
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return room_.data(); }
  T* end() { return begin() + size_; }
  const T* begin() const { return room_.data(); }
  const T* end() const { return begin() + size_; }
  T& operator[](size_t index) { return room_[index]; }

  void clear() { size_ = 0; }

  // Calls fill(add_if), which may call add_if(passes, the members of a T) up to `most` times. A whole T would
  // be copied in wider pieces than it was written in, which stalls the processor.
  template <class Fill>
  [[gnu::always_inline]] void append(size_t most, const Fill& fill) {
    if (room_.size() < size_ + most) [[unlikely]]
      room_.resize(2 * (size_ + most));
    T* next = end();
    fill([&](bool passes, auto... members) {
      *next = T{members...};
      next += passes;
    });
    size_ = next - begin();
  }

  // Starts afresh, with a call of offer(index, add_if) for each index below `count`.
  template <class Offer>
  [[gnu::always_inline]] void assign(size_t count, const Offer& offer) {
    clear();
    append(count, [&](const auto& add_if) {
      for (size_t index = 0; index < count; ++index) offer(static_cast<int32_t>(index), add_if);
    });
  }

  template <class Passes>
  void keep_if(const Passes& passes) {
    T* next = begin();
    for (const T value : *this) {
      *next = value;
      next += passes(value);
    }
    size_ = next - begin();
  }

 private:
  std::vector<T> room_;
  size_t size_ = 0;
};

}  // namespace seqkern::beam
