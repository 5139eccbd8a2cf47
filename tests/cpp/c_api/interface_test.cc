// What the C interface adds to the C++ one: handles, statuses, and the reading of its structs.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "c_api/call.h"

namespace seqkern::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

template <class T>
seqkern_tensor view(std::vector<T>& values, const Shape& shape) {
  const int32_t dtype = std::is_same_v<T, float> ? SEQKERN_F32 : sizeof(T) == 1 ? SEQKERN_U8 : SEQKERN_I32;
  seqkern_tensor tensor{};
  EXPECT_EQ(
      seqkern_tensor_dense(values.data(), dtype, static_cast<int32_t>(shape.size()), shape.data(), &tensor),
      SEQKERN_OK);
  return tensor;
}

template <class Tensors, class Options>
void call(seqkern_status (*create)(const seqkern_context*, const Tensors*, const Options*, seqkern_plan**),
          seqkern_status (*run)(const seqkern_plan*, const Tensors*, void*, size_t), Tensors tensors,
          const std::type_identity_t<Options>* options, const ContextHandle& context = cpu_context(1)) {
  tensors.struct_size = sizeof(tensors);
  seqkern_plan* made = nullptr;
  ASSERT_EQ(create(context.get(), &tensors, options, &made), SEQKERN_OK) << seqkern_last_error();
  const PlanHandle plan(made, seqkern_plan_destroy);
  EXPECT_THAT(seqkern_plan_kernel_name(made), testing::AnyOf(HasSubstr("cpu_"), HasSubstr("pieces")));
  const GuardedMemory workspace(seqkern_plan_workspace_size(made), false);
  ASSERT_EQ(run(made, &tensors, workspace.bytes().data(), workspace.bytes().size()), SEQKERN_OK)
      << seqkern_last_error();
}

auto is_near(const std::vector<float>& expected) { return Pointwise(FloatNear(1e-5F), expected); }

// Equal scores make each result the mean of the values that its query sees.
TEST(CInterface, ReadsTheOptionsOfAttentionAndLongformer) {
  std::vector<float> zeros(4), values{0, 2, 4, 10}, result(4);
  std::vector<int32_t> flags{0, 0, 0, 1};
  const auto qk = view(zeros, {1, 1, 4, 1}), v = view(values, {1, 1, 4, 1}), out = view(result, {1, 1, 4, 1});
  const int64_t left = 0, right = 1, offset = 1;
  seqkern_attention_options options = SEQKERN_ATTENTION_OPTIONS;
  options.window_left = &left;
  options.window_right = &right;
  options.q_offset = &offset;
  call(seqkern_attention_create, seqkern_attention_run, {.q = &qk, .k = &qk, .v = &v, .out = &out}, &options);
  EXPECT_THAT(result, is_near({3, 7, 10, 0}));

  std::vector<int32_t> three{3};
  const auto kv_lengths = view(three, {1});
  options.q_offset = nullptr;
  options.q_offset_last = 1;
  call(seqkern_attention_create, seqkern_attention_run,
       {.q = &qk, .k = &qk, .v = &v, .out = &out, .kv_lengths = &kv_lengths}, &options);
  EXPECT_THAT(result, is_near({0, 1, 3, 4}));

  std::vector<int32_t> swapped{1, 0};
  const auto pages = view(swapped, {1, 2}), k_pool = view(zeros, {2, 1, 2, 1}),
             v_pool = view(values, {2, 1, 2, 1});
  options.batch_invariant = 1;
  call(seqkern_attention_create, seqkern_attention_run,
       {.q = &qk, .k = &k_pool, .v = &v_pool, .out = &out, .kv_lengths = &kv_lengths, .pages = &pages},
       &options);
  EXPECT_THAT(result, is_near({4, 7, 5, 0}));

  const auto is_global = view(flags, {1, 4});
  call(seqkern_longformer_attention_create, seqkern_longformer_attention_run,
       {.q = &qk, .k = &qk, .v = &v, .out = &out, .is_global = &is_global}, nullptr);
  EXPECT_THAT(result, is_near({5, 6, 7, 4}));
}

