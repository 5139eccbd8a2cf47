// A context says where operators run. It is immutable, cheap to copy, and may be shared among threads.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "seqkern/cuda.h"
#include "seqkern/export.h"
#include "seqkern/tensor.h"

struct _cl_command_queue;

namespace seqkern {

class Backend;
struct OpenClOptions;

/// The x86 sets are in rising order: each includes those before it.
enum class CpuIsa : uint8_t { kGeneric, kAvx2, kAvx512, kAvx512Bf16, kAmx, kNeon };

/// "generic", "avx2", "avx512", "avx512_bf16", "amx" or "neon".
SEQKERN_API std::string_view cpu_isa_name(CpuIsa isa);

/// The inverse of cpu_isa_name. Any other name is a ValueError.
SEQKERN_API CpuIsa parse_cpu_isa(std::string_view name);

/// The instruction sets that both this build and this machine have, slowest first.
SEQKERN_API std::vector<CpuIsa> supported_cpu_isas();

/// Calls `body(closure, i)` once for each i in [0, count), in any order and on any threads, and returns when
/// all calls have. The calls need not run at the same time, and `body` does not throw.
using ParallelFor = std::function<void(int count, void (*body)(void* closure, int index), void* closure)>;

struct CpuOptions {
  /// The most threads that a call may use. 0 takes OpenMP's setting at the time the context is made.
  int threads = 0;
  /// Caps the instruction set. The default is the variable SEQKERN_CPU_ISA, or else no cap.
  std::optional<CpuIsa> max_isa = {};
  /// The caller's own threads, in place of OpenMP's.
  ParallelFor parallel_for = {};
};

/// The instruction set and the number of threads that a CPU context with these options uses.
SEQKERN_API CpuIsa effective_cpu_isa(const CpuOptions& options = {});
SEQKERN_API int effective_cpu_threads(const CpuOptions& options = {});

class SEQKERN_API Context {
 public:
  static Context cpu(const CpuOptions& options = {});

  /// Queues its work on `stream`, which belongs to `device` and stays the caller's. Cheap enough to make for
  /// every call. A build without CUDA, or a machine without a driver or that device, is a BackendError.
  static Context cuda(int device = 0, CudaStream stream = nullptr, const CudaOptions& options = {});

  /// Queues its work on `queue`, an in-order cl_command_queue: the caller's own, or opencl_queue(device) of
  /// seqkern/opencl.h. Keep the context: it holds the compiled kernels and a workspace.
  static Context opencl(_cl_command_queue* queue);
  static Context opencl(_cl_command_queue* queue, const OpenClOptions& options);

  /// Where this context's tensors and workspaces live.
  Device device() const;

  /// For seqkern's own operators.
  const Backend& backend() const { return *backend_; }

 private:
  explicit Context(std::shared_ptr<const Backend> backend) : backend_(std::move(backend)) {}

  std::shared_ptr<const Backend> backend_;
};

/// The names of the back ends that can be used on this machine.
SEQKERN_API std::vector<std::string_view> backends();

}  // namespace seqkern
