// The limit that Linux's control groups put on this process's CPU time, as in a container.
#pragma once

#include <filesystem>
#include <optional>

namespace seqkern::cpu {

// The tightest quota of the process's group and of those above it, in cores and rounded up. Both versions of
// cgroups count. /proc and the mounts are looked for under `root`.
std::optional<int> quota_in_cores(const std::filesystem::path& root = "/");

}  // namespace seqkern::cpu
