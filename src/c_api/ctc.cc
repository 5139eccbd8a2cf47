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
          .max_labels = optional_number(given.max_labels)};
}

CtcAlignOptions align_options(const Reader& /*read*/, const seqkern_ctc_align_options& given) {
  return {.blank = given.blank, .max_labels = optional_number(given.max_labels)};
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
          .input_lengths = read.optional_tensor("input_lengths", given.input_lengths)};
}

CtcDecodeTensors decode_tensors(const Reader& read, const seqkern_ctc_greedy_decode_tensors& given) {
  return {.logits = read.tensor("logits", given.logits),
          .labels = read.tensor("labels", given.labels),
          .lengths = read.tensor("lengths", given.lengths),
          .input_lengths = read.optional_tensor("input_lengths", given.input_lengths)};
}

constexpr Binding kLoss{"ctc_loss", loss_tensors, loss_options};
constexpr Binding kAlign{"ctc_align", align_tensors, align_options};
constexpr Binding kDecode{"ctc_greedy_decode", decode_tensors, decode_options};

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern::c_api;

seqkern_status seqkern_ctc_loss_create(const seqkern_context* context,
                                       const seqkern_ctc_loss_tensors* layouts,
                                       const seqkern_ctc_loss_options* options, seqkern_plan** plan) {
  return kLoss.create(context, layouts, options, plan);
}

seqkern_status seqkern_ctc_loss_run(const seqkern_plan* plan, const seqkern_ctc_loss_tensors* tensors,
                                    void* workspace, size_t workspace_size) {
  return kLoss.run(plan, tensors, {workspace, workspace_size});
}

seqkern_status seqkern_ctc_align_create(const seqkern_context* context,
                                        const seqkern_ctc_align_tensors* layouts,
                                        const seqkern_ctc_align_options* options, seqkern_plan** plan) {
  return kAlign.create(context, layouts, options, plan);
}

seqkern_status seqkern_ctc_align_run(const seqkern_plan* plan, const seqkern_ctc_align_tensors* tensors,
                                     void* workspace, size_t workspace_size) {
  return kAlign.run(plan, tensors, {workspace, workspace_size});
}

seqkern_status seqkern_ctc_greedy_decode_create(const seqkern_context* context,
                                                const seqkern_ctc_greedy_decode_tensors* layouts,
                                                const seqkern_ctc_greedy_decode_options* options,
                                                seqkern_plan** plan) {
  return kDecode.create(context, layouts, options, plan);
}

seqkern_status seqkern_ctc_greedy_decode_run(const seqkern_plan* plan,
                                             const seqkern_ctc_greedy_decode_tensors* tensors,
                                             void* workspace, size_t workspace_size) {
  return kDecode.run(plan, tensors, {workspace, workspace_size});
}