TEST(CInterface, ReadsAn8BitCacheAndAMaskOfBlocks) {
  std::vector<uint8_t> bytes{0x00, 0x38, 0x40, 0x48}, flags{1, 0, 0, 1};  // 0, 1, 2 and 4 in float8
  std::vector<float> ones{1, 1}, result(2), zero{0}, half{0.5};
  const auto q = view(ones, {1, 1, 2, 1}), out = view(result, {1, 1, 2, 1});
  auto kv = view(bytes, {1, 1, 4, 1}), mask = view(flags, {2, 2});
  kv.dtype = SEQKERN_F8E4M3;
  mask.dtype = SEQKERN_BOOL;
  const int64_t keys = 2;
  const double k_number = std::log(3), v_number = 4;
  seqkern_attention_options options = SEQKERN_ATTENTION_OPTIONS;
  options.mask_block_keys = &keys;
  seqkern_attention_tensors tensors{.q = &q, .k = &kv, .v = &kv, .out = &out, .mask = &mask};
  const auto k_scale = view(zero, {1}), v_scale = view(half, {1});
  tensors.k_scale = &k_scale;
  tensors.v_scale = &v_scale;
  call(seqkern_attention_create, seqkern_attention_run, tensors, &options);
  EXPECT_THAT(result, is_near({0.25, 1.5}));

  tensors.k_scale = tensors.v_scale = nullptr;
  options.k_scale = &k_number;
  options.v_scale = &v_number;
  call(seqkern_attention_create, seqkern_attention_run, tensors, &options);
  EXPECT_THAT(result, is_near({3, 15.2}));
}

// The two keys and the sink have weights of 1/4, 1/2 and 1/4.
TEST(CInterface, ReadsADistanceBiasAndSinksAndGivesTheirGradients) {
  std::vector<float> zeros(2), values{4, 8}, table{0, std::log(2.F), 9}, one{1}, result(1), total(1);
  std::vector<float> of_table(3), of_sinks(1);
  const auto q = view(zeros, {1, 1, 1, 1}), k = view(zeros, {1, 1, 2, 1}), v = view(values, {1, 1, 2, 1});
  const auto bias = view(table, {1, 3}), sinks = view(zeros, {1}), dout = view(one, {1, 1, 1, 1});
  const auto out = view(result, {1, 1, 1, 1}), lse = view(total, {1, 1, 1});
  const auto dbias = view(of_table, {1, 3}), dsinks = view(of_sinks, {1});
  call(seqkern_attention_create, seqkern_attention_run,
       {.q = &q, .k = &k, .v = &v, .out = &out, .lse = &lse, .distance_bias = &bias, .sinks = &sinks},
       nullptr);
  EXPECT_THAT(result, is_near({5}));
  call(seqkern_attention_backward_create, seqkern_attention_backward_run,
       {.dout = &dout,
        .q = &q,
        .k = &k,
        .v = &v,
        .out = &out,
        .lse = &lse,
        .distance_bias = &bias,
        .sinks = &sinks,
        .ddistance_bias = &dbias,
        .dsinks = &dsinks},
       nullptr);
  EXPECT_THAT(of_table, is_near({-0.25, 1.5, 0}));
  EXPECT_THAT(of_sinks, is_near({-1.25}));
}

TEST(CInterface, MergesAttention) {
  std::vector<float> first{1}, second{5}, light{0}, heavy{std::log(3.F)}, merged(1), total(1);
  const std::array outs{view(first, {1, 1, 1, 1}), view(second, {1, 1, 1, 1})};
  const std::array lses{view(light, {1, 1, 1}), view(heavy, {1, 1, 1})};
  const auto out = view(merged, {1, 1, 1, 1}), lse = view(total, {1, 1, 1});
  const seqkern_merge_attention_tensors tensors{sizeof(tensors), 2, outs.data(), lses.data(), &out, &lse};
  ASSERT_EQ(seqkern_merge_attention(cpu_context(1).get(), &tensors), SEQKERN_OK);
  EXPECT_THAT(merged, is_near({4}));
  EXPECT_THAT(total, is_near({std::log(4.F)}));
}

