#pragma once

#include <new>
#include <stdexcept>
#include <string>

namespace seqkern {

// A std::bad_alloc with a message.
class OutOfMemory : public std::bad_alloc {
 public:
  // NOLINTNEXTLINE(bugprone-throw-keyword-missing)
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, it is copied without allocating.
};

}  // namespace seqkern
