#include "seqkern/attention.h"

#include "c_api/plan.h"

namespace seqkern::c_api {
namespace {

AttentionOptions read_options(const Reader& /*read*/, const seqkern_attention_options& given) {
  return {.scale = optional_number(given.scale),
          .softcap = given.softcap,
          .causal = given.causal != 0,
          .window = {optional_number(given.window_left), optional_number(given.window_right)},
          .q_offset = optional_number(given.q_offset),
          .dropout = dropout_of(given.dropout),
          .deterministic = given.deterministic != 0,
          .q_offset_last = given.q_offset_last != 0,
          .batch_invariant = given.batch_invariant != 0,
          .mask_block = {optional_number(given.mask_block_queries).value_or(1),
                         optional_number(given.mask_block_keys).value_or(1)},
          .k_scale = optional_number(given.k_scale),
          .v_scale = optional_number(given.v_scale)};
}

AttentionTensors forward_tensors(const Reader& read, const seqkern_attention_tensors& given) {
  return {.q = read.tensor("q", given.q),
          .k = read.tensor("k", given.k),
          .v = read.tensor("v", given.v),
          .out = read.tensor("out", given.out),
          .lse = read.optional_tensor("lse", given.lse),
          .mask = read.optional_tensor("mask", given.mask),
          .scale = read.optional_tensor("scale", given.scale),
          .q_offset = read.optional_tensor("q_offset", given.q_offset),
          .kv_lengths = read.optional_tensor("kv_lengths", given.kv_lengths),
          .out_remainder = read.optional_tensor("out_remainder", given.out_remainder),
          .q_starts = read.optional_tensor("q_starts", given.q_starts),
          .kv_starts = read.optional_tensor("kv_starts", given.kv_starts),
          .pages = read.optional_tensor("pages", given.pages),
          .k_scale = read.optional_tensor("k_scale", given.k_scale),
          .v_scale = read.optional_tensor("v_scale", given.v_scale),
          .distance_bias = read.optional_tensor("distance_bias", given.distance_bias),
          .sinks = read.optional_tensor("sinks", given.sinks)};
}

AttentionBackwardTensors backward_tensors(const Reader& read,
                                          const seqkern_attention_backward_tensors& given) {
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
          .dmask = read.optional_tensor("dmask", given.dmask),
          .mask = read.optional_tensor("mask", given.mask),
          .scale = read.optional_tensor("scale", given.scale),
          .q_offset = read.optional_tensor("q_offset", given.q_offset),
          .kv_lengths = read.optional_tensor("kv_lengths", given.kv_lengths),
          .out_remainder = read.optional_tensor("out_remainder", given.out_remainder),
          .q_starts = read.optional_tensor("q_starts", given.q_starts),
          .kv_starts = read.optional_tensor("kv_starts", given.kv_starts),
          .distance_bias = read.optional_tensor("distance_bias", given.distance_bias),
          .sinks = read.optional_tensor("sinks", given.sinks),
          .ddistance_bias = read.optional_tensor("ddistance_bias", given.ddistance_bias),
          .dsinks = read.optional_tensor("dsinks", given.dsinks)};
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

SEQKERN_DEFINE_CREATE_AND_RUN(attention, seqkern_attention_options, forward_tensors, read_options)
SEQKERN_DEFINE_CREATE_AND_RUN(attention_backward, seqkern_attention_options, backward_tensors, read_options)

seqkern_status seqkern_merge_attention(const seqkern_context* context,
                                       const seqkern_merge_attention_tensors* tensors) {
  return guarded([&] {
    const seqkern::Checker check{"merge_attention"};
    const Reader read{check, required(check, "context", context).context.device()};
    const auto given = read.sized("tensors", tensors);
    const auto outs = read.tensors("outs", given.outs, given.count);
    const auto lses = read.tensors("lses", given.lses, given.count);
    merge_attention(context->context,
                    {outs, lses, read.tensor("out", given.out), read.tensor("lse", given.lse)});
  });
}
