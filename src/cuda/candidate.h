// How a family of kernels offers itself for a problem.
#pragma once

#include <cstddef>
#include <optional>

#include "backend/kernel.h"
#include "cuda/device.h"

namespace seqkern::cuda {

// Queues a problem's kernels. Every address in the problem is on the device, those of its small vectors too.
// The workspace may hold anything. The addresses may be better aligned than when the launcher was chosen.
template <class Problem>
using Launcher = void (*)(const Queue& queue, const Problem& problem, std::byte* workspace);

// Empty if the family cannot serve the problem.
template <class Problem>
using Candidate = std::optional<Kernel<Problem>>;

// Makes the back end's device current, sends over the small vectors that are on the host, and launches.
template <class Problem>
void run_on_device(const Backend& backend, Launcher<Problem> launcher, const Problem& problem,
                   std::byte* workspace);

template <class Problem, Launcher<Problem> kLauncher>
Kernel<Problem> offer(const char* name, size_t workspace_size = 0) {
  return {name, workspace_size, [](const Backend& backend, const Problem& problem, std::byte* workspace) {
            run_on_device(backend, kLauncher, problem, workspace);
          }};
}

}  // namespace seqkern::cuda
