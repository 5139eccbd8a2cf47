#pragma once

#include <string_view>

namespace seqkern::opencl {

// The text of a .cl file, by its path under src/opencl. Null if there is none. embed.cmake defines it.
const char* embedded_source(std::string_view path);

}  // namespace seqkern::opencl
