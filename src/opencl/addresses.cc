#include "opencl/addresses.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <unordered_map>
#include <utility>
#include <vector>

namespace seqkern::opencl {
namespace {

// An address is kFirst + (slot << kOffsetBits) + offset: above all of the host's, and below 2^62.
constexpr int kOffsetBits = 40;
constexpr uintptr_t kFirst = uintptr_t{1} << 61;
constexpr uintptr_t kSlots = kFirst >> kOffsetBits;

struct Slot {
  cl_mem memory;
  cl_context context;
  std::vector<std::pair<int64_t, int64_t>> uses;  // The offset and size of each.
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

int64_t offset_at(const void* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % (uintptr_t{1} << kOffsetBits));
}

}  // namespace

void* give_address(cl_mem memory) {
  const auto parent = ask<cl_mem>(api().GetMemObjectInfo, memory, CL_MEM_ASSOCIATED_MEMOBJECT);
  const auto offset = ask<size_t>(api().GetMemObjectInfo, memory, CL_MEM_OFFSET);
  const cl_mem whole = parent ? parent : memory;
  const auto size = static_cast<int64_t>(ask<size_t>(api().GetMemObjectInfo, whole, CL_MEM_SIZE));
  kCheck.value(size >> kOffsetBits == 0, "a buffer has ", size, " bytes, expected fewer than 2^",
               kOffsetBits);
  // A device may use the host's memory in place, and kernels judge alignment by the offset alone.
  const auto host = ask<void*>(api().GetMemObjectInfo, whole, CL_MEM_HOST_PTR);
  kCheck.value(reinterpret_cast<uintptr_t>(host) % kKernelAlignment == 0, "a buffer uses host memory at ",
               host, " (CL_MEM_USE_HOST_PTR), expected a multiple of ", kKernelAlignment);
  const auto own_size = ask<size_t>(api().GetMemObjectInfo, memory, CL_MEM_SIZE);
  const auto context = ask<cl_context>(api().GetMemObjectInfo, whole, CL_MEM_CONTEXT);

  Table& known = table();
  const std::lock_guard lock(known.mutex);
  if (!known.slot_of.contains(whole)) {
    if (known.slots.size() == kSlots) throw std::bad_alloc();
    while (known.slots.contains(known.last = (known.last + 1) % kSlots)) {
    }
    known.slots[known.last] = {whole, context, {}};
    known.slot_of[whole] = known.last;
  }
  const uintptr_t slot = known.slot_of[whole];
  known.slots[slot].uses.emplace_back(offset, own_size);
  return reinterpret_cast<void*>(kFirst + (slot << kOffsetBits) + offset);
}

void forget_address(const void* address, size_t size) noexcept {
  Table& known = table();
  const std::lock_guard lock(known.mutex);
  const auto found = known.slots.find(slot_at(address));
  auto& uses = found->second.uses;
  uses.erase(std::ranges::find(uses, std::pair{offset_at(address), static_cast<int64_t>(size)}));
  if (!uses.empty()) return;
  known.slot_of.erase(found->second.memory);
  known.slots.erase(found);
}

Location locate(const void* address) {
  Table& known = table();
  const std::lock_guard lock(known.mutex);
  const auto found = known.slots.find(slot_at(address));
  if (found == known.slots.end()) return {};
  return {found->second.memory, offset_at(address)};
}

bool is_inside_buffer(cl_context context, const void* address, int64_t begin, int64_t end) {
  Table& known = table();
  const std::lock_guard lock(known.mutex);
  const auto found = known.slots.find(slot_at(address));
  if (found == known.slots.end() || found->second.context != context) return false;
  return std::ranges::any_of(found->second.uses, [&](const auto& use) {
    const int64_t offset = offset_at(address) - use.first;
    return offset + begin >= 0 && offset + end <= use.second;
  });
}

}  // namespace seqkern::opencl