TEST(CInterface, ReadsTheOptionsOfSoftmax) {
  std::vector<float> zeros(4), result(4), addends{1, 2, 3, 4};
  const auto x = view(zeros, {4}), out = view(result, {4}), operand = view(addends, {4});
  const double slope = 2;
  const std::array<seqkern_post_op, 2> post_ops{{{SEQKERN_POST_OP_ADD}, {SEQKERN_POST_OP_LINEAR, &slope}}};
  const uint64_t seed = 42;
  const seqkern_dropout dropout{.p = 0.5, .offset = 7, .seed_address = &seed};
  seqkern_softmax_options options = SEQKERN_SOFTMAX_OPTIONS;
  options.src_scale = 4;
  options.dst_scale = 8;
  options.post_op_count = post_ops.size();
  options.post_ops = post_ops.data();
  const seqkern_softmax_tensors tensors{.x = &x, .out = &out, .operand_count = 1, .operands = &operand};
  call(seqkern_softmax_create, seqkern_softmax_run, tensors, &options);
  EXPECT_THAT(result, is_near({0.5, 0.75, 1, 1.25}));

  options.dropout = &dropout;  // It drops the first four elements.
  call(seqkern_softmax_create, seqkern_softmax_run, tensors, &options);
  EXPECT_THAT(result, ElementsAre(0, 0, 0, 0));
}

TEST(CInterface, ReadsTheOptionsOfMatmul) {
  std::vector<float> matrix{1, 2, 3, 4}, vector{1, 10}, result(2), of_matrix(4);
  const auto x = view(matrix, {2, 2}), y = view(vector, {2}), out = view(result, {2}),
             dx = view(of_matrix, {2, 2});
  seqkern_matmul_options options = SEQKERN_MATMUL_OPTIONS;
  options.trans_x = 1;
  call(seqkern_matmul_create, seqkern_matmul_run, {.x = &x, .y = &y, .out = &out}, &options);
  EXPECT_THAT(result, ElementsAre(31, 42));
  call(seqkern_matmul_backward_create, seqkern_matmul_backward_run,
       {.dout = &out, .x = &x, .y = &y, .dx = &dx}, &options);
  EXPECT_THAT(of_matrix, ElementsAre(31, 42, 310, 420));
}

TEST(CInterface, ReadsTheBiasAndZeroPointsOfMatmul) {
  std::vector<uint8_t> left{130, 120}, right{3, 8, 1, 2}, of_columns{0, 2}, result(2);
  std::vector<float> addends{10, 20}, of_addends(2), square{1, 2, 3, 4};
  const auto x = view(left, {1, 2}), y = view(right, {2, 2}), zeros = view(of_columns, {2}),
             out = view(result, {1, 2}), bias = view(addends, {2});
  seqkern_matmul_options options = SEQKERN_MATMUL_OPTIONS;
  options.x_zero_point = 128;
  options.out_zero_point = 100;
  call(seqkern_matmul_create, seqkern_matmul_run,
       {.x = &x, .y = &y, .out = &out, .bias = &bias, .y_zero_point = &zeros}, &options);
  EXPECT_THAT(result, ElementsAre(108, 132));
  options = SEQKERN_MATMUL_OPTIONS;
  const auto matrix = view(square, {2, 2}), dbias = view(of_addends, {2});
  call(seqkern_matmul_backward_create, seqkern_matmul_backward_run,
       {.dout = &matrix, .x = &matrix, .y = &matrix, .dbias = &dbias}, &options);
  EXPECT_THAT(of_addends, ElementsAre(4, 6));
}

