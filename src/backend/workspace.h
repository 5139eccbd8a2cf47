#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/kernel.h"
#include "core/inline.h"

namespace seqkern {

// Hands out the pieces of a workspace. Without memory it only adds up their sizes, so that one piece of code
// both sizes a workspace and lays it out.
class WorkspaceCarver {
 public:
  SEQKERN_HOST_INLINE explicit WorkspaceCarver(std::byte* memory = nullptr) : memory_(memory) {}

  // Room for `count` times `times` elements.
  template <class T>
  SEQKERN_HOST_INLINE T* take(int64_t count, int64_t times = 1) {
    T* piece = memory_ ? reinterpret_cast<T*>(memory_ + size_) : nullptr;
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, times, &bytes) || bytes > (kLimit - size_) / sizeof(T))
      throw_too_large();
    size_ += (bytes * sizeof(T) + kWorkspaceAlignment - 1) / kWorkspaceAlignment * kWorkspaceAlignment;
    return piece;
  }

  SEQKERN_HOST_INLINE size_t size() const { return size_; }

 private:
  static constexpr size_t kLimit = size_t{1} << 62;

  [[noreturn]] static void throw_too_large();

  std::byte* memory_;
  size_t size_ = 0;
};

}  // namespace seqkern
