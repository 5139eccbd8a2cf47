#include "settings.h"

#include <algorithm>
#include <limits>
#include <list>
#include <set>

#include "gil.h"
#include "values.h"

namespace seqkern::python {
namespace {

CpuOptions cpu_options;
CudaOptions cuda_options;
OpenClOptions opencl_options;
int opencl_device = 0;

struct CachedContext {
  Context context;
  int threads;
};
std::optional<CachedContext> cached_cpu;

nb::str to_str(std::string_view text) { return nb::str(text.data(), text.size()); }

void set_num_threads(nb::handle count) {
  constexpr Checker kCheck{"set_num_threads"};
  const std::optional<int64_t> threads = to_optional_integer({kCheck, "n", count});
  kCheck.value(!threads || (*threads > 0 && *threads <= std::numeric_limits<int>::max()), "n is ",
               threads.value_or(0), ", expected a positive number of threads, or None for the default");
  cpu_options.threads = static_cast<int>(threads.value_or(0));
}

// OpenMP has a setting for each thread. PyTorch copies its own there only when that thread first asks for it.
int get_num_threads() {
  thread_local bool follows_torch = false;
  if (!follows_torch) {
    static const nb::handle kName = PyUnicode_InternFromString("torch");
    const nb::handle torch = PyDict_GetItem(PyImport_GetModuleDict(), kName.ptr());
    // The function is missing while PyTorch is being imported.
    if (torch && nb::hasattr(torch, "get_num_threads")) {
      call_back(nb::getattr(torch, "get_num_threads"));
      follows_torch = true;
    }
  }
  return effective_cpu_threads(cpu_options);
}

nb::list cpu_isas() {
  nb::list names;
  for (const CpuIsa isa : supported_cpu_isas()) names.append(to_str(cpu_isa_name(isa)));
  return names;
}

// The one of `usable` that has this name, or nothing for None.
template <class Choice>
std::optional<Choice> choose(const Checker& check, nb::handle name, Choice (*parse)(std::string_view),
                             const nb::list& usable) {
  if (name.is_none()) return std::nullopt;
  const std::string text = to_text({check, "name", name}, "a string or None");
  const Choice choice = parse(text);
  if (PySequence_Contains(usable.ptr(), name.ptr()) != 1) {
    check.fail<BackendError>("this machine or build lacks ", text, ", expected one of ",
                             nb::repr(usable).c_str());
  }
  return choice;
}

void set_cpu_isa(nb::handle name) {
  cpu_options.max_isa = choose({"set_cpu_isa"}, name, parse_cpu_isa, cpu_isas());
  cached_cpu.reset();
}

nb::list cuda_paths() {
  std::set<CudaPath> paths;
  for (const CudaDevice& device : cuda_devices()) paths.insert(device.paths.begin(), device.paths.end());
  nb::list names;
  for (const CudaPath path : paths) names.append(to_str(cuda_path_name(path)));
  return names;
}

void set_cuda_path(nb::handle name) {
  cuda_options.max_path = choose({"set_cuda_path"}, name, parse_cuda_path, cuda_paths());
}

nb::list describe_cuda_devices() {
  nb::list devices;
  for (const CudaDevice& device : cuda_devices()) {
    devices.append(nb::make_tuple(device.index, to_str(device.name),
                                  nb::make_tuple(device.capability / 10, device.capability % 10),
                                  device.multiprocessors, device.memory));
  }
  return devices;
}

nb::list describe_opencl_devices() {
  nb::list devices;
  for (const OpenClDevice& device : opencl_devices()) {
    devices.append(nb::make_tuple(device.index, to_str(device.name), to_str(device.platform), device.is_gpu,
                                  device.has_f64, device.compute_units, device.max_group_size,
                                  device.local_memory, device.max_buffer, device.memory));
  }
  return devices;
}

void set_opencl_device(nb::handle ordinal) {
  constexpr Checker kCheck{"set_opencl_device"};
  const std::optional<int64_t> index = to_optional_integer({kCheck, "ordinal", ordinal});
  if (index && (*index < 0 || *index >= std::ssize(opencl_devices()))) {
    kCheck.fail<BackendError>("ordinal is ", *index, ", expected that of one of the ",
                              opencl_devices().size(), " opencl_devices()");
  }
  opencl_device = static_cast<int>(index.value_or(0));
}

void set_opencl_limits(nb::handle max_group_size, nb::handle max_local_memory) {
  const auto limit = [](const char* name, nb::handle value, int least) -> std::optional<int> {
    constexpr Checker kCheck{"set_opencl_limits"};
    const std::optional<int64_t> number = to_optional_integer({kCheck, name, value});
    if (!number) return std::nullopt;
    kCheck.value(*number >= least, name, " is ", *number, ", expected at least ", least, ", or None");
    return static_cast<int>(std::min<int64_t>(*number, std::numeric_limits<int>::max()));
  };
  opencl_options = {limit("max_group_size", max_group_size, OpenClOptions::kLeastGroupSize),
                    limit("max_local_memory", max_local_memory, OpenClOptions::kLeastLocalMemory)};
}

nb::list backend_names() {
  nb::list names;
  for (const std::string_view name : backends()) names.append(to_str(name));
  return names;
}

}  // namespace

Context cpu_context() {
  // OpenMP's setting may change between calls, and differ between threads.
  const int threads = get_num_threads();
  if (!cached_cpu || cached_cpu->threads != threads) cached_cpu = {Context::cpu(cpu_options), threads};
  return cached_cpu->context;
}

Context cuda_context(int device, CudaStream stream) { return Context::cuda(device, stream, cuda_options); }

// A context holds the compiled kernels, but also keeps its queue alive, so only the latest few are kept.
Context opencl_context(OpenClQueue queue) {
  constexpr size_t kKept = 8;
  struct Kept {
    OpenClQueue queue;
    OpenClOptions options;
    Context context;
  };
  static auto& latest = *new std::list<Kept>;  // Never destroyed: the driver may be gone by then.
  const auto found = std::ranges::find_if(
      latest, [&](const Kept& kept) { return kept.queue == queue && kept.options == opencl_options; });
  if (found != latest.end()) {
    latest.splice(latest.begin(), latest, found);
  } else {
    latest.push_front({queue, opencl_options, Context::opencl(queue, opencl_options)});
    if (latest.size() > kKept) latest.pop_back();
  }
  return latest.front().context;
}

std::optional<std::string> why_missing(std::string_view backend) {
  // Not from backends(): a call on one back end should not load the other's driver.
  const auto has_cuda = [] {
    static const bool kFound = !cuda_devices().empty();
    return kFound;
  };
  if (backend == "cuda" ? has_cuda() : !opencl_devices().empty()) return std::nullopt;
  try {  // Asking for the first device tells why there is none.
    backend == "cuda" ? Context::cuda(0) : Context::opencl(opencl_queue(0));
  } catch (const BackendError& cause) {
    return cause.what();
  }
  return std::nullopt;
}

int chosen_opencl_device() { return opencl_device; }

void bind_settings(nb::module_& module) {
  module.def("backends", backend_names);
  module.def("why_missing",
             [](const nb::str& backend) { return to_str(why_missing(backend.c_str()).value_or("")); });
  module.def("set_num_threads", set_num_threads, nb::arg().none());
  module.def("get_num_threads", get_num_threads);
  module.def("cpu_isas", cpu_isas);
  module.def("set_cpu_isa", set_cpu_isa, nb::arg().none());
  module.def("get_cpu_isa", [] { return to_str(cpu_isa_name(effective_cpu_isa(cpu_options))); });
  module.def("cuda_devices", describe_cuda_devices);
  module.def("cuda_paths", cuda_paths);
  module.def("set_cuda_path", set_cuda_path, nb::arg().none());
  module.def("opencl_devices", describe_opencl_devices);
  module.def("set_opencl_device", set_opencl_device, nb::arg().none());
  module.def("get_opencl_device", chosen_opencl_device);
  module.def("set_opencl_limits", set_opencl_limits, nb::arg().none(), nb::arg().none());
}

}  // namespace seqkern::python
