// Turns a C caller's structs into the C++ ones. It checks only what those cannot represent.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "c_api/boundary.h"
#include "seqkern/dropout.h"

namespace seqkern::c_api {

template <class T>
std::optional<T> optional_number(const T* number) {
  return number ? std::optional(*number) : std::nullopt;
}

std::optional<Dropout> dropout_of(const seqkern_dropout* dropout);

struct Reader {
  Checker check;
  Device device = {};

  // A later release that adds fields must accept the sizes of the earlier ones.
  template <class Struct>
  const Struct& sized(const char* name, const Struct* given) const {
    const Struct& found = required(check, name, given);
    check.value(found.struct_size == sizeof(Struct), name, " has struct_size ", found.struct_size,
                ", expected ", sizeof(Struct));
    return found;
  }

  template <class T>
  std::span<const T> array(const char* name, const T* first, size_t count) const {
    return count == 0 ? std::span<const T>() : std::span(&required(check, name, first), count);
  }

  template <class Enum>
  Enum choice(const char* name, int32_t value, Enum last) const {
    check.value(value >= 0 && value <= static_cast<int>(last), name, " is ", value,
                ", expected one of its constants");
    return static_cast<Enum>(value);
  }

  Dims dims(const char* name, int32_t rank, const int64_t* values) const;
  Tensor tensor(const char* name, const seqkern_tensor* given) const;
  std::optional<Tensor> optional_tensor(const char* name, const seqkern_tensor* given) const;
  std::vector<ConstTensor> tensors(const char* name, const seqkern_tensor* first, size_t count) const;
};

}  // namespace seqkern::c_api
