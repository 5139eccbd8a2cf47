#include "array.h"

#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "values.h"

namespace seqkern::python {
namespace {

using namespace nb::literals;
using TypeCode = nb::dlpack::dtype_code;

// What NumPy's __array_struct__ holds. Unlike DLPack and the buffer protocol, it serves bfloat16 too.
struct NumpyInterface {
  int two;
  int rank;
  char kind;
  int element_size;
  int flags;
  const int64_t* shape;
  const int64_t* byte_strides;
  void* data;

  static constexpr int kNativeByteOrder = 0x200;
  static constexpr int kWritable = 0x400;
};

std::optional<DType> to_dtype(TypeCode code, int bits) {
  const auto by_size = [bits](std::array<std::optional<DType>, 4> types) -> std::optional<DType> {
    for (int index = 0; index < 4; ++index) {
      if (bits == 8 << index) return types[index];
    }
    return std::nullopt;
  };
  switch (code) {
    case TypeCode::Bool: return by_size({DType::kBool});
    case TypeCode::Int: return by_size({DType::kI8, DType::kI16, DType::kI32, DType::kI64});
    case TypeCode::UInt: return by_size({DType::kU8, DType::kU16, DType::kU32, DType::kU64});
    case TypeCode::Float: return by_size({std::nullopt, DType::kF16, DType::kF32, DType::kF64});
    case TypeCode::Bfloat: return by_size({std::nullopt, DType::kBF16});
    case TypeCode::Float8_E4M3FN: return by_size({DType::kF8E4M3});
    default: return std::nullopt;
  }
}

std::optional<DType> numpy_dtype(nb::handle array, const NumpyInterface& interface) {
  if ((interface.flags & NumpyInterface::kNativeByteOrder) == 0) return std::nullopt;
  const int bits = 8 * interface.element_size;
  switch (interface.kind) {
    case 'b': return to_dtype(TypeCode::Bool, bits);
    case 'i': return to_dtype(TypeCode::Int, bits);
    case 'u': return to_dtype(TypeCode::UInt, bits);
    case 'f':
      if (bits > 16) return to_dtype(TypeCode::Float, bits);
      [[fallthrough]];
    default: {
      // ml_dtypes' types have no kind of their own.
      static const nb::handle kBF16 = imported("ml_dtypes", "bfloat16");
      static const nb::handle kF16 = imported("numpy", "float16");
      static const nb::handle kF8 = imported("ml_dtypes", "float8_e4m3fn");
      const nb::object scalar_type = array.attr("dtype").attr("type");
      if (scalar_type.is(kBF16)) return DType::kBF16;
      if (scalar_type.is(kF8)) return DType::kF8E4M3;
      return scalar_type.is(kF16) ? std::optional(DType::kF16) : std::nullopt;
    }
  }
}

Dims to_dims(const Named& array, const int64_t* values, int rank) {
  array.check.value(rank <= kMaxRank, array.name, " has rank ", rank, ", expected at most ", kMaxRank);
  return Dims(std::span(values, rank));
}

Device to_device(const Named& array, nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return {DeviceType::kCuda, device.device_id};
    default:
      array.check.fail<BackendError>(array.name, " is on a device of DLPack type ", device.device_type,
                                     ", expected the host or a CUDA device");
  }
}

Tensor to_tensor(const Named& array, const dlpack::Tensor& source) {
  const auto code = static_cast<TypeCode>(source.dtype.code);
  const DType dtype =
      known_dtype(array, source.dtype.lanes == 1 ? to_dtype(code, source.dtype.bits) : std::nullopt);
  const Dims shape = to_dims(array, source.shape, source.ndim);
  const Device device = to_device(array, source.device);
  void* data = static_cast<std::byte*>(source.data) + source.byte_offset;
  if (!source.strides) return {data, Layout::dense(dtype, shape, device)};
  Dims strides = to_dims(array, source.strides, source.ndim);
  // CuPy divides a negative stride in bytes as if it were unsigned. Going back to bytes restores the sign.
  const int shift = __builtin_ctzll(size_of(dtype));
  for (int axis = 0; axis < shape.rank(); ++axis) strides[axis] = strides[axis] << shift >> shift;
  return {data, {dtype, shape, strides, device}};
}

// Turns the producer's refusal, of a sparse tensor for instance, into an error that names the argument.
[[noreturn]] void fail_export(const Named& array, const nb::python_error& error) {
  const nb::str reason(error.value());
  const std::string_view text = reason.c_str();
  array.check.fail<TypeError>(array.name, " cannot be shared through DLPack (",
                              text.substr(0, text.find('\n')), "), expected a strided array in memory");
}

template <class... Keywords>
ArrayView export_capsule(const Named& array, const Keywords&... keywords) {
  nb::object capsule;
  try {
    const nb::object method = array.value.attr("__dlpack__");
    try {
      capsule = call_back(method, Keywords(keywords)...,
                          "max_version"_a = nb::make_tuple(dlpack::kMajorVersion, 0));
    } catch (const nb::python_error& error) {
      // As the protocol prescribes for producers from before version 1.
      if (!error.matches(PyExc_TypeError)) throw;
      capsule = call_back(method, Keywords(keywords)...);
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_BufferError)) throw;
    fail_export(array, error);
  }
  // The capsule is not marked as used, so that its own destructor releases the tensor.
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    const auto* tensor = static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    // This form cannot say whether the array is immutable, and JAX's are.
    return {to_tensor(array, *tensor), false, capsule};
  }
  const auto* held =
      static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (!held) throw nb::python_error();
  array.check.type(held->version.major == dlpack::kMajorVersion, array.name, " has DLPack version ",
                   held->version.major, ", expected ", dlpack::kMajorVersion);
  return {to_tensor(array, held->tensor), (held->flags & (dlpack::kReadOnlyFlag | dlpack::kCopiedFlag)) == 0,
          capsule};
}

