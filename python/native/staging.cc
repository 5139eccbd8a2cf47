#include "staging.h"

#include <cstring>
#include <vector>

#include "core/overlap.h"

namespace seqkern::python {
namespace {

// The bytes that a tensor spans, counted from its address.
struct Span {
  int64_t begin = 0;
  int64_t end;

  explicit Span(const Layout& layout) : end(size_of(layout.dtype)) {
    for (int axis = 0; axis < layout.rank(); ++axis) {
      const int64_t reach = (layout.size(axis) - 1) * layout.strides[axis] * size_of(layout.dtype);
      (reach < 0 ? begin : end) += reach;
    }
  }

  size_t size() const { return end - begin; }
};

// NOLINTNEXTLINE(misc-no-recursion)
void scatter(const std::byte* source, const Layout& from, std::byte* destination, const Layout& to,
             int axis = 0) {
  const int64_t element = size_of(to.dtype);
  if (axis == to.rank()) {
    std::memcpy(destination, source, element);
    return;
  }
  for (int64_t index = 0; index < to.size(axis); ++index) {
    scatter(source + index * from.strides[axis] * element, from,
            destination + index * to.strides[axis] * element, to, axis + 1);
  }
}

Tensor on_device(Device device, void* address, Layout layout) {
  layout.device = device;
  return {address, layout};
}

}  // namespace

DeviceBuffer::DeviceBuffer(Device device, size_t size)
    : buffer_(device.type == DeviceType::kCuda
                  ? Either(std::in_place_type<CudaBuffer>, device.index, nullptr, size)
                  : Either(OpenClBuffer(opencl_queue(device.index), size))) {}

// An input keeps its strides, so that nothing broadcast is expanded.
Tensor Staging::add_input(const char* name, const Tensor& host) {
  if (host.empty()) return on_device(device_, nullptr, host);
  const Span span(host);
  const Copy& copy = copies_.emplace_back(name, host, false, device_, span.size());
  return on_device(device_, static_cast<std::byte*>(copy.buffer.data()) - span.begin, host);
}

// An output is dense on the device: what lies in its gaps is not ours to write. The operator sees only the
// stand-ins, and so cannot find overlaps itself.
Tensor Staging::add_output(const char* name, const Tensor& host, OutputUse use) {
  if (host.empty()) return on_device(device_, nullptr, host);
  check_.value(!may_overlap_itself(host), name, " has shape ", host.shape, " and strides ", host.strides,
               ", expected elements that do not overlap");
  for (const Copy& other : copies_) {
    if (use.may_be_input && !other.is_output && are_same_elements(host, other.host)) continue;
    check_.value(!may_overlap(host, other.host), name, " overlaps ", other.name,
                 ", expected memory of its own");
  }
  const Layout dense = host.dense_like(host.shape);
  Copy& copy = copies_.emplace_back(name, host, true, device_, Span(dense).size());
  copy.is_read = use.is_read;
  return on_device(device_, copy.buffer.data(), dense);
}

void Staging::upload_inputs() const {
  for (const Copy& copy : copies_) {
    if (!copy.is_output) copy.buffer.upload(static_cast<std::byte*>(copy.host.data) + Span(copy.host).begin);
    if (!copy.is_read) continue;
    std::vector<std::byte> dense(copy.buffer.size());
    scatter(static_cast<std::byte*>(copy.host.data), copy.host, dense.data(),
            copy.host.dense_like(copy.host.shape));
    copy.buffer.upload(dense.data());
  }
}

void Staging::download_outputs() const {
  for (const Copy& copy : copies_) {
    if (!copy.is_output) continue;
    const Span span(copy.host);
    if (span.begin == 0 && span.size() == copy.buffer.size()) {
      copy.buffer.download(copy.host.data);
    } else {
      std::vector<std::byte> dense(copy.buffer.size());
      copy.buffer.download(dense.data());
      scatter(dense.data(), copy.host.dense_like(copy.host.shape), static_cast<std::byte*>(copy.host.data),
              copy.host);
    }
  }
}

}  // namespace seqkern::python
