// Finds what a call needs from PyTorch. In Python these questions would take a quarter of a small call's
// time. seqkern._torch.private has the names that they use.
#include <algorithm>

#include "array.h"
#include "operators.h"
#include "values.h"

namespace seqkern::python {
namespace {

// As in seqkern._torch.dispatch.
enum Way : uint8_t { kDirect, kRecorded, kDispatched };

nb::handle of_pytorch(const char* name) { return imported("seqkern._torch.private", name); }

bool says_yes(nb::handle question) { return static_cast<bool>(nb::bool_(call_back(question))); }

// Whether a tracer, a mode or a transform needs to see each operator. The compiler never gets here.
bool is_watched() {
  static const nb::handle kWatchers[] = {of_pytorch("count_dispatch_modes"), of_pytorch("is_transformed"),
                                         of_pytorch("is_jit_tracing")};
  static const nb::handle kHasFunctionModes = of_pytorch("has_function_modes");
  static const nb::handle kHasWatchingMode = of_pytorch("has_watching_mode");
  static const nb::handle kForwardMode = of_pytorch("forward_ad");
  static const nb::handle kLevel = of_pytorch("FORWARD_LEVEL");
  return std::ranges::any_of(kWatchers, says_yes) ||
         (says_yes(kHasFunctionModes) && says_yes(kHasWatchingMode)) ||
         nb::cast<int>(nb::getattr(kForwardMode, kLevel)) >= 0;
}

bool is_scalar(nb::handle value) {
  return value.is_none() || PyFloat_CheckExact(value.ptr()) || PyBool_Check(value.ptr()) ||
         PyLong_CheckExact(value.ptr()) || PyUnicode_CheckExact(value.ptr());
}

Way way_of_tensor(nb::handle tensor, const ArrayType& type) {
  static const nb::handle kIsNegated = PyUnicode_InternFromString("is_neg");
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  // DLPack would hand over a lazily negated tensor without its sign.
  if (type.is_subclass || call_back(tensor.attr(kIsNegated)).is(Py_True)) return kDispatched;
  return nb::getattr(tensor, kRequiresGrad).is(Py_True) ? kRecorded : kDirect;
}

// Looks into tuples and dropouts: by default the arguments, the options among them, and a dropout there.
// NOLINTNEXTLINE(misc-no-recursion)
Way way_of(nb::handle value, int depth = 3) {
  Way way = kDirect;
  if (PyTuple_Check(value.ptr())) {
    if (depth == 0) return way;
    for (const nb::handle item : nb::borrow<nb::tuple>(value)) {
      if (!is_scalar(item)) way = std::max(way, way_of(item, depth - 1));
    }
  } else if (const ArrayType* type = find_array_type(value)) {
    if (type->is_tensor()) way = way_of_tensor(value, *type);
  } else if (depth > 0 && is_dropout(value)) {
    for (const char* field : {"p", "seed", "offset", "mask"})
      way = std::max(way, way_of(value.attr(field), 0));
  }
  return way;
}

int route(const nb::tuple& arguments) {
  static const nb::handle kIsMeta = PyUnicode_InternFromString("is_meta");
  static const nb::handle kIsGradEnabled = imported("torch", "is_grad_enabled");
  if (is_watched() || nb::getattr(arguments[0], kIsMeta).is(Py_True)) return kDispatched;
  const Way way = way_of(arguments);
  return way == kRecorded && !says_yes(kIsGradEnabled) ? kDirect : way;
}

}  // namespace

void bind_ways(nb::module_& module) {
  module.def("is_watched", is_watched);
  module.def("route", route);
  module.def("way_of", [](nb::handle arguments) { return int{way_of(arguments)}; });
  module.def("are_scalars",
             [](const nb::tuple& values) { return std::all_of(values.begin(), values.end(), is_scalar); });
}

}  // namespace seqkern::python
