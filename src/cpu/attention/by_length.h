// Runs a packed call as two: the sequences that suit the decoding kernel, and then the others.
#pragma once

#include <algorithm>
#include <array>

#include "backend/backend.h"
#include "cpu/attention/decoding_rule.h"

namespace seqkern::cpu {

inline bool may_need_both_kernels(const AttentionInputs& inputs) {
  return inputs.packing && inputs.packing.served.begin == 0 && !suits_decode(inputs) &&
         !decoded_lengths(inputs).empty();
}

template <class Problem>
std::array<Problem, 2> parts_by_length(const Problem& problem) {
  std::array parts{problem, problem};
  parts[0].packing.served = decoded_lengths(problem);
  parts[1].packing.served.begin = parts[0].packing.served.end;
  return parts;
}

// The parts use the same workspace in turn. The kernel has the second one's name.
template <class Problem>
Kernel<Problem> both_kernels(const Backend& backend, const Problem& problem) {
  const auto [few, many] = parts_by_length(problem);
  const Kernel<Problem> tiled = backend.select(many);
  return {tiled.name, std::max(backend.select(few).workspace_size, tiled.workspace_size),
          [](const Backend& chooser, const Problem& given, std::byte* workspace) {
            for (const Problem& part : parts_by_length(given))
              chooser.select(part).run(chooser, part, workspace);
          }};
}

}  // namespace seqkern::cpu
