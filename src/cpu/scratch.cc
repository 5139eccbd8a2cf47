#include "cpu/scratch.h"

#include <memory>
#include <new>

#include "backend/kernel.h"
#include "cpu/huge_pages.h"

namespace seqkern::cpu {
namespace {

constexpr size_t kMostKept = size_t{64} << 20;
constexpr std::align_val_t kAlignment{kWorkspaceAlignment};

struct Free {
  void operator()(std::byte* memory) const { operator delete(memory, kAlignment); }
};

struct Kept {
  std::unique_ptr<std::byte, Free> memory;
  size_t size = 0;
  bool in_use = false;  // A caller's parallel-for may start another call on this thread while it waits.
};

thread_local Kept kept;

std::byte* allocate(size_t bytes) {
  auto* memory = static_cast<std::byte*>(operator new(bytes, kAlignment));
  if (bytes > kMostKept) ask_for_huge_pages(memory, bytes);
  return memory;
}

}  // namespace

std::byte* acquire_scratch(size_t bytes) {
  if (kept.in_use || bytes > kMostKept) return allocate(bytes);
  if (bytes > kept.size) {
    kept = {};  // Frees the old one first.
    kept = {{allocate(bytes), Free{}}, bytes};
  }
  kept.in_use = true;
  return kept.memory.get();
}

void release_scratch(std::byte* memory) noexcept {
  if (memory == kept.memory.get()) {
    kept.in_use = false;
  } else {
    Free{}(memory);
  }
}

}  // namespace seqkern::cpu
