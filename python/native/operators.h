// Each adds one operator's functions to the module.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "call.h"

namespace seqkern::python {

// Adds a function of arrays, any argument of which may be None. A call that JAX traces is made again by
// seqkern._jax, which costs the other calls nothing.
template <class Results, class... Arguments>
void define_operator(nb::module_& module, const std::string& name, Results (*function)(Arguments...)) {
  const auto call = [name, function](Arguments... arguments) -> nb::object {
    try {
      return function(arguments...);
    } catch (const NeedsJax&) {
      const nb::object stand_in = nb::module_::import_("seqkern._jax.operators").attr("stand_in");
      return call_back(stand_in, name.c_str(), arguments...);
    }
  };
  module.def(name.c_str(), call, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

void bind_attention(nanobind::module_& module);
void bind_beam_search(nanobind::module_& module);
void bind_ctc(nanobind::module_& module);
void bind_linear_cross_entropy(nanobind::module_& module);
void bind_longformer(nanobind::module_& module);
void bind_ways(nanobind::module_& module);
void bind_softmax(nanobind::module_& module);
void bind_matmul(nanobind::module_& module);

}  // namespace seqkern::python
