#include "opencl_array.h"

#include "values.h"

namespace seqkern::python {
namespace {

nb::object helper(const char* name) {
  static const nb::handle kModule = nb::module_::import_("seqkern._opencl").release();
  return kModule.attr(name);
}

Dims to_dims(nb::handle sequence) {
  std::vector<int64_t> values;
  for (const nb::handle value : sequence) values.push_back(nb::cast<int64_t>(nb::int_(value)));
  return Dims(values);
}

nb::object required_queue(const Named& array) {
  nb::object queue = array.value.attr("queue");
  array.check.value(!queue.is_none(), array.name, " has no queue, expected a pyopencl array with one");
  return queue;
}

}  // namespace

nb::object pyopencl_to_host(const Named& array) {
  required_queue(array);
  return call_back(helper("to_host"), array.value);
}

OpenClArrays::OpenClArrays(const Named& first) : queue_object_(required_queue(first)) {
  queue_ = reinterpret_cast<OpenClQueue>(nb::cast<intptr_t>(queue_object_.attr("int_ptr")));
  device_ = {DeviceType::kOpenCl, opencl_device_of(queue_)};
}

ArrayView OpenClArrays::view(const Named& array) {
  const nb::object facts = call_back(helper("describe"), array.value);
  const DType dtype = known_dtype(array, to_optional_dtype(facts[0]));
  const size_t rank = nb::tuple(facts[1]).size();
  array.check.value(rank <= kMaxRank, array.name, " has rank ", rank, ", expected at most ", kMaxRank);
  const Dims shape = to_dims(facts[1]);
  const Dims strides = to_dims(facts[2]);
  array.check.type(!facts[3].is_none(), array.name,
                   " is in shared virtual memory, expected an OpenCL buffer");
  must_wait_ |= nb::cast<bool>(call_back(helper("join"), array.value, queue_object_));
  must_wait_ |= nb::cast<bool>(facts[6]);
  const auto memory = reinterpret_cast<OpenClMemory>(nb::cast<intptr_t>(facts[3]));
  auto* start = static_cast<std::byte*>(buffers_.emplace_back(OpenClBuffer::wrap(queue_, memory)).data());
  return ArrayView::of_bytes(
      {start ? start + nb::cast<int64_t>(facts[4]) : nullptr, {dtype, shape, strides, device_}},
      nb::cast<bool>(facts[5]));
}

void OpenClArrays::mark_outputs() const { call_back(helper("mark"), outputs_, queue_object_); }

}  // namespace seqkern::python
