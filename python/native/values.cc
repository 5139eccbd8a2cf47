#include "values.h"

namespace seqkern::python {
namespace {

// Replaces the error that a failed conversion has set.
[[noreturn]] void fail_conversion(const Named& number, const char* expected) {
  const bool overflowed = PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
  PyErr_Clear();
  if (!overflowed) number.fail_type(expected);
  number.check.fail<ValueError>(number.name, " is ", nb::str(number.value).c_str(), ", expected ", expected,
                                " that fits in 64 bits");
}

}  // namespace

double to_real(const Named& number) {
  // Python would convert an array of one element, and autograd would lose track of it.
  if (find_array_type(number.value)) number.fail_type("a number");
  const double value = PyFloat_AsDouble(number.value.ptr());
  if (value == -1 && PyErr_Occurred()) fail_conversion(number, "a number");
  return value;
}

int64_t to_integer(const Named& number) {
  const int64_t value = PyLong_AsLongLong(number.value.ptr());
  if (value == -1 && PyErr_Occurred()) fail_conversion(number, "an integer");
  return value;
}

uint64_t to_bits(const Named& number) {
  const nb::object integer = nb::steal(PyNumber_Index(number.value.ptr()));
  if (!integer.is_valid()) fail_conversion(number, "an integer");
  if (integer < nb::int_(0)) return to_integer(number);
  const uint64_t value = PyLong_AsUnsignedLongLong(integer.ptr());
  if (PyErr_Occurred()) fail_conversion(number, "an integer");
  return value;
}

bool is_dropout(nb::handle value) {
  static const nb::handle kClass = imported("seqkern._dropout", "Dropout");
  return PyType_IsSubtype(Py_TYPE(value.ptr()), reinterpret_cast<PyTypeObject*>(kClass.ptr())) != 0;
}

std::string to_text(const Named& text, const char* expected) {
  if (!nb::isinstance<nb::str>(text.value)) text.fail_type(expected);
  const auto bytes =
      nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.value.ptr(), "utf-8", "backslashreplace"));
  if (!bytes.is_valid()) throw nb::python_error();
  return {bytes.c_str(), bytes.size()};
}

}  // namespace seqkern::python
