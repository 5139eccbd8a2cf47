#include "seqkern/matmul.h"

#include "c_api/plan.h"

namespace seqkern::c_api {
namespace {

MatmulOptions read_options(const Reader& /*read*/, const seqkern_matmul_options& given) {
  return {.trans_x = given.trans_x != 0, .trans_y = given.trans_y != 0, .scale = given.scale};
}

MatmulTensors forward_tensors(const Reader& read, const seqkern_matmul_tensors& given) {
  return {.x = read.tensor("x", given.x),
          .y = read.tensor("y", given.y),
          .out = read.tensor("out", given.out),
          .scale = read.optional_tensor("scale", given.scale)};
}

MatmulBackwardTensors backward_tensors(const Reader& read, const seqkern_matmul_backward_tensors& given) {
  return {.dout = read.tensor("dout", given.dout),
          .x = read.tensor("x", given.x),
          .y = read.tensor("y", given.y),
          .dx = read.optional_tensor("dx", given.dx),
          .dy = read.optional_tensor("dy", given.dy),
          .scale = read.optional_tensor("scale", given.scale)};
}

constexpr Binding kForward{"matmul", forward_tensors, read_options};
constexpr Binding kBackward{"matmul_backward", backward_tensors, read_options};

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

seqkern_status seqkern_matmul_create(const seqkern_context* context, const seqkern_matmul_tensors* layouts,
                                     const seqkern_matmul_options* options, seqkern_plan** plan) {
  return kForward.create(context, layouts, options, plan);
}

seqkern_status seqkern_matmul_run(const seqkern_plan* plan, const seqkern_matmul_tensors* tensors,
                                  void* workspace, size_t workspace_size) {
  return kForward.run(plan, tensors, {workspace, workspace_size});
}

seqkern_status seqkern_matmul_backward_create(const seqkern_context* context,
                                              const seqkern_matmul_backward_tensors* layouts,
                                              const seqkern_matmul_options* options, seqkern_plan** plan) {
  return kBackward.create(context, layouts, options, plan);
}

seqkern_status seqkern_matmul_backward_run(const seqkern_plan* plan,
                                           const seqkern_matmul_backward_tensors* tensors, void* workspace,
                                           size_t workspace_size) {
  return kBackward.run(plan, tensors, {workspace, workspace_size});
}