TEST(CInterface, ReadsTheOptionsOfCtc) {
  std::vector<float> zeros(4), peaks{1, 0, 1, 0}, number(1);
  std::vector<int32_t> label{0}, classes(2), count(1);
  const auto flat = view(zeros, {2, 1, 2}), peaked = view(peaks, {2, 1, 2}), labels = view(label, {1, 1});
  const auto result = view(number, {1}), path = view(classes, {1, 2}), lengths = view(count, {1});
  seqkern_ctc_loss_options options = SEQKERN_CTC_LOSS_OPTIONS;
  for (const int paths : {3, 2}) {  // Of four. Without merging, the label twice is no path.
    call(seqkern_ctc_loss_create, seqkern_ctc_loss_run, {.logits = &flat, .labels = &labels, .loss = &result},
         &options);
    EXPECT_THAT(number, is_near({std::log(4.F / paths)}));
    options.merge_repeated = 0;
  }
  options.skip_softmax = 1;
  call(seqkern_ctc_loss_create, seqkern_ctc_loss_run, {.logits = &flat, .labels = &labels, .loss = &result},
       &options);
  EXPECT_THAT(number, is_near({-std::log(2.F)}));
  seqkern_ctc_align_options as_they_are = SEQKERN_CTC_ALIGN_OPTIONS;
  as_they_are.skip_softmax = 1;
  std::vector<float> shares(2);
  const auto frame_scores = view(shares, {1, 2});
  call(seqkern_ctc_align_create, seqkern_ctc_align_run,
       {.logits = &peaked, .labels = &labels, .path = &path, .score = &result, .frame_scores = &frame_scores},
       &as_they_are);
  EXPECT_THAT(classes, ElementsAre(0, 0));
  EXPECT_THAT(shares, ElementsAre(1, 1));
  call(seqkern_ctc_greedy_decode_create, seqkern_ctc_greedy_decode_run,
       {.logits = &peaked, .labels = &path, .lengths = &lengths}, nullptr);
  EXPECT_THAT(classes, ElementsAre(0, -1));
}

TEST(CInterface, UsesTheCallersPool) {
  int tasks = 0;
  seqkern_cpu_options options = SEQKERN_CPU_OPTIONS;
  options.threads = 3;
  options.pool = &tasks;
  options.parallel_for = [](void* pool, int count, void (*body)(void*, int), void* closure) {
    for (int index = 0; index < count; ++index, ++*static_cast<int*>(pool)) body(closure, index);
  };
  seqkern_context* context = nullptr;
  ASSERT_EQ(seqkern_context_create_cpu(&options, &context), SEQKERN_OK);
  std::vector<float> values(1 << 20);
  const auto x = view(values, {1 << 10, 1 << 10});
  call(seqkern_softmax_create, seqkern_softmax_run, {.x = &x, .out = &x}, nullptr,
       {context, seqkern_context_destroy});
  EXPECT_GE(tasks, 3);
  EXPECT_THAT(values, testing::Each(0x1p-10F));
}

TEST(CInterface, ReshapesAndPermutes) {
  std::vector<float> values(24);
  seqkern_tensor tensor = view(values, {2, 12});
  ASSERT_EQ(seqkern_tensor_reshape(&tensor, 3, Shape{0, -1, 4}.data(), &tensor), SEQKERN_OK);
  ASSERT_EQ(seqkern_tensor_permute(&tensor, 3, Shape{1, 0, 2}.data(), &tensor), SEQKERN_OK);
  EXPECT_EQ(seqkern_tensor_reshape(&tensor, 1, Shape{24}.data(), &tensor), SEQKERN_VALUE_ERROR);
  EXPECT_THAT(tensor.shape, ElementsAre(3, 2, 4, 0, 0, 0, 0, 0));
  EXPECT_THAT(tensor.strides, ElementsAre(4, 12, 1, 0, 0, 0, 0, 0));
}

void expect_failure(seqkern_status found, seqkern_status expected, const char* message) {
  EXPECT_EQ(found, expected);
  EXPECT_THAT(seqkern_last_error(), HasSubstr(message));
}

