// The bindings of the operators that make (out, lse) from q, k, v and a tuple of options, and of their
// backwards. An operator is a struct with:
//
//   kName, kBackwardName      its names in Python
//   kForward, kBackward       its C++ functions, on Tensors and BackwardTensors
//   Given                     the Fields of its table
//   read(call, fields, t)     sorts the tuple into t and the options that it returns
//   gradients(t)              its Gradients, in the order of `wanted`
#pragma once

#include <string>

#include "call.h"
#include "fields.h"
#include "operators.h"

namespace seqkern::python {

struct Gradient {
  std::optional<Tensor>& tensor;
  Layout input;
};

inline Layout lse_layout(const Layout& q) {
  return Layout::dense(accumulator_of(q.dtype), {q.size(0), q.size(1), q.size(2)}, q.device);
}

// For another rank any layout will do, as the operator refuses the inputs first.
inline Layout out_layout(const Layout& q, const Layout& v) {
  return q.rank() == 4 ? q.dense_like({q.size(0), q.size(1), q.size(2), v.size(3)})
                       : Layout::dense(q.dtype, {0});
}

enum class Results { kOut, kWithLse, kWithRemainder };

template <class Op>
nb::object run_forward(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& tuple, Results wanted,
                       nb::handle given_out) {
  const typename Op::Given fields(tuple);
  Call call(Op::kName, fields["backend"_field], Derivative::kExists);
  typename Op::Tensors tensors{
      .q = call.input("q", q), .k = call.input("k", k), .v = call.input("v", v), .out = {}};
  const auto options = Op::read(call, fields, tensors);
  const Result out =
      given_out.is_none() ? call.result(out_layout(tensors.q, tensors.v)) : call.result("out", given_out);
  const Result lse = wanted != Results::kOut ? call.result(lse_layout(tensors.q)) : Result{};
  Result remainder;
  if (wanted == Results::kWithRemainder) {
    Layout layout = out_layout(tensors.q, tensors.v);
    layout.dtype = DType::kBF16;
    remainder = call.result(layout);
  }
  tensors.out = *out.tensor;
  tensors.lse = lse.tensor;
  tensors.out_remainder = remainder.tensor;
  call.run(Op::kForward, tensors, options);
  if (wanted == Results::kOut) return out.array;
  return wanted == Results::kWithLse ? nb::make_tuple(out.array, lse.array)
                                     : nb::make_tuple(out.array, lse.array, remainder.array);
}

template <class Op>
nb::object forward(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& tuple, bool return_lse,
                   nb::handle given_out) {
  return run_forward<Op>(q, k, v, tuple, return_lse ? Results::kWithLse : Results::kOut, given_out);
}

template <class Op>
nb::object forward_with_remainder(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& tuple) {
  return run_forward<Op>(q, k, v, tuple, Results::kWithRemainder, nb::none());
}

// `wanted` has a flag for each of the first gradients: a saved program may know fewer than there are.
template <class Op>
nb::list backward(nb::handle dout, nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse,
                  nb::handle dlse, nb::handle remainder, const nb::tuple& tuple, nb::handle wanted,
                  bool deterministic) {
  const typename Op::Given fields(tuple);
  Call call(Op::kBackwardName, fields["backend"_field]);
  typename Op::BackwardTensors tensors{.dout = call.input("dout", dout),
                                       .q = call.input("q", q),
                                       .k = call.input("k", k),
                                       .v = call.input("v", v),
                                       .out = call.input("out", out),
                                       .lse = call.input("lse", lse),
                                       .dlse = call.optional_input("dlse", dlse),
                                       .out_remainder = call.optional_input("out_remainder", remainder)};
  auto options = Op::read(call, fields, tensors);
  options.deterministic = deterministic;
  nb::list arrays;
  for (const auto& [tensor, input] : Op::gradients(tensors)) {
    if (arrays.size() == nb::len(wanted)) break;
    const Result result =
        nb::cast<bool>(wanted[arrays.size()]) ? call.result(input.dense_like(input.shape)) : Result{};
    tensor = result.tensor;
    arrays.append(result.array);
  }
  call.run(Op::kBackward, tensors, options);
  return arrays;
}

template <class Op>
void bind_attention_like(nb::module_& module) {
  define_operator(module, Op::kName, forward<Op>);
  define_operator(module, std::string(Op::kName) + "_with_remainder", forward_with_remainder<Op>);
  define_operator(module, Op::kBackwardName, backward<Op>);
}

}  // namespace seqkern::python
