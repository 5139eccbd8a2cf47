#pragma once

#include <cstddef>

namespace seqkern {

class Backend;

inline constexpr size_t kWorkspaceAlignment = 256;

// A back end's choice for a problem. It serves every problem with the same layouts, options and alignment.
template <class Problem>
struct Kernel {
  const char* name;
  size_t workspace_size;
  // `backend` is the one that made the choice. Allocates nothing and does not wait for a device.
  void (*run)(const Backend& backend, const Problem& problem, std::byte* workspace);
};

}  // namespace seqkern
