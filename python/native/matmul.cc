#include "seqkern/matmul.h"

#include "call.h"
#include "fields.h"
#include "operators.h"
#include "values.h"

namespace seqkern::python {
namespace {

template <Literal kTable, class Tensors>
MatmulOptions read_options(Call& call, Fields<kTable> fields, Tensors& tensors) {
  MatmulOptions options{.trans_x = fields.is_true("trans_x"_field),
                        .trans_y = fields.is_true("trans_y"_field)};
  const nb::handle scale = fields["scale"_field];
  if (is_vector(scale)) {
    tensors.scale = call.small_input("scale", scale, DType::kF64);
  } else {
    options.scale = to_real({call.check(), "scale", scale});
  }
  return options;
}

// An integer, or an array of one, as ONNX has it.
int64_t to_zero_point(const Named& given) {
  const ArrayType* type = PyLong_Check(given.value.ptr()) ? nullptr : find_array_type(given.value);
  if (!type) return to_integer(given);
  for (const nb::handle size : given.value.attr("shape")) {
    given.check.value(nb::cast<int64_t>(size) == 1, given.name, " has a dimension of size ",
                      nb::cast<int64_t>(size), ", expected one value");
  }
  const nb::object array = type->is_pyopencl ? pyopencl_to_host(given) : nb::borrow(given.value);
  return to_integer({given.check, given.name, array.attr("item")()});
}

nb::object forward(nb::handle x, nb::handle y, const nb::tuple& tuple, nb::handle given_out) {
  const Fields<"MATMUL"> fields(tuple);
  const nb::handle y_zero_point = fields["y_zero_point"_field];
  const nb::handle dtype = fields["dtype"_field];
  Call call("matmul", fields["backend"_field], Derivative::kExists);
  MatmulTensors tensors{.x = call.input("x", x), .y = call.input("y", y), .out = {}};
  MatmulOptions options = read_options(call, fields, tensors);
  tensors.bias = call.small_input("bias", fields["bias"_field], DType::kF64);
  options.x_zero_point = to_zero_point({call.check(), "x_zero_point", fields["x_zero_point"_field]});
  options.out_zero_point = to_zero_point({call.check(), "out_zero_point", fields["out_zero_point"_field]});
  if (!PyLong_Check(y_zero_point.ptr()) && is_vector(y_zero_point)) {
    tensors.y_zero_point = call.small_input("y_zero_point", y_zero_point, DType::kI64);
  } else {
    options.y_zero_point = to_integer({call.check(), "y_zero_point", y_zero_point});
  }
  const DType usual = is_floating(tensors.x.dtype) ? tensors.x.dtype : DType::kF32;
  const DType type = to_optional_dtype(dtype).value_or(usual);
  const Result out =
      given_out.is_none()
          ? call.result(Layout::dense(type, matmul_shape(tensors.x.shape, tensors.y.shape, options)))
          : call.result("out", given_out);
  tensors.out = *out.tensor;
  call.check().type(dtype.is_none() || tensors.out.dtype == type, "out has type ", tensors.out.dtype,
                    ", expected ", type, ", as dtype");
  call.run(matmul, tensors, options);
  return out.array;
}

// `wanted` has a flag for x, y and the bias.
nb::tuple backward(nb::handle dout, nb::handle x, nb::handle y, const nb::tuple& tuple, nb::handle wanted) {
  const Fields<"MATMUL_BACKWARD"> fields(tuple);
  const auto wants = [&](int index) { return nb::cast<bool>(wanted[index]); };
  Call call("matmul_backward", fields["backend"_field]);
  MatmulBackwardTensors tensors{
      .dout = call.input("dout", dout), .x = call.input("x", x), .y = call.input("y", y)};
  const MatmulOptions options = read_options(call, fields, tensors);
  const Result dx = wants(0) ? call.result(tensors.x.dense_like(tensors.x.shape)) : Result{};
  const Result dy = wants(1) ? call.result(tensors.y.dense_like(tensors.y.shape)) : Result{};
  const int rank = tensors.dout.rank();
  const Dims columns{rank > 0 ? tensors.dout.size(rank - 1) : 1};
  const Result dbias = wants(2) ? call.result(Layout::dense(tensors.dout.dtype, columns)) : Result{};
  tensors.dbias = dbias.tensor;
  tensors.dx = dx.tensor;
  tensors.dy = dy.tensor;
  call.run(matmul_backward, tensors, options);
  return nb::make_tuple(dx.array, dy.array, dbias.array);
}

}  // namespace

void bind_matmul(nb::module_& module) {
  define_operator(module, "matmul", forward);
  define_operator(module, "matmul_backward", backward);
}

}  // namespace seqkern::python