const dlpack::ExchangeApi* find_exchange(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api && api->version.major != dlpack::kMajorVersion) api = api->older;
  return api && api->view ? api : nullptr;
}

}  // namespace

void Named::fail_type(const char* expected) const {
  const nb::str type(value.type().attr("__name__"));
  check.fail<TypeError>(name, " is of type ", type.c_str(), ", expected ", expected);
}

nb::handle imported(const char* module, const char* name) {
  return nb::object(nb::module_::import_(module).attr(name)).release();
}

std::optional<CudaStream> ArrayType::current_stream(Device device) const {
  if (exchange) {
    void* handle = nullptr;
    if (exchange->current_stream(nb::device::cuda::value, device.index, &handle) != 0)
      throw nb::python_error();
    return static_cast<CudaStream>(handle);
  }
  if (stream.is_none()) return std::nullopt;
  return static_cast<CudaStream>(PyLong_AsVoidPtr(call_back(stream, device.index).ptr()));
}

const ArrayType* find_array_type(nb::handle value) {
  if (value.is_none() || PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr())) return nullptr;
  // Guarded by the GIL. It is never destroyed, as that would come after the interpreter's end.
  static auto& known = *new std::unordered_map<PyObject*, std::optional<ArrayType>>;
  const nb::handle type = value.type();
  // Most arrays are of the type of the one before, and the map's hashing divides.
  static std::pair<PyObject*, const ArrayType*> latest;
  if (type.ptr() == latest.first) return latest.second;
  auto found = known.find(type.ptr());
  if (found == known.end()) {
    std::optional<ArrayType> description;
    const nb::module_ numpy = nb::module_::import_("numpy");
    const nb::module_ libraries = nb::module_::import_("seqkern._libraries");
    const bool is_pyopencl = nb::cast<bool>(libraries.attr("is_pyopencl")(value));
    if (is_pyopencl || (nb::hasattr(type, "__dlpack__") && !nb::isinstance(value, numpy.attr("generic")))) {
      const nb::object library =
          call_back(nb::module_::import_("seqkern._library_choice").attr("library_of"), value);
      description = {nb::isinstance(value, numpy.attr("ndarray")),
                     is_pyopencl,
                     find_exchange(type),
                     library.attr("empty"),
                     library.attr("copy"),
                     library.attr("stream"),
                     library.attr("admit"),
                     nb::cast<bool>(library.attr("is_subclass")),
                     static_cast<Role>(nb::cast<uint8_t>(nb::int_(library.attr("role")))),
                     library.attr("allocators")};
    }
    // The reference keeps another type from taking this one's address.
    found = known.emplace(type.inc_ref().ptr(), std::move(description)).first;
  }
  const std::optional<ArrayType>& description = found->second;
  if (!description) return nullptr;
  latest = {type.ptr(), &*description};
  return latest.second;
}

