#include "seqkern/ctc.h"

#include "c_api/plan.h"

namespace seqkern::c_api {
namespace {

static_assert(SEQKERN_CTC_INFEASIBLE_INF == static_cast<int>(CtcInfeasible::kInf));

CtcLossOptions loss_options(const Reader& read, const seqkern_ctc_loss_options& given) {
  return {.blank = given.blank,
          .collapse_repeated = given.collapse_repeated != 0,
          .merge_repeated = given.merge_repeated != 0,
          .infeasible = read.choice("infeasible", given.infeasible, CtcInfeasible::kInf),
          .max_labels = optional_number(given.max_labels),
          .normalize = given.skip_softmax == 0};
}

CtcAlignOptions align_options(const Reader& /*read*/, const seqkern_ctc_align_options& given) {
  return {.blank = given.blank,
          .max_labels = optional_number(given.max_labels),
          .normalize = given.skip_softmax == 0};
}

CtcDecodeOptions decode_options(const Reader& /*read*/, const seqkern_ctc_greedy_decode_options& given) {
  return {.blank = given.blank, .merge_repeated = given.merge_repeated != 0};
}

CtcLabels labels_of(const Reader& read, const auto& given) {
  return {read.tensor("labels", given.labels), read.optional_tensor("label_lengths", given.label_lengths),
          read.optional_tensor("label_indices", given.label_indices)};
}

CtcLossTensors loss_tensors(const Reader& read, const seqkern_ctc_loss_tensors& given) {
  return {.logits = read.tensor("logits", given.logits),
          .labels = labels_of(read, given),
          .loss = read.tensor("loss", given.loss),
          .grad = read.optional_tensor("grad", given.grad),
          .input_lengths = read.optional_tensor("input_lengths", given.input_lengths)};
}

CtcAlignTensors align_tensors(const Reader& read, const seqkern_ctc_align_tensors& given) {
  return {.logits = read.tensor("logits", given.logits),
          .labels = labels_of(read, given),
          .path = read.tensor("path", given.path),
          .score = read.tensor("score", given.score),
          .input_lengths = read.optional_tensor("input_lengths", given.input_lengths),
          .frame_scores = read.optional_tensor("frame_scores", given.frame_scores)};
}

CtcDecodeTensors decode_tensors(const Reader& read, const seqkern_ctc_greedy_decode_tensors& given) {
  return {.logits = read.tensor("logits", given.logits),
          .labels = read.tensor("labels", given.labels),
          .lengths = read.tensor("lengths", given.lengths),
          .input_lengths = read.optional_tensor("input_lengths", given.input_lengths)};
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

SEQKERN_DEFINE_CREATE_AND_RUN(ctc_loss, seqkern_ctc_loss_options, loss_tensors, loss_options)
SEQKERN_DEFINE_CREATE_AND_RUN(ctc_align, seqkern_ctc_align_options, align_tensors, align_options)
SEQKERN_DEFINE_CREATE_AND_RUN(ctc_greedy_decode, seqkern_ctc_greedy_decode_options, decode_tensors,
                              decode_options)
