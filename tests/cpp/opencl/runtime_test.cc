// What only C++ callers see of the OpenCL back end. The Python suite checks the numbers.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "opencl/api.h"
#include "opencl/queue.h"
#include "seqkern/seqkern.h"
#include "seqkern/seqkern_c.h"

namespace seqkern::test {
namespace {

using opencl::api;
using testing::AllOf;
using testing::Each;
using testing::FloatNear;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kTokens = 40;
constexpr int64_t kChannels = 8;
constexpr size_t kBytes = kTokens * kChannels * sizeof(float);

// A queue of the caller's own, in the OpenCL context of seqkern's.
class OpenCl : public testing::Test {
 protected:
  void SetUp() override {
    if (opencl_devices().empty()) GTEST_SKIP() << "no OpenCL device";
    queue_ = make_queue(0);
  }

  static opencl::Owned<cl_command_queue> make_queue(cl_command_queue_properties properties) {
    const auto context = opencl::ask<cl_context>(api().GetCommandQueueInfo, opencl_queue(), CL_QUEUE_CONTEXT);
    const auto device = opencl::ask<cl_device_id>(api().GetCommandQueueInfo, opencl_queue(), CL_QUEUE_DEVICE);
    return opencl::Owned<cl_command_queue>(api().CreateCommandQueue(context, device, properties, nullptr));
  }

  OpenClQueue queue() const { return queue_.get(); }

  OpenClBuffer filled(size_t bytes, float value) const {
    OpenClBuffer buffer(queue(), bytes);
    buffer.upload(std::vector(bytes / sizeof(float), value).data());
    return buffer;
  }

  static Tensor tokens_at(void* data, size_t offset = 0) {
    return {static_cast<char*>(data) + offset,
            Layout::dense(DType::kF32, {1, 1, kTokens, kChannels}, {DeviceType::kOpenCl, 0})};
  }

