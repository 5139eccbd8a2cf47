// The tuple in which the package passes an operator's options.
#pragma once

#include <nanobind/nanobind.h>

namespace seqkern::python {

class Fields {
 public:
  Fields(const nanobind::tuple& tuple, size_t size) : tuple_(tuple) {
    if (tuple.size() != size) throw nanobind::index_error();
  }

  nanobind::handle operator[](int field) const { return PyTuple_GET_ITEM(tuple_.ptr(), field); }
  bool is_true(int field) const { return static_cast<bool>(nanobind::bool_((*this)[field])); }

 private:
  nanobind::handle tuple_;
};

}  // namespace seqkern::python
