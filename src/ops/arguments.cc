#include "ops/arguments.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>

#include "core/out_of_memory.h"
#include "core/overlap.h"

namespace seqkern {
namespace {

// Leaves headroom, so that kernels may add a few sizes or offsets without overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 60;

// Whether the number of elements and the bytes from the lowest to the highest both stay below kMaxExtent.
bool is_addressable(const Layout& layout) {
  double elements = 1;
  double extent = 0;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.size(axis) <= 1) continue;
    const auto size = static_cast<double>(layout.size(axis));
    elements *= size;
    extent += (size - 1) * std::abs(static_cast<double>(layout.strides[axis]));
  }
  return elements < kMaxExtent && extent * static_cast<double>(size_of(layout.dtype)) < kMaxExtent;
}

void check_layout(const Checker& check, const Argument& argument, Device device) {
  const Layout& layout = *argument.layout;
  const char* name = argument.name;
  check.type(is_known(layout.dtype), name, " has an unknown type");
  check.value(layout.strides.rank() == layout.rank(), name, " has shape ", layout.shape, " and strides ",
              layout.strides, ", expected one stride per dimension");
  for (const int64_t size : layout.shape) {
    check.value(size >= 0, name, " has shape ", layout.shape, ", expected no negative size");
  }
  check.value(is_addressable(layout), name, " has shape ", layout.shape, " and strides ", layout.strides,
              ", expected fewer than 2^60 elements and bytes");
  check.value(
      layout.device == device || (argument.role == Argument::kSmallInput && layout.device == Device{}), name,
      " is on ", layout.device, ", expected ", device);
  check.value(argument.role != Argument::kOutput || !may_overlap_itself(layout), name, " has shape ",
              layout.shape, " and strides ", layout.strides, ", expected elements that do not overlap");
}

uintptr_t misalignment(const void* address, size_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment;
}

// The largest power of two, up to `most`, that divides the address.
uintptr_t alignment_of(const void* address, size_t most) {
  return uintptr_t{1} << __builtin_ctzll(reinterpret_cast<uintptr_t>(address) | most);
}

void check_addresses(const Checker& check, Arguments arguments) {
  for (const Argument& argument : arguments) {
    if (!argument.layout || argument.layout->empty()) continue;
    const int64_t element_size = size_of(argument.layout->dtype);
    check.value(argument.data != nullptr, argument.name, " has a null address, expected one for shape ",
                argument.layout->shape);
    check.value(misalignment(argument.data, element_size) == 0, argument.name, " is at address ",
                argument.data, ", expected a multiple of ", element_size);
    if (argument.role != Argument::kOutput) continue;
    for (const Argument& other : arguments) {
      if (&other == &argument || !other.layout) continue;
      const bool may_share = argument.may_be_shared && other.may_be_shared;
      if (may_share && are_same_elements(argument.tensor(), other.tensor())) continue;
      check.value(!may_overlap(argument.tensor(), other.tensor()), argument.name, " overlaps ", other.name,
                  ", expected memory of its own", may_share ? " or the very same elements" : "");
    }
  }
}

void check_held(const Checker& check, Arguments arguments, const Backend& backend) {
  const Device device = backend.device();
  for (const Argument& argument : arguments) {
    if (!argument.layout || argument.layout->device != device || argument.layout->empty()) continue;
    check.value(backend.holds(argument.data, *argument.layout), argument.name,
                " is not inside a buffer of the queue's context on ", device);
  }
}

}  // namespace

void check_layouts(const Checker& check, Arguments arguments, Device device) {
  for (const Argument& argument : arguments) {
    if (argument.layout) check_layout(check, argument, device);
  }
}

void check_memory(const Checker& check, Arguments arguments, const Backend& backend) {
  check_addresses(check, arguments);
  check_held(check, arguments, backend);
}

void check_as_planned(const Checker& check, Arguments arguments, Arguments planned, size_t kernel_alignment) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const char* name = arguments[index].name;
    const Layout* found = arguments[index].layout;
    const Layout* expected = planned[index].layout;
    check.value(!found == !expected, name, found ? " is given" : " is missing", ", unlike in the plan");
    if (!found || !expected) continue;
    check.value(*found == *expected, name, " is ", found->dtype, found->shape, " with strides ",
                found->strides, " on ", found->device, ", expected the plan's ", expected->dtype,
                expected->shape, " with strides ", expected->strides, " on ", expected->device);
    if (arguments[index].role == Argument::kSmallInput) continue;
    const uintptr_t alignment = alignment_of(planned[index].data, kernel_alignment);
    check.value(misalignment(arguments[index].data, alignment) == 0, name, " is at address ",
                arguments[index].data, ", expected a multiple of ", alignment, " as in the plan");
  }
}

void check_workspace(const Checker& check, Arguments arguments, Workspace workspace, size_t needed,
                     const Backend& backend) {
  if (needed == 0) return;
  check.value(workspace.data != nullptr && workspace.size >= needed, "the workspace has ",
              workspace.data ? workspace.size : 0, " bytes, expected at least ", needed);
  check.value(misalignment(workspace.data, kWorkspaceAlignment) == 0, "the workspace is at address ",
              workspace.data, ", expected a multiple of ", kWorkspaceAlignment);
  const ConstTensor bytes(workspace.data,
                          Layout::dense(DType::kU8, {static_cast<int64_t>(needed)}, backend.device()));
  check.value(backend.holds(bytes.data, bytes),
              "the workspace is not inside a buffer of the queue's context on ", bytes.device);
  for (const Argument& argument : arguments) {
    check.value(!argument.layout || !may_overlap(bytes, argument.tensor()), "the workspace overlaps ",
                argument.name, ", expected memory of its own");
  }
}

CallWorkspace::CallWorkspace(const Checker& check, Arguments arguments, const Backend& backend, size_t bytes,
                             const WorkspaceSource& source) {
  if (bytes == 0) return;
  if (source) {
    const Workspace given = source(bytes);
    check_workspace(check, arguments, given, bytes, backend);
    data_ = static_cast<std::byte*>(given.data);
    return;
  }
  try {
    data_ = backend.allocate(bytes);
    owner_ = &backend;
  } catch (const std::bad_alloc&) {
    check.fail<OutOfMemory>("cannot allocate a workspace of ", bytes, " bytes on ", backend.device());
  }
}

CallWorkspace::~CallWorkspace() {
  if (owner_) owner_->release(data_);
}

void trace(const Checker& check, Arguments arguments, const char* kernel_name) {
  const char* verbose = std::getenv("SEQKERN_VERBOSE");
  if (!verbose || std::string_view(verbose) != "1") return;
  std::ostringstream line;
  line << "seqkern: " << check.who;
  for (const Argument& argument : arguments) {
    if (argument.layout)
      line << ' ' << argument.name << '=' << argument.layout->dtype << argument.layout->shape;
  }
  line << " kernel=" << kernel_name << '\n';
  std::fputs(line.str().c_str(), stderr);
}

}  // namespace seqkern
