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

template <class Tensors, class CTensors, class Options, class COptions>
struct Binding {
  const char* name;
  Tensors (*read_tensors)(const Reader&, const CTensors&);
  Options (*read_options)(const Reader&, const COptions&);

  seqkern_status create(const seqkern_context* handle, const CTensors* layouts, const COptions* options,
                        seqkern_plan** result) const {
    return create_handle({name}, "plan", result, [&] {
      const Context& context = required({name}, "context", handle).context;
      const Reader read{{name}, context.device()};
      const Plan<Tensors, Options> plan(
          context, read_tensors(read, read.sized("tensors", layouts)),
          options ? read_options(read, read.sized("options", options)) : Options{});
      return seqkern_plan{plan,
                          name,
                          read.device,
                          plan.workspace_size(),
                          plan.workspace_alignment(),
                          std::string(plan.kernel_name())};
    });
  }

  seqkern_status run(const seqkern_plan* handle, const CTensors* tensors, Workspace workspace) const {
    return guarded([&] {
      const Reader read{{name}, required({name}, "plan", handle).device};
      const auto* plan = std::any_cast<Plan<Tensors, Options>>(&handle->plan);
      if (!plan)
        read.check.fail<ValueError>("plan was made for ", handle->operator_name, ", expected ", name);
      plan->run(read_tensors(read, read.sized("tensors", tensors)), workspace);
    });
  }
};

template <class Tensors, class CTensors, class Options, class COptions>
Binding(const char*, Tensors (*)(const Reader&, const CTensors&), Options (*)(const Reader&, const COptions&))
    -> Binding<Tensors, CTensors, Options, COptions>;

}  // namespace seqkern::c_api
