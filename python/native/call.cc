#include "call.h"

#include <algorithm>
#include <cstring>

#include "cpu/huge_pages.h"
#include "settings.h"
#include "values.h"

namespace seqkern::python {
namespace {

nb::tuple to_tuple(const Dims& dims) {
  nb::tuple_builder tuple(dims.rank());
  for (const int64_t size : dims) tuple.put(size);
  return tuple.commit();
}

// Null if the library has none for the device, or if memory is exhausted, which its `empty` then reports.
nb::object try_allocators(nb::handle allocators, Device device, nb::handle shape, nb::handle strides,
                          int dtype) {
  enum Place : uint8_t { kOnHost, kOnCurrentGpu, kCurrentGpu, kDtypes };  // As in seqkern._types.Allocators.
  const auto item = [](nb::handle tuple, int place) {
    return nb::handle(NB_TUPLE_GET_ITEM(tuple.ptr(), place));
  };
  const bool is_on_host = device == Device{};
  if (allocators.is_none() ||
      !(is_on_host || nb::cast<int>(call_back(item(allocators, kCurrentGpu))) == device.index))
    return {};
  try {
    return call_back(item(allocators, is_on_host ? kOnHost : kOnCurrentGpu), shape, strides,
                     item(item(allocators, kDtypes), dtype));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};
  }
}

nb::object new_array(const ArrayType& type, nb::handle like, Device device, const Layout& layout) {
  const nb::tuple shape = to_tuple(layout.shape);
  const nb::tuple strides = to_tuple(layout.strides);
  const auto dtype = static_cast<int>(layout.dtype);
  if (nb::object array = try_allocators(type.allocators, device, shape, strides, dtype)) return array;
  return call_back(type.empty, like, shape, strides, dtype);
}

const ArrayType& required_type(const Named& array) {
  const ArrayType* type = find_array_type(array.value);
  if (!type) array.fail_type("an array (NumPy, PyTorch or DLPack)");
  return *type;
}

// PyTorch's lazy zeros have no memory, so their address is only their offset. Asking each tensor is too slow.
bool is_lazy_zeros(nb::handle tensor, const Tensor& view) {
  constexpr uintptr_t kBeyondAnyOffset = uintptr_t{1} << 44;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (address >= kBeyondAnyOffset || view.empty()) return false;
  static const nb::handle kOffset = PyUnicode_InternFromString("storage_offset");
  return address == nb::cast<uintptr_t>(tensor.attr(kOffset)()) * size_of(view.dtype);
}

// NumPy asks for them itself, and PyTorch does not.
void ask_for_huge_pages(const Tensor& dense) {
  size_t bytes = size_of(dense.dtype);
  for (const int64_t size : dense.shape) bytes *= size;
  if (dense.device == Device{}) cpu::ask_for_huge_pages(dense.data, bytes);
}

void require_backend(const Checker& check, std::string_view name) {
  if (const std::optional<std::string> cause = why_missing(name)) {
    check.fail<BackendError>("the ", name, " back end is missing (", *cause,
                             "), expected one that seqkern.backends() lists");
  }
}

template <class T>
nb::bytes pack(const Named& list, auto convert) {
  const std::string name = std::string("an item of ") + list.name;
  std::vector<T> values;
  for (const nb::handle item : list.value)
    values.push_back(static_cast<T>(convert(Named{list.check, name.c_str(), item})));
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

}  // namespace

Call::Call(const char* operator_name, nb::handle backend, Derivative derivative)
    : check_{operator_name}, derivative_(derivative) {
  if (backend.is_none()) return;
  const std::string name = to_text({check_, "backend", backend}, "a string or None");
  check_.value(name == "cpu" || name == "cuda" || name == "opencl", "backend is '", name,
               "', expected None, 'cpu', 'cuda' or 'opencl'");
  if (name != "cpu") require_backend(check_, name);
  backend_ = name == "cpu" ? BackendName::kCpu : name == "cuda" ? BackendName::kCuda : BackendName::kOpenCl;
}

void Call::place(nb::handle first, const ArrayType& type, Device device) {
  first_ = first;
  first_type_ = &type;
  first_device_ = device;
  if (type.is_slot()) arithmetic_.emplace();
  if (is_rehearsal()) {
    if (device != Device{}) require_backend(check_, "cuda");
    device_ = device;
  } else if (device.type == DeviceType::kOpenCl) {
    check_.value(backend_ == BackendName::kAutomatic || backend_ == BackendName::kOpenCl,
                 "the first array is on ", device, ", expected backend to be None or 'opencl'");
    device_ = device;
  } else if (backend_ == BackendName::kOpenCl) {
    device_ = {DeviceType::kOpenCl, chosen_opencl_device()};
    staging_.emplace(check_, device_);
  } else if (device == Device{} && backend_ == BackendName::kCuda) {
    device_ = {DeviceType::kCuda, cuda_devices().front().index};
    staging_.emplace(check_, device_);
  } else if (device != Device{} && backend_ != BackendName::kCpu) {
    require_backend(check_, "cuda");
    device_ = device;
    stream_ = type.current_stream(device).value_or(nullptr);
  }
}

ArrayView Call::view_pyopencl(const Named& array, const ArrayType& type) {
  if (!first_type_) {
    require_backend(check_, "opencl");
    place(array.value, type, pyopencl_.emplace(array).device());
  }
  if (!pyopencl_)
    check_.fail<ValueError>(array.name, " is a pyopencl array, expected one only if the first array is");
  return pyopencl_->view(array);
}

ArrayView Call::view_in_place(const Named& array, const ArrayType& type) {
  if (type.is_pyopencl) return view_pyopencl(array, type);
  if (type.role == Role::kJaxTracer) check_.fail<NeedsJax>(array.name, " is traced, expected its values");
  const bool is_direct = type.is_numpy || type.exchange;
  ArrayView found = type.is_numpy   ? view_numpy(array)
                    : type.exchange ? view_by_exchange(array, *type.exchange)
                                    : ArrayView{};
  const Device device = is_direct ? found.tensor.device : dlpack_device(array);
  if (!first_type_) place(array.value, type, device);
  const bool shares_device = device == device_ && device != Device{};
  const bool gave_stream = type.exchange && type.exchange == first_type_->exchange;
  const bool has_other_stream = shares_device && !gave_stream && type.current_stream(device) != stream_;
  must_wait_ |= has_other_stream;
  if (is_direct && !has_other_stream) return found;
  found = shares_device ? view_by_capsule(array, stream_) : view_by_capsule(array);
  owners_.push_back(std::move(found.owner));
  if (type.is_slot()) found.tensor = {found.tensor.data, layout_of_slot(array, device)};
  return found;
}

nb::handle Call::admitted(const Named& tensor, const ArrayType& type) {
  const nb::handle plain =
      owners_.emplace_back(call_back(type.admit, tensor.value, derivative_ == Derivative::kExists));
  if (plain.is_none()) {
    check_.fail<NeedsPyTorch>(tensor.name,
                              " is a tensor that PyTorch follows, expected a tensor as the first array too");
  }
  return plain;
}

nb::handle Call::dense_copy(nb::handle array, const ArrayType& type, const Layout& layout) {
  const nb::handle copy =
      owners_.emplace_back(new_array(type, array, layout.device, layout.dense_like(layout.shape)));
  call_back(type.copy, copy, array);
  return copy;
}

// Where the operator cannot use the array as it lies, this is the view of a copy.
ArrayView Call::view(const Named& array, bool is_output) {
  const ArrayType& type = required_type(array);
  // A call that starts with a tensor has been through the PyTorch layer.
  const bool is_unseen_tensor = type.is_tensor() && first_type_ && !first_type_->is_tensor();
  Named used = array;
  if (is_unseen_tensor) used.value = admitted(array, type);
  ArrayView found = view_in_place(used, is_unseen_tensor ? required_type(used) : type);
  if (!found.is_aligned() || (type.is_tensor() && is_lazy_zeros(used.value, found.tensor))) {
    used.value = dense_copy(used.value, type, found.tensor);
    found.tensor = view_in_place(used, required_type(used)).tensor;
  }
  if (is_output && (is_unseen_tensor || !used.value.is(array.value))) {
    stand_ins_.push_back({type, nb::borrow(array.value), used.value});
  }
  return found;
}

ConstTensor Call::input(const char* name, nb::handle array) {
  const Tensor tensor = view({check_, name, array}).tensor;
  return staging_ && tensor.device == Device{} ? staging_->add_input(name, tensor) : tensor;
}

std::optional<ConstTensor> Call::optional_input(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(input(name, array));
}

ConstTensor Call::small_array(const Named& array) {
  const ArrayType* type = find_array_type(array.value);
  if (type && type->is_pyopencl && !pyopencl_) {
    return view({check_, array.name, owners_.emplace_back(pyopencl_to_host(array))}).tensor;
  }
  const Tensor tensor = view(array).tensor;
  if (tensor.device == device_ || tensor.device == Device{}) return tensor;
  ArrayView copy = copy_to_host(array);
  owners_.push_back(std::move(copy.owner));
  return copy.tensor;
}

std::optional<ConstTensor> Call::small_input(const char* name, nb::handle values, DType list_type) {
  if (values.is_none()) return std::nullopt;
  const Named named{check_, name, values};
  if (!is_vector(values)) named.fail_type("a list or an array");
  if (!is_list(values)) return small_array(named);
  const nb::bytes packed = list_type == DType::kI64   ? pack<int64_t>(named, to_integer)
                           : list_type == DType::kF32 ? pack<float>(named, to_real)
                                                      : pack<double>(named, to_real);
  owners_.push_back(packed);
  return ConstTensor(packed.data(), list_type, {static_cast<int64_t>(packed.size()) / size_of(list_type)});
}

std::optional<ConstTensor> Call::small_table(const char* name, nb::handle values) {
  if (values.is_none()) return std::nullopt;
  if (!is_list(values)) return small_array({check_, name, values});
  owners_.push_back(call_back(nb::module_::import_("seqkern._libraries").attr("table_of"),
                              std::string(check_.who).c_str(), name, values));
  return small_array({check_, name, owners_.back()});
}

template <class T>
Scalar<T> Call::scalar(const char* name, nb::handle value) {
  constexpr bool kIsReal = std::is_floating_point_v<T>;
  const Named named{check_, name, value};
  // JAX has no 64-bit integers by default, so seqkern._jax makes them of other types and of random keys.
  if (!kIsReal && first_type_->role == Role::kJaxArray && nb::hasattr(value, "sharding"))
    check_.fail<NeedsJax>(name, " is an array of JAX");
  if (!find_array_type(value)) {
    if constexpr (kIsReal) {
      return static_cast<T>(to_real(named));
    } else {
      return to_bits(named);
    }
  }
  const ConstTensor tensor = small_array(named);
  const DType expected = kIsReal ? DType::kF32 : DType::kI64;
  check_.type(tensor.dtype == expected || (!kIsReal && tensor.dtype == DType::kU64), name, " has type ",
              tensor.dtype, ", expected ", expected);
  check_.value(std::ranges::count(tensor.shape, 1) == tensor.rank() && tensor.data != nullptr, name,
               " has shape ", tensor.shape, ", expected one element");
  if (tensor.device != Device{}) return Scalar<T>::at(static_cast<const T*>(tensor.data));
  T number;
  std::memcpy(&number, tensor.data, sizeof(T));
  return number;
}

std::optional<Dropout> Call::dropout(nb::handle dropout, bool takes_mask) {
  if (dropout.is_none()) return std::nullopt;
  if (!is_dropout(dropout)) Named{check_, "dropout", dropout}.fail_type("a seqkern.Dropout or None");
  check_.value(takes_mask || dropout.attr("mask").is_none(),
               "dropout has a mask, expected none: only softmax writes one");
  return Dropout{scalar<float>("dropout's p", dropout.attr("p")),
                 scalar<uint64_t>("dropout's seed", dropout.attr("seed")),
                 scalar<uint64_t>("dropout's offset", dropout.attr("offset"))};
}

Result Call::output(const char* name, nb::object array, const Tensor& tensor, OutputUse use) {
  if (tensor.device.type == DeviceType::kOpenCl) pyopencl_->add_output(array);
  return {std::move(array),
          staging_ && tensor.device == Device{} ? staging_->add_output(name, tensor, use) : tensor};
}

Result Call::result(const Layout& layout) {
  nb::object array = new_array(*first_type_, first_, first_device_, layout);
  const Named named{check_, "a result", array};
  // Even an immutable kind of array may be written before anyone has seen it.
  const Tensor tensor = view_in_place(named, required_type(named)).tensor;
  if (first_type_->is_tensor()) ask_for_huge_pages(tensor);
  return output(named.name, std::move(array), tensor);
}

Result Call::result(const char* name, nb::handle array, OutputUse use) {
  check_.value(!first_type_->is_slot(), name, " is given, expected none in a call that JAX traces");
  const ArrayView found = view({check_, name, array}, true);
  check_.value(found.writable, name, " is read-only, expected a writable array");
  return output(name, nb::borrow(array), found.tensor, use);
}

Workspace Call::workspace(size_t size) {
  if (size == 0) return {};
  const Result bytes = result(Layout::dense(DType::kU8, {static_cast<int64_t>(size)}, device_));
  owners_.push_back(bytes.array);
  return {bytes.tensor->data, size};
}

Context Call::context() const {
  if (device_.type == DeviceType::kOpenCl)
    return opencl_context(pyopencl_ ? pyopencl_->queue() : opencl_queue(device_.index));
  return device_ == Device{} ? cpu_context() : cuda_context(device_.index, stream_);
}

}  // namespace seqkern::python
