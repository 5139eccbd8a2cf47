#include "seqkern/matmul.h"

#include "c_api/plan.h"

namespace seqkern::c_api {
namespace {

MatmulOptions read_options(const Reader& /*read*/, const seqkern_matmul_options& given) {
  return {.trans_x = given.trans_x != 0,
          .trans_y = given.trans_y != 0,
          .scale = given.scale,
          .x_zero_point = given.x_zero_point,
          .y_zero_point = given.y_zero_point,
          .out_zero_point = given.out_zero_point};
}

MatmulTensors forward_tensors(const Reader& read, const seqkern_matmul_tensors& given) {
  return {.x = read.tensor("x", given.x),
          .y = read.tensor("y", given.y),
          .out = read.tensor("out", given.out),
          .scale = read.optional_tensor("scale", given.scale),
          .bias = read.optional_tensor("bias", given.bias),
          .y_zero_point = read.optional_tensor("y_zero_point", given.y_zero_point)};
}

MatmulBackwardTensors backward_tensors(const Reader& read, const seqkern_matmul_backward_tensors& given) {
  return {.dout = read.tensor("dout", given.dout),
          .x = read.tensor("x", given.x),
          .y = read.tensor("y", given.y),
          .dx = read.optional_tensor("dx", given.dx),
          .dy = read.optional_tensor("dy", given.dy),
          .scale = read.optional_tensor("scale", given.scale),
          .dbias = read.optional_tensor("dbias", given.dbias)};
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

SEQKERN_DEFINE_CREATE_AND_RUN(matmul, seqkern_matmul_options, forward_tensors, read_options)
SEQKERN_DEFINE_CREATE_AND_RUN(matmul_backward, seqkern_matmul_options, backward_tensors, read_options)
