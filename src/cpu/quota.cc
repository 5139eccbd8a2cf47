#include "cpu/quota.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>

namespace seqkern::cpu {
namespace {

using Path = std::filesystem::path;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

// The table of mounts writes a space or a backslash in a path as a backslash and three octal digits.
Path unescaped(std::string text) {
  for (size_t at = text.find('\\'); at != std::string::npos && at + 3 < text.size();
       at = text.find('\\', at + 1)) {
    const int code = (text[at + 1] - '0') * 64 + (text[at + 2] - '0') * 8 + (text[at + 3] - '0');
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

// A line is "number:controllers:path", and version 2 has no controllers. Empty if there is no such line.
Path own_group(const Path& root, bool is_version_2) {
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number, controllers, path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    if (is_version_2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return {};
}

// A group without a quota says "max" or -1, or lacks the files.
double cores_of(const Path& group, bool is_version_2) {
  double quota = 0;
  double period = 0;
  if (is_version_2) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kUnlimited;
}

// `mount` is a line of mountinfo. A container's mount often shows only the groups below some group, its top.
double cores_under(const Path& root, const std::string& mount) {
  std::istringstream fields(mount);
  std::string skipped, top, mount_point, type, options;
  fields >> skipped >> skipped >> skipped >> top >> mount_point;
  while (fields >> skipped && skipped != "-") continue;
  fields >> type >> skipped >> options;
  const bool is_version_2 = type == "cgroup2";
  if (!is_version_2 && !(type == "cgroup" && lists_cpu(options))) return kUnlimited;

  const Path descent = own_group(root, is_version_2).lexically_relative(unescaped(top));
  if (descent.empty() || *descent.begin() == "..") return kUnlimited;
  Path group = root / unescaped(mount_point).relative_path();
  double cores = cores_of(group, is_version_2);
  for (const Path& step : descent) cores = std::min(cores, cores_of(group /= step, is_version_2));
  return cores;
}

}  // namespace

std::optional<int> quota_in_cores(const Path& root) {
  std::ifstream mounts(root / "proc/self/mountinfo");
  double cores = kUnlimited;
  for (std::string mount; std::getline(mounts, mount);) cores = std::min(cores, cores_under(root, mount));
  if (cores > std::numeric_limits<int>::max()) return std::nullopt;
  return static_cast<int>(std::ceil(cores));
}

}  // namespace seqkern::cpu