TEST(CInterface, NamesWhatIsWrongWithAStruct) {
  const ContextHandle context = cpu_context(1);
  std::vector<float> values(4);
  seqkern_tensor x = view(values, {4});
  seqkern_softmax_tensors tensors{.x = &x};
  seqkern_softmax_options options = SEQKERN_SOFTMAX_OPTIONS;
  seqkern_plan* plan = nullptr;
  const auto create = [&] { return seqkern_softmax_create(context.get(), &tensors, &options, &plan); };
  expect_failure(create(), SEQKERN_VALUE_ERROR, "softmax: tensors has struct_size 0");
  tensors.struct_size = sizeof(tensors);
  expect_failure(create(), SEQKERN_VALUE_ERROR, "softmax: out is null");
  tensors.out = &x;
  x.dtype = 256 + SEQKERN_F32;
  expect_failure(create(), SEQKERN_TYPE_ERROR, "x has dtype 267");
  x.dtype = SEQKERN_F32;
  options.post_op_count = 1;
  expect_failure(create(), SEQKERN_VALUE_ERROR, "post_ops is null");
  const seqkern_post_op unknown{-1};
  options.post_ops = &unknown;
  expect_failure(create(), SEQKERN_VALUE_ERROR, "kind is -1");
  EXPECT_EQ(plan, nullptr);
  expect_failure(seqkern_softmax_create(nullptr, &tensors, nullptr, &plan), SEQKERN_VALUE_ERROR,
                 "context is null");
  expect_failure(seqkern_softmax_create(context.get(), &tensors, nullptr, nullptr), SEQKERN_VALUE_ERROR,
                 "plan is null");
  expect_failure(seqkern_softmax_run(nullptr, &tensors, nullptr, 0), SEQKERN_VALUE_ERROR, "plan is null");

  ASSERT_EQ(seqkern_softmax_create(context.get(), &tensors, nullptr, &plan), SEQKERN_OK);
  const PlanHandle owner(plan, seqkern_plan_destroy);
  expect_failure(seqkern_matmul_run(plan, nullptr, nullptr, 0), SEQKERN_VALUE_ERROR,
                 "plan was made for softmax");
  const GuardedMemory workspace(seqkern_plan_workspace_size(plan), false);
  tensors.operand_count = 1;
  tensors.operands = &x;
  expect_failure(seqkern_softmax_run(plan, &tensors, workspace.bytes().data(), workspace.bytes().size()),
                 SEQKERN_VALUE_ERROR, "plan");
}

TEST(CInterface, TakesALaterReleasesStructOnlyIfItsNewFieldsAreZero) {
  struct {
    seqkern_cpu_options known = SEQKERN_CPU_OPTIONS;
    int64_t later = 0;
  } options;
  options.known.struct_size = sizeof(options);
  seqkern_context* context = nullptr;
  ASSERT_EQ(seqkern_context_create_cpu(&options.known, &context), SEQKERN_OK);
  seqkern_context_destroy(context);
  options.later = 1;
  expect_failure(seqkern_context_create_cpu(&options.known, &context), SEQKERN_VALUE_ERROR,
                 "sets a field of a later release");
  for (const size_t size : {size_t{32}, sizeof(options.known) + 4, SIZE_MAX - 7}) {
    options.known.struct_size = size;
    expect_failure(seqkern_context_create_cpu(&options.known, &context), SEQKERN_VALUE_ERROR,
                   "expected its sizeof");
  }
}

TEST(CInterface, ReportsAWorkspaceThatNoMemoryCouldHold) {
  constexpr int64_t kLength = (1 << 30) - 1;
  const seqkern_tensor logits{nullptr, SEQKERN_F64, 3, 0, {kLength, 1, 2}, {2, 2, 1}};
  const seqkern_tensor labels{nullptr, SEQKERN_I32, 2, 0, {1, kLength}, {kLength, 1}};
  const seqkern_tensor loss{nullptr, SEQKERN_F64, 1, 0, {1}, {1}};
  const seqkern_ctc_loss_tensors tensors{sizeof(tensors), &logits, &labels, &loss, &logits};
  seqkern_plan* plan = nullptr;
  expect_failure(seqkern_ctc_loss_create(cpu_context(1).get(), &tensors, nullptr, &plan),
                 SEQKERN_OUT_OF_MEMORY, "a workspace of more than 2^62 bytes");
  EXPECT_EQ(plan, nullptr);
}

TEST(CInterface, ReportsAMissingDeviceToItsOwnThread) {
  seqkern_context* context = nullptr;
  expect_failure(seqkern_context_create_cuda(1000, nullptr, &context), SEQKERN_BACKEND_ERROR, "cuda");
  EXPECT_NE(seqkern_context_create_opencl(nullptr, &context), SEQKERN_OK);
  EXPECT_EQ(context, nullptr);
  std::jthread([] { EXPECT_STREQ(seqkern_last_error(), ""); }).join();
}

}  // namespace
}  // namespace seqkern::test
