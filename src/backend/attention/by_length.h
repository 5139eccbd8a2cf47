// Runs a packed call as two: the sequences that suit a kernel for few queries, and then the others.
#pragma once

#include <algorithm>
#include <array>

#include "backend/attention_problem.h"
#include "backend/backend.h"

namespace seqkern {

// kFew gives those numbers of queries, from 0 on.
template <Range (*kFew)(const AttentionInputs&)>
struct ByLength {
  static bool may_need_both(const AttentionInputs& inputs) {
    const Range served = inputs.packing.served;
    return inputs.packing && served.begin == 0 && served.end > inputs.q_len && !kFew(inputs).empty() &&
           inputs.q_len >= kFew(inputs).end;
  }

  template <class Problem>
  static std::array<Problem, 2> parts(const Problem& problem) {
    std::array both{problem, problem};
    both[0].packing.served = kFew(problem);
    both[1].packing.served.begin = both[0].packing.served.end;
    return both;
  }

  // The parts use the same workspace in turn. The kernel has the second one's name.
  template <class Problem>
  static Kernel<Problem> kernel(const Backend& backend, const Problem& problem) {
    const auto [few, many] = parts(problem);
    const Kernel<Problem> tiled = backend.select(many);
    return {tiled.name, std::max(backend.select(few).workspace_size, tiled.workspace_size),
            [](const Backend& chooser, const Problem& given, std::byte* workspace) {
              for (const Problem& part : parts(given)) chooser.select(part).run(chooser, part, workspace);
            }};
  }
};

}  // namespace seqkern
