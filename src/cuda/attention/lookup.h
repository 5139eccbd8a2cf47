// What the back end looks up in a mask or a distance bias before it calls a family's launcher.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// Each is a launch, which shows in a step of decoding. run_on_device makes both.
enum class Lookup : uint8_t { kNothing, kKeyGaps, kTilesAndKeyGaps };

void run_forward_on_device(const Backend& backend, Launcher<AttentionProblem> launcher, Lookup lookup,
                           const AttentionProblem& problem, std::byte* workspace);

template <Launcher<AttentionProblem> kLauncher, Lookup kLookup>
Kernel<AttentionProblem> offer_after(const char* name, size_t workspace_size) {
  return {name, workspace_size,
          [](const Backend& backend, const AttentionProblem& problem, std::byte* workspace) {
            run_forward_on_device(backend, kLauncher, kLookup, problem, workspace);
          }};
}

}  // namespace seqkern::cuda
