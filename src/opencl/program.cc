#include "opencl/program.h"

#include <set>

#include "opencl/api.h"
#include "opencl/embedded.h"

namespace seqkern::opencl {
namespace {

// Appends a file, unless it is there already, with its includes expanded. Build logs name the right lines.
// NOLINTNEXTLINE(misc-no-recursion)
void expand(std::string_view path, std::set<std::string_view>& seen, std::string& source) {
  constexpr std::string_view kInclude = "#include \"";
  if (!seen.insert(path).second) return;
  const char* text = embedded_source(path);
  if (!text) kCheck.fail<BackendError>("this build has no source file ", path);
  const auto resume_at = [&](int line) {
    source.append("#line ").append(std::to_string(line)).append(" \"").append(path).append("\"\n");
  };
  resume_at(1);
  std::string_view rest = text;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.starts_with(kInclude)) {
      expand(line.substr(kInclude.size(), line.find('"', kInclude.size()) - kInclude.size()), seen, source);
      resume_at(number + 1);
    } else {
      source.append(line).push_back('\n');
    }
  }
}

}  // namespace

Program& Program::define(std::string_view name, int64_t value) {
  macros_.append(" -D").append(name).append("=").append(std::to_string(value));
  return *this;
}

Program& Program::limit_registers(int count) {
  macros_.append(" -cl-nv-maxrregcount=").append(std::to_string(count));
  return *this;
}

std::string Program::source() const {
  std::set<std::string_view> seen;
  std::string text;
  expand("prelude/prelude.cl", seen, text);
  expand(path_, seen, text);
  return text;
}

}  // namespace seqkern::opencl
