// Finds what a call's tensors need from PyTorch. In Python this look at every argument would take a tenth of
// a small call's time.
#include <algorithm>

#include "array.h"
#include "operators.h"
#include "values.h"

namespace seqkern::python {
namespace {

// As in seqkern._torch.dispatch.
enum Way : uint8_t { kDirect, kRecorded, kDispatched };

Way way_of_tensor(nb::handle tensor, const ArrayType& type) {
  static const nb::handle kIsNegated = PyUnicode_InternFromString("is_neg");
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  // DLPack would hand over a lazily negated tensor without its sign.
  if (type.is_subclass || call_back(tensor.attr(kIsNegated)).is(Py_True)) return kDispatched;
  return nb::getattr(tensor, kRequiresGrad).is(Py_True) ? kRecorded : kDirect;
}

// Looks into tuples and dropouts, `depth` levels down.
// NOLINTNEXTLINE(misc-no-recursion)
Way way_of(nb::handle value, int depth) {
  if (value.is_none() || PyLong_Check(value.ptr()) || PyFloat_CheckExact(value.ptr())) return kDirect;
  Way way = kDirect;
  if (PyTuple_Check(value.ptr())) {
    if (depth == 0) return way;
    for (const nb::handle item : nb::borrow<nb::tuple>(value)) way = std::max(way, way_of(item, depth - 1));
  } else if (const ArrayType* type = find_array_type(value)) {
    if (type->is_tensor()) way = way_of_tensor(value, *type);
  } else if (depth > 0 && is_dropout(value)) {
    for (const char* field : {"p", "seed", "offset", "mask"})
      way = std::max(way, way_of(value.attr(field), 0));
  }
  return way;
}

}  // namespace

void bind_ways(nb::module_& module) {
  // The arguments, the tuple of options among them, and a dropout among those.
  constexpr int kDepth = 3;
  module.def("way_of", [](nb::handle arguments) { return int{way_of(arguments, kDepth)}; });
}

}  // namespace seqkern::python
