#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "seqkern/tensor.h"

namespace seqkern::opencl {

// A .cl file with the macros that specialise it. Each distinct one is compiled once per OpenCL context, which
// takes up to seconds: specialise by types and options, not by sizes.
class Program {
 public:
  // `path` is under src/opencl. The file gets the prelude, and may #include others by such paths.
  explicit Program(const char* path) : path_(path) {}

  Program& define(std::string_view name, int64_t value);
  // As one of the prelude's DTYPE_ constants.
  Program& define(std::string_view name, DType dtype) { return define(name, static_cast<int64_t>(dtype)); }

  // For each work-item. Only for a device with `has_ptx`.
  Program& limit_registers(int count);

  std::string_view path() const { return path_; }
  const std::string& macros() const { return macros_; }

  // The whole text for the compiler.
  std::string source() const;

 private:
  std::string_view path_;
  std::string macros_;
};

}  // namespace seqkern::opencl