DType known_dtype(const Named& array, std::optional<DType> dtype) {
  if (dtype) return *dtype;
  const nb::str found(nb::getattr(array.value, "dtype", nb::str("unknown")));
  array.check.fail<TypeError>(
      array.name, " has type ", found.c_str(),
      ", expected a real type that the operator takes there, in the machine's byte order");
}

ArrayView ArrayView::of_bytes(const Tensor& tensor, bool writable) {
  ArrayView view{tensor, writable};
  const int shift = __builtin_ctzll(size_of(tensor.dtype));
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    view.tensor.strides[axis] >>= shift;
    view.has_whole_strides &=
        tensor.size(axis) <= 1 || view.tensor.strides[axis] << shift == tensor.strides[axis];
  }
  return view;
}

ArrayView view_numpy(const Named& array) {
  static const nb::handle kAttribute = PyUnicode_InternFromString("__array_struct__");
  const nb::object capsule = nb::getattr(array.value, kAttribute);
  const auto* interface = static_cast<const NumpyInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if (!interface) throw nb::python_error();
  const DType dtype = known_dtype(array, numpy_dtype(array.value, *interface));
  const Dims shape = to_dims(array, interface->shape, interface->rank);
  const Dims strides = to_dims(array, interface->byte_strides, interface->rank);
  return ArrayView::of_bytes({interface->data, {dtype, shape, strides, {}}},
                             (interface->flags & NumpyInterface::kWritable) != 0);
}

ArrayView view_by_exchange(const Named& array, const dlpack::ExchangeApi& exchange) {
  dlpack::Tensor tensor;
  if (exchange.view(array.value.ptr(), &tensor) != 0) fail_export(array, nb::python_error());
  return {to_tensor(array, tensor)};
}

ArrayView view_by_capsule(const Named& array) { return export_capsule(array); }

ArrayView view_by_capsule(const Named& array, CudaStream stream) {
  constexpr uintptr_t kDefaultStream = 1;  // DLPack forbids 0.
  return export_capsule(array, "stream"_a = stream ? reinterpret_cast<uintptr_t>(stream) : kDefaultStream);
}

ArrayView copy_to_host(const Named& array) {
  return export_capsule(array, "dl_device"_a = nb::make_tuple(int{nb::device::cpu::value}, 0));
}

Device dlpack_device(const Named& array) {
  if (!nb::hasattr(array.value, "__dlpack_device__")) array.fail_type("an array with __dlpack_device__");
  const nb::object device = call_back(array.value.attr("__dlpack_device__"));
  return to_device(array, {nb::cast<int32_t>(nb::int_(device[0])), nb::cast<int32_t>(nb::int_(device[1]))});
}

Layout layout_of_slot(const Named& slot, Device device) {
  const auto dims = [&](const char* name) {
    std::vector<int64_t> values;
    for (const nb::handle value : slot.value.attr(name)) values.push_back(nb::cast<int64_t>(value));
    return to_dims(slot, values.data(), static_cast<int>(values.size()));
  };
  const DType dtype = known_dtype(slot, to_optional_dtype(nb::object(slot.value.attr("dtype_index"))));
  return {dtype, dims("shape"), dims("strides"), device};
}

}  // namespace seqkern::python
