#include "seqkern/matmul.h"

#include "call.h"
#include "operators.h"
#include "values.h"

namespace seqkern::python {
namespace {

template <class Tensors>
MatmulOptions read_options(Call& call, bool trans_x, bool trans_y, nb::handle scale, Tensors& tensors) {
  MatmulOptions options{.trans_x = trans_x, .trans_y = trans_y};
  if (is_vector(scale)) {
    tensors.scale = call.small_input("scale", scale, DType::kF64);
  } else {
    options.scale = to_real({call.check(), "scale", scale});
  }
  return options;
}

nb::object forward(nb::handle x, nb::handle y, bool trans_x, bool trans_y, nb::handle scale, nb::handle dtype,
                   nb::handle given_out, nb::handle backend) {
  Call call("matmul", backend, Derivative::kExists);
  MatmulTensors tensors{.x = call.input("x", x), .y = call.input("y", y), .out = {}};
  const MatmulOptions options = read_options(call, trans_x, trans_y, scale, tensors);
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

nb::tuple backward(nb::handle dout, nb::handle x, nb::handle y, bool trans_x, bool trans_y, nb::handle scale,
                   bool wants_x, bool wants_y, nb::handle backend) {
  Call call("matmul_backward", backend);
  MatmulBackwardTensors tensors{
      .dout = call.input("dout", dout), .x = call.input("x", x), .y = call.input("y", y)};
  const MatmulOptions options = read_options(call, trans_x, trans_y, scale, tensors);
  const Result dx = wants_x ? call.result(tensors.x.dense_like(tensors.x.shape)) : Result{};
  const Result dy = wants_y ? call.result(tensors.y.dense_like(tensors.y.shape)) : Result{};
  tensors.dx = dx.tensor;
  tensors.dy = dy.tensor;
  call.run(matmul_backward, tensors, options);
  return nb::make_tuple(dx.array, dy.array);
}

}  // namespace

void bind_matmul(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("matmul", forward, any, any, any, any, any, any, any, any);
  module.def("matmul_backward", backward, any, any, any, any, any, any, any, any, any);
}

}  // namespace seqkern::python
