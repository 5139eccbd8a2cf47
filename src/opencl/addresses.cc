#include "opencl/addresses.h"

#include <mutex>
#include <new>
#include <unordered_map>

namespace seqkern::opencl {
namespace {

// An address is kFirst + (slot << kOffsetBits) + offset: above all of the host's, and below 2^62.
constexpr int kOffsetBits = 40;
constexpr uintptr_t kFirst = uintptr_t{1} << 61;
constexpr uintptr_t kSlots = kFirst >> kOffsetBits;

struct Slot {
  Location buffer;
  int64_t uses = 0;
};

struct Table {
  std::mutex mutex;
  std::unordered_map<uintptr_t, Slot> slots;
  std::unordered_map<cl_mem, uintptr_t> slot_of;
  uintptr_t last = 0;  // Slots go round, so that a stale address is likely to stand for nothing.
};

// Never destroyed: static buffers may outlive it.
Table& table() {
  static auto& the_table = *new Table;
  return the_table;
}

uintptr_t slot_at(const void* address) {
  return (reinterpret_cast<uintptr_t>(address) - kFirst) >> kOffsetBits;
}

}  // namespace

void* give_address(cl_mem memory) {
  const auto parent = ask<cl_mem>(api().GetMemObjectInfo, memory, CL_MEM_ASSOCIATED_MEMOBJECT);
  const auto offset = ask<size_t>(api().GetMemObjectInfo, memory, CL_MEM_OFFSET);
  const cl_mem whole = parent ? parent : memory;
  const auto size = static_cast<int64_t>(ask<size_t>(api().GetMemObjectInfo, whole, CL_MEM_SIZE));
  kCheck.value(size >> kOffsetBits == 0, "a buffer has ", size, " bytes, expected fewer than 2^",
               kOffsetBits);
  const auto context = ask<cl_context>(api().GetMemObjectInfo, whole, CL_MEM_CONTEXT);

  Table& known = table();
  const std::lock_guard lock(known.mutex);
  if (!known.slot_of.contains(whole)) {
    if (known.slots.size() == kSlots) throw std::bad_alloc();
    while (known.slots.contains(known.last = (known.last + 1) % kSlots)) {
    }
    known.slots[known.last].buffer = {whole, 0, size, context};
    known.slot_of[whole] = known.last;
  }
  const uintptr_t slot = known.slot_of[whole];
  ++known.slots[slot].uses;
  return reinterpret_cast<void*>(kFirst + (slot << kOffsetBits) + offset);
}

void forget_address(const void* address) noexcept {
  Table& known = table();
  const std::lock_guard lock(known.mutex);
  const auto found = known.slots.find(slot_at(address));
  if (--found->second.uses > 0) return;
  known.slot_of.erase(found->second.buffer.memory);
  known.slots.erase(found);
}

Location locate(const void* address) {
  Table& known = table();
  const std::lock_guard lock(known.mutex);
  const auto found = known.slots.find(slot_at(address));
  if (found == known.slots.end()) return {};
  Location location = found->second.buffer;
  location.offset =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % (uintptr_t{1} << kOffsetBits));
  return location;
}

}  // namespace seqkern::opencl
