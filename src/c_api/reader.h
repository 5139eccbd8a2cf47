// Turns a C caller's structs into the C++ ones. It checks only what those cannot represent.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "c_api/boundary.h"
#include "c_api/growth.h"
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

  // The caller's struct may be that of an earlier or a later release.
  template <class Struct>
  Struct sized(const char* name, const Struct* given) const {
    Struct known = kDefaults<Struct>;
    copy_known(name, &required(check, name, given), kFirstSize<Struct>, &known, sizeof(Struct));
    return known;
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
  void copy_known(const char* name, const void* given, size_t first_size, void* known,
                  size_t known_size) const;
};

}  // namespace seqkern::c_api
