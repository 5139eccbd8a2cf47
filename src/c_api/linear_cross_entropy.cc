#include "seqkern/linear_cross_entropy.h"

#include "c_api/plan.h"

namespace seqkern::c_api {
namespace {

static_assert(SEQKERN_REDUCTION_NONE == static_cast<int>(Reduction::kNone));

LinearCrossEntropyOptions read_options(const Reader& read,
                                       const seqkern_linear_cross_entropy_options& given) {
  return {.logit_scale = given.logit_scale,
          .softcap = given.softcap == 0 ? std::nullopt : std::optional(given.softcap),
          .label_smoothing = given.label_smoothing,
          .ignore_index = given.ignore_index,
          .reduction = read.choice("reduction", given.reduction, Reduction::kNone)};
}

template <class Tensors>
Tensors shared_tensors(const Reader& read, const auto& given) {
  Tensors tensors;
  tensors.x = read.tensor("x", given.x);
  tensors.weight = read.tensor("weight", given.weight);
  tensors.labels = read.tensor("labels", given.labels);
  tensors.bias = read.optional_tensor("bias", given.bias);
  tensors.dx = read.optional_tensor("dx", given.dx);
  tensors.dweight = read.optional_tensor("dweight", given.dweight);
  tensors.dbias = read.optional_tensor("dbias", given.dbias);
  return tensors;
}

LinearCrossEntropyTensors forward_tensors(const Reader& read,
                                          const seqkern_linear_cross_entropy_tensors& given) {
  auto tensors = shared_tensors<LinearCrossEntropyTensors>(read, given);
  tensors.loss = read.tensor("loss", given.loss);
  return tensors;
}

LinearCrossEntropyBackwardTensors backward_tensors(
    const Reader& read, const seqkern_linear_cross_entropy_backward_tensors& given) {
  auto tensors = shared_tensors<LinearCrossEntropyBackwardTensors>(read, given);
  tensors.dloss = read.tensor("dloss", given.dloss);
  return tensors;
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

SEQKERN_DEFINE_CREATE_AND_RUN(linear_cross_entropy, seqkern_linear_cross_entropy_options, forward_tensors,
                              read_options)
SEQKERN_DEFINE_CREATE_AND_RUN(linear_cross_entropy_backward, seqkern_linear_cross_entropy_options,
                              backward_tensors, read_options)
