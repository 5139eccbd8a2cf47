#include "seqkern/softmax.h"

#include "c_api/plan.h"

namespace seqkern::c_api {
namespace {

static_assert(SEQKERN_POST_OP_RELU == int{PostOp::kRelu} && SEQKERN_POST_OP_ROUND == int{PostOp::kRound});

Blocked blocked_of(const Reader& read, const seqkern_blocked& given) {
  Blocked blocked{read.dims("blocked", given.rank, given.shape)};
  for (const seqkern_block& block : read.array("blocks", given.blocks, given.block_count)) {
    blocked.blocks.push_back({block.axis, block.size});
  }
  return blocked;
}

SoftmaxOptions read_options(const Reader& read, const seqkern_softmax_options& given) {
  SoftmaxOptions options{.axis = given.axis,
                         .log = given.log != 0,
                         .logit_scale = given.logit_scale,
                         .inf_as_zero = given.inf_as_zero != 0,
                         .src_scale = given.src_scale,
                         .dst_scale = given.dst_scale,
                         .dropout = dropout_of(given.dropout)};
  for (const seqkern_post_op& op : read.array("post_ops", given.post_ops, given.post_op_count)) {
    options.post_ops.push_back({read.choice("a post-op's kind", op.kind, PostOp::kRound),
                                optional_number(op.alpha), optional_number(op.beta)});
  }
  if (given.blocked) options.blocked = blocked_of(read, *given.blocked);
  return options;
}

SoftmaxScales scales_of(const Reader& read, const auto& given) {
  return {read.optional_tensor("logit_scale", given.logit_scale),
          read.optional_tensor("src_scale", given.src_scale),
          read.optional_tensor("dst_scale", given.dst_scale)};
}

SoftmaxTensors forward_tensors(const Reader& read, const seqkern_softmax_tensors& given) {
  return {.x = read.tensor("x", given.x),
          .out = read.tensor("out", given.out),
          .mask = read.optional_tensor("mask", given.mask),
          .operands = read.tensors("operands", given.operands, given.operand_count),
          .scales = scales_of(read, given)};
}

SoftmaxBackwardTensors backward_tensors(const Reader& read, const seqkern_softmax_backward_tensors& given) {
  return {.dy = read.tensor("dy", given.dy),
          .y = read.tensor("y", given.y),
          .dx = read.tensor("dx", given.dx),
          .scales = scales_of(read, given)};
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

SEQKERN_DEFINE_CREATE_AND_RUN(softmax, seqkern_softmax_options, forward_tensors, read_options)
SEQKERN_DEFINE_CREATE_AND_RUN(softmax_backward, seqkern_softmax_options, backward_tensors, read_options)
