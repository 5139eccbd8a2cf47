#include "seqkern/longformer.h"

#include "c_api/plan.h"

namespace seqkern::c_api {
namespace {

LongformerOptions read_options(const Reader& /*read*/, const seqkern_longformer_options& given) {
  return {.window = given.window,
          .compact_global_q = given.compact_global_q != 0,
          .scale = optional_number(given.scale),
          .dropout = dropout_of(given.dropout),
          .deterministic = given.deterministic != 0};
}

LongformerTensors forward_tensors(const Reader& read, const seqkern_longformer_attention_tensors& given) {
  return {.q = read.tensor("q", given.q),
          .k = read.tensor("k", given.k),
          .v = read.tensor("v", given.v),
          .out = read.tensor("out", given.out),
          .lse = read.optional_tensor("lse", given.lse),
          .is_global = read.optional_tensor("is_global", given.is_global),
          .mask = read.optional_tensor("mask", given.mask),
          .global_q = read.optional_tensor("global_q", given.global_q),
          .global_k = read.optional_tensor("global_k", given.global_k),
          .global_v = read.optional_tensor("global_v", given.global_v)};
}

LongformerBackwardTensors backward_tensors(const Reader& read,
                                           const seqkern_longformer_attention_backward_tensors& given) {
  return {.dout = read.tensor("dout", given.dout),
          .q = read.tensor("q", given.q),
          .k = read.tensor("k", given.k),
          .v = read.tensor("v", given.v),
          .out = read.tensor("out", given.out),
          .lse = read.tensor("lse", given.lse),
          .dlse = read.optional_tensor("dlse", given.dlse),
          .dq = read.optional_tensor("dq", given.dq),
          .dk = read.optional_tensor("dk", given.dk),
          .dv = read.optional_tensor("dv", given.dv),
          .dglobal_q = read.optional_tensor("dglobal_q", given.dglobal_q),
          .dglobal_k = read.optional_tensor("dglobal_k", given.dglobal_k),
          .dglobal_v = read.optional_tensor("dglobal_v", given.dglobal_v),
          .is_global = read.optional_tensor("is_global", given.is_global),
          .mask = read.optional_tensor("mask", given.mask),
          .global_q = read.optional_tensor("global_q", given.global_q),
          .global_k = read.optional_tensor("global_k", given.global_k),
          .global_v = read.optional_tensor("global_v", given.global_v)};
}

constexpr Binding kForward{"longformer_attention", forward_tensors, read_options};
constexpr Binding kBackward{"longformer_attention_backward", backward_tensors, read_options};

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

seqkern_status seqkern_longformer_attention_create(const seqkern_context* context,
                                                   const seqkern_longformer_attention_tensors* layouts,
                                                   const seqkern_longformer_options* options,
                                                   seqkern_plan** plan) {
  return kForward.create(context, layouts, options, plan);
}

seqkern_status seqkern_longformer_attention_run(const seqkern_plan* plan,
                                                const seqkern_longformer_attention_tensors* tensors,
                                                void* workspace, size_t workspace_size) {
  return kForward.run(plan, tensors, {workspace, workspace_size});
}

seqkern_status seqkern_longformer_attention_backward_create(
    const seqkern_context* context, const seqkern_longformer_attention_backward_tensors* layouts,
    const seqkern_longformer_options* options, seqkern_plan** plan) {
  return kBackward.create(context, layouts, options, plan);
}

seqkern_status seqkern_longformer_attention_backward_run(
    const seqkern_plan* plan, const seqkern_longformer_attention_backward_tensors* tensors, void* workspace,
    size_t workspace_size) {
  return kBackward.run(plan, tensors, {workspace, workspace_size});
}
