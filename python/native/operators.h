// Each adds one operator's functions to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace seqkern::python {

void bind_attention(nanobind::module_& module);
void bind_beam_search(nanobind::module_& module);
void bind_ctc(nanobind::module_& module);
void bind_linear_cross_entropy(nanobind::module_& module);
void bind_longformer(nanobind::module_& module);
void bind_ways(nanobind::module_& module);
void bind_softmax(nanobind::module_& module);
void bind_matmul(nanobind::module_& module);

}  // namespace seqkern::python
