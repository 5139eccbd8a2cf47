#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>
#include <span>

namespace seqkern::test {

// Bytes between two pages that fault, flush against one of them. Sanitizers miss what vector code reads.
class GuardedMemory {
 public:
  GuardedMemory(size_t size, bool at_end) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t room = (size + page - 1) / page * page;
    mapped_ = room + 2 * page;
    mapping_ = mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    auto* first = static_cast<unsigned char*>(mapping_) + page;
    mprotect(first, room, PROT_READ | PROT_WRITE);
    bytes_ = {first + (at_end ? room - size : 0), size};
  }

  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(mapping_, mapped_); }

  std::span<unsigned char> bytes() const { return bytes_; }

 private:
  void* mapping_;
  size_t mapped_;
  std::span<unsigned char> bytes_;
};

}  // namespace seqkern::test
