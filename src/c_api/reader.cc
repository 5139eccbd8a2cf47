#include "c_api/reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace seqkern::c_api {
namespace {

static_assert(SEQKERN_MAX_RANK == kMaxRank && SEQKERN_F16 == static_cast<int>(DType::kF16) &&
              SEQKERN_F8E4M3 == static_cast<int>(DType::kF8E4M3));

template <class T>
Scalar<T> scalar_of(T value, const T* address) {
  return address ? Scalar<T>::at(address) : Scalar<T>(value);
}

}  // namespace

std::optional<Dropout> dropout_of(const seqkern_dropout* dropout) {
  if (!dropout) return std::nullopt;
  return Dropout{scalar_of(dropout->p, dropout->p_address), scalar_of(dropout->seed, dropout->seed_address),
                 scalar_of(dropout->offset, dropout->offset_address)};
}

void Reader::copy_known(const char* name, const void* given, size_t first_size, void* known,
                        size_t known_size) const {
  // No struct will come near this, and a size that was never set should not be followed far.
  constexpr size_t kMaxSize = 1024;
  size_t size = 0;
  std::memcpy(&size, given, sizeof(size));
  check.value(size >= first_size && size <= kMaxSize && size % alignof(size_t) == 0, name,
              " has struct_size ", size, ", expected its sizeof, which is ", known_size, " in this release");
  const std::span bytes(static_cast<const char*>(given), size);
  const size_t shared_size = std::min(size, known_size);
  check.value(std::ranges::all_of(bytes.subspan(shared_size), [](char byte) { return byte == 0; }), name,
              " has struct_size ", size, " and sets a field of a later release, expected zeros from byte ",
              known_size, " on");
  std::memcpy(known, given, shared_size);
}

Dims Reader::dims(const char* name, int32_t rank, const int64_t* values) const {
  check.value(rank >= 0 && rank <= kMaxRank, name, " has rank ", rank, ", expected 0 to ", kMaxRank);
  return Dims(array(name, values, rank));
}

Tensor Reader::tensor(const char* name, const seqkern_tensor* given) const {
  const seqkern_tensor& found = required(check, name, given);
  check.type(std::in_range<uint8_t>(found.dtype) && is_known(static_cast<DType>(found.dtype)), name,
             " has dtype ", found.dtype, ", expected one of its constants");
  return {found.data,
          {static_cast<DType>(found.dtype), dims(name, found.rank, found.shape),
           dims(name, found.rank, found.strides), found.on_host != 0 ? Device{} : device}};
}

std::optional<Tensor> Reader::optional_tensor(const char* name, const seqkern_tensor* given) const {
  return given ? std::optional(tensor(name, given)) : std::nullopt;
}

std::vector<ConstTensor> Reader::tensors(const char* name, const seqkern_tensor* first, size_t count) const {
  std::vector<ConstTensor> found;
  for (const seqkern_tensor& given : array(name, first, count)) found.emplace_back(tensor(name, &given));
  return found;
}

}  // namespace seqkern::c_api
