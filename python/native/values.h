// Reads Python numbers and strings, with errors that name the argument.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "array.h"

namespace seqkern::python {

double to_real(const Named& number);
int64_t to_integer(const Named& number);

// A 64-bit pattern, given as a signed or an unsigned integer.
uint64_t to_bits(const Named& number);

// In UTF-8, with escapes for what that cannot encode.
std::string to_text(const Named& text, const char* expected = "a string");

// The package passes a type as None or as the number of a DType.
inline std::optional<DType> to_optional_dtype(nb::handle number) {
  return number.is_none() ? std::nullopt : std::optional(static_cast<DType>(nb::cast<uint8_t>(number)));
}

inline std::optional<double> to_optional_real(const Named& number) {
  return number.value.is_none() ? std::nullopt : std::optional(to_real(number));
}

inline std::optional<int64_t> to_optional_integer(const Named& number) {
  return number.value.is_none() ? std::nullopt : std::optional(to_integer(number));
}

bool is_dropout(nb::handle value);

inline bool is_list(nb::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()) || PyRange_Check(value.ptr());
}

// Whether an argument that is a number or a vector is the latter.
inline bool is_vector(nb::handle value) { return is_list(value) || find_array_type(value) != nullptr; }

}  // namespace seqkern::python
