// Reads Python numbers, with errors that name the argument.
#pragma once

#include <cstdint>
#include <optional>

#include "array.h"

namespace seqkern::python {

double to_real(const Named& number);
int64_t to_integer(const Named& number);

// A 64-bit pattern, given as a signed or an unsigned integer.
uint64_t to_bits(const Named& number);

inline std::optional<int64_t> to_optional_integer(const Named& number) {
  return number.value.is_none() ? std::nullopt : std::optional(to_integer(number));
}

inline bool is_list(nb::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()) || PyRange_Check(value.ptr());
}

// Whether an argument that is a number or a vector is the latter.
inline bool is_vector(nb::handle value) { return is_list(value) || find_array_type(value) != nullptr; }

}  // namespace seqkern::python
