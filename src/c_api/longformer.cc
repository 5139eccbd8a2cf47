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
          .global_v = read.optional_tensor("global_v", given.global_v),
          .out_remainder = read.optional_tensor("out_remainder", given.out_remainder)};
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
          .global_v = read.optional_tensor("global_v", given.global_v),
          .out_remainder = read.optional_tensor("out_remainder", given.out_remainder)};
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

SEQKERN_DEFINE_CREATE_AND_RUN(longformer_attention, seqkern_longformer_options, forward_tensors, read_options)
SEQKERN_DEFINE_CREATE_AND_RUN(longformer_attention_backward, seqkern_longformer_options, backward_tensors,
                              read_options)
