// The tuple in which the package passes an operator's options. Its order is that of a table in
// seqkern._tables, which is asked once for the place of each name.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

namespace seqkern::python {

// A string literal as a template argument.
template <size_t kSize>
struct Literal {
  char text[kSize] = {};

  constexpr Literal(const char (&given)[kSize]) { std::copy_n(given, kSize, text); }
};

template <Literal kName>
struct Field {};

template <Literal kName>
constexpr Field<kName> operator""_field() {
  return {};
}

template <Literal kTable>
class Fields {
 public:
  explicit Fields(const nanobind::tuple& tuple) : tuple_(tuple) {
    static const size_t kSize = nanobind::len(names());
    if (tuple.size() != kSize) throw nanobind::index_error("the options do not match their table");
  }

  template <Literal kName>
  nanobind::handle operator[](Field<kName> /*field*/) const {
    static const auto kPlace = nanobind::cast<Py_ssize_t>(names().attr("index")(kName.text));
    return NB_TUPLE_GET_ITEM(tuple_.ptr(), kPlace);
  }

  template <Literal kName>
  bool is_true(Field<kName> field) const {
    return static_cast<bool>(nanobind::bool_((*this)[field]));
  }

 private:
  static nanobind::object names() {
    return nanobind::module_::import_("seqkern._tables").attr(kTable.text).attr("names");
  }

  nanobind::handle tuple_;
};

}  // namespace seqkern::python