 private:
  opencl::Owned<cl_command_queue> queue_;
};

TEST_F(OpenCl, APlanRunsAtOffsetsOfTheCallersBuffer) {
  const OpenClBuffer own = filled(2 * kBytes + 4096, 3);
  const OpenClBuffer wrapped = OpenClBuffer::wrap(queue(), own.memory());
  const OpenClBuffer values = filled(kBytes, 5);
  const Tensor q = tokens_at(wrapped.data());
  const int64_t length = 7;
  const AttentionTensors tensors{.q = q,
                                 .k = q,
                                 .v = tokens_at(values.data()),
                                 .out = tokens_at(wrapped.data(), kBytes),
                                 .kv_lengths = ConstTensor(&length, DType::kI64, {1})};
  const AttentionPlan plan(Context::opencl(queue()), tensors);
  ASSERT_GT(plan.workspace_size(), 0);
  plan.run(tensors, {tokens_at(wrapped.data(), 2 * kBytes).data, 4096});

  std::vector<float> found(own.size() / sizeof(float));
  own.download(found.data());
  const auto* out = &found[kBytes / sizeof(float)];
  EXPECT_THAT(std::vector(out - kTokens * kChannels, out), Each(3));
  EXPECT_THAT(std::vector(out, out + kTokens * kChannels), Each(FloatNear(5, 1e-5)));

  alignas(256) char on_host[4096];
  EXPECT_THAT(
      [&] {
        plan.run(tensors, {on_host, sizeof(on_host)});
      },
      ThrowsMessage<ValueError>(HasSubstr("the workspace is not inside a buffer")));
}

TEST_F(OpenCl, TheCInterfaceRunsOnTheCallersQueueAndBuffer) {
  const auto owner = opencl::ask<cl_context>(api().GetCommandQueueInfo, queue(), CL_QUEUE_CONTEXT);
  std::vector<float> values{0, std::log(3.0F), 9, 9};
  const size_t bytes = values.size() * sizeof(float);
  const opencl::Owned<cl_mem> memory(
      api().CreateBuffer(owner, CL_MEM_COPY_HOST_PTR, bytes, values.data(), nullptr));
  seqkern_context* context = nullptr;
  seqkern_opencl_buffer* buffer = nullptr;
  ASSERT_EQ(seqkern_context_create_opencl(queue(), &context), SEQKERN_OK);
  ASSERT_EQ(seqkern_opencl_buffer_create(queue(), memory.get(), &buffer), SEQKERN_OK);

  auto* data = static_cast<float*>(seqkern_opencl_buffer_data(buffer));
  const seqkern_tensor x{data, SEQKERN_F32, 1, 0, {2}, {1}};
  const seqkern_tensor out{data + 2, SEQKERN_F32, 1, 0, {2}, {1}};
  seqkern_softmax_tensors tensors{};
  tensors.struct_size = sizeof(tensors);
  tensors.x = &x;
  tensors.out = &out;
  seqkern_plan* plan = nullptr;
  ASSERT_EQ(seqkern_softmax_create(context, &tensors, nullptr, &plan), SEQKERN_OK) << seqkern_last_error();
  seqkern_context_destroy(context);
  EXPECT_EQ(seqkern_softmax_run(plan, &tensors, nullptr, 0), SEQKERN_OK) << seqkern_last_error();
  seqkern_opencl_buffer_destroy(buffer);
  EXPECT_EQ(seqkern_softmax_run(plan, &tensors, nullptr, 0), SEQKERN_VALUE_ERROR);
  seqkern_plan_destroy(plan);

  ASSERT_EQ(
      api().EnqueueReadBuffer(queue(), memory.get(), CL_TRUE, 0, bytes, values.data(), 0, nullptr, nullptr),
      CL_SUCCESS);
  EXPECT_NEAR(values[2], 0.25, 1e-6);
  EXPECT_NEAR(values[3], 0.75, 1e-6);
}

TEST_F(OpenCl, ATensorOutsideItsBufferIsRefused) {
  const OpenClBuffer input(queue(), kBytes);
  const OpenClBuffer output(queue(), kBytes);
  void* stale = OpenClBuffer(queue(), kBytes).data();
  std::vector<float> on_host(kTokens * kChannels);
  const Tensor q = tokens_at(input.data());
  for (const Tensor& out : {tokens_at(output.data(), 4), tokens_at(stale), tokens_at(on_host.data())}) {
    EXPECT_THAT(
        [&] {
          attention(Context::opencl(queue()), {q, q, q, out});
        },
        ThrowsMessage<ValueError>(HasSubstr("out is not inside a buffer")));
  }
}

TEST_F(OpenCl, ABufferLargerThanTheDeviceAllowsIsNamed) {
  const OpenClDevice device = opencl_devices()[0];
  EXPECT_THAT([&] { OpenClBuffer(queue(), device.max_buffer + 1); },
              ThrowsMessage<BackendError>(
                  AllOf(HasSubstr(device.name), HasSubstr(std::to_string(device.max_buffer)))));
}

TEST_F(OpenCl, ABadQueueDeviceOrLimitIsRefused) {
  EXPECT_THROW(Context::opencl(nullptr), ValueError);
  EXPECT_THROW(opencl_queue(static_cast<int>(opencl_devices().size())), BackendError);
  EXPECT_THROW(Context::opencl(queue(), {.max_group_size = 32}), ValueError);
  const auto out_of_order = make_queue(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
  if (!out_of_order) return;
  EXPECT_THAT([&] { Context::opencl(out_of_order.get()); },
              ThrowsMessage<ValueError>(HasSubstr("out of order")));
}

TEST_F(OpenCl, AFailedBuildShowsItsLog) {
  const opencl::Queue launcher(queue(), {});
  EXPECT_THAT(
      [&] {
        launcher.launch(opencl::Program("fill.cl").define("Shape", 1), "fill", {1, 1});
      },
      ThrowsMessage<BackendError>(AllOf(HasSubstr("cannot compile fill.cl"), HasSubstr("error:"))));
}

TEST_F(OpenCl, ALaunchBeyondTheCappedLimitsIsRefused) {
  const opencl::Queue launcher(queue(), {.max_group_size = 64});
  EXPECT_THAT(
      [&] {
        launcher.launch(opencl::Program("fill.cl"), "fill", {1, 128});
      },
      ThrowsMessage<BackendError>(HasSubstr("needs groups of 128")));
}

}  // namespace
}  // namespace seqkern::test
