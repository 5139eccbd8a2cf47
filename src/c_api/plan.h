// The life of any operator's plan behind a C handle.
#pragma once

#include <any>
#include <string>

#include "c_api/reader.h"
#include "seqkern/plan.h"

struct seqkern_plan {
  std::any plan;
  std::string_view operator_name;
  seqkern::Device device;
  size_t workspace_size;
  size_t workspace_alignment;
  std::string kernel_name;
};

namespace seqkern::c_api {

template <auto kReadTensors, auto kReadOptions, class CTensors, class COptions>
struct Binding {
  using Tensors = decltype(kReadTensors(Reader{}, CTensors{}));
  using Options = decltype(kReadOptions(Reader{}, COptions{}));

  static seqkern_status create(const Checker& check, const seqkern_context* handle, const CTensors* layouts,
                               const COptions* options, seqkern_plan** result) {
    return create_handle(check, "plan", result, [&] {
      const Context& context = required(check, "context", handle).context;
      const Reader read{check, context.device()};
      const Plan<Tensors, Options> plan(
          context, kReadTensors(read, read.sized("tensors", layouts)),
          options ? kReadOptions(read, read.sized("options", options)) : Options{});
      return seqkern_plan{.plan = plan,
                          .operator_name = check.who,
                          .device = read.device,
                          .workspace_size = plan.workspace_size(),
                          .workspace_alignment = plan.workspace_alignment(),
                          .kernel_name = std::string(plan.kernel_name())};
    });
  }

  static seqkern_status run(const Checker& check, const seqkern_plan* handle, const CTensors* tensors,
                            Workspace workspace) {
    return guarded([&] {
      const Reader read{check, required(check, "plan", handle).device};
      const auto* plan = std::any_cast<Plan<Tensors, Options>>(&handle->plan);
      if (!plan)
        check.fail<ValueError>("plan was made for ", handle->operator_name, ", expected ", check.who);
      plan->run(kReadTensors(read, read.sized("tensors", tensors)), workspace);
    });
  }
};

}  // namespace seqkern::c_api

// Defines seqkern_<name>_create and seqkern_<name>_run, from the readers of the operator's two structs.
#define SEQKERN_DEFINE_CREATE_AND_RUN(name, COptions, read_tensors, read_options)                          \
  using name##_binding = Binding<read_tensors, read_options, seqkern_##name##_tensors, COptions>;          \
  extern "C" seqkern_status seqkern_##name##_create(const seqkern_context* context,                        \
                                                    const seqkern_##name##_tensors* layouts,               \
                                                    const COptions* options, seqkern_plan** plan) {        \
    return name##_binding::create({#name}, context, layouts, options, plan);                               \
  }                                                                                                        \
  extern "C" seqkern_status seqkern_##name##_run(const seqkern_plan* plan,                                 \
                                                 const seqkern_##name##_tensors* tensors, void* workspace, \
                                                 size_t workspace_size) {                                  \
    return name##_binding::run({#name}, plan, tensors, {workspace, workspace_size});                       \
  }
