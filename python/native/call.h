// One call from Python: it turns arrays into tensors, makes the results, and runs without the GIL.
#pragma once

#include <cfenv>
#include <optional>
#include <stdexcept>
#include <vector>

#include "array.h"
#include "opencl_array.h"
#include "seqkern/context.h"
#include "seqkern/dropout.h"
#include "seqkern/plan.h"
#include "staging.h"

namespace seqkern::python {

// An array that an operator writes. One that is not wanted is None.
struct Result {
  nb::object array = nb::none();
  std::optional<Tensor> tensor = {};
};

// Autograd or a tracer follows a tensor in a call whose first array is none. Nothing has been written, and
// the package makes the call again on tensors.
struct NeedsPyTorch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The same for JAX, which traces an array of the call. `define_operator` hands the call to seqkern._jax.
struct NeedsJax : TypeError {
  using TypeError::TypeError;
};

// Whether autograd follows the operator's later inputs.
enum class Derivative : bool { kNone, kExists };

// XLA's threads flush subnormal numbers to zero, and so would any of OpenMP's that they start, for good.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&found_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&found_); }

 private:
  std::fenv_t found_{};
};

// The first input that is read decides the kind of the results, the device and the stream. An outline makes
// the call a rehearsal, which only checks its arguments and asks for its results and workspace.
class Call {
 public:
  Call(const char* operator_name, nb::handle backend, Derivative derivative = Derivative::kNone);

  const Checker& check() const { return check_; }
  Context context() const;

  ConstTensor input(const char* name, nb::handle array);
  std::optional<ConstTensor> optional_input(const char* name, nb::handle array);

  // None, or an array on any device, or a list, which becomes `list_type`: kI64, kF32 or kF64.
  std::optional<ConstTensor> small_input(const char* name, nb::handle values, DType list_type);

  // The same, but a list may be nested, and has the type of its items.
  std::optional<ConstTensor> small_table(const char* name, nb::handle values);

  // None or a seqkern.Dropout. Its mask is left to an operator that takes one.
  std::optional<Dropout> dropout(nb::handle dropout, bool takes_mask = false);

  // A new array, and the caller's own.
  Result result(const Layout& layout);
  Result result(const char* name, nb::handle array, OutputUse use = {});

  // For an operator that needs no workspace.
  template <class Tensors>
  void run(void (*one_call)(const Context&, const Tensors&), const Tensors& tensors) {
    const Context chosen = context();
    run_unlocked([&](Unlocked&) { one_call(chosen, tensors); });
  }

  // On CUDA the workspace comes from the arrays' library, which is likely to hold most of the memory,
  // provided that it allocates in the order of our stream.
  template <class Tensors, class Options>
  void run(void (*one_call)(const Context&, const Tensors&, const Options&), const Tensors& tensors,
           const Options& options) {
    const Context chosen = context();
    if (uses_own_workspace() && !is_rehearsal()) {
      run_unlocked([&](Unlocked&) { one_call(chosen, tensors, options); });
    } else {
      const Plan<Tensors, Options> plan(chosen, tensors, options);
      const Workspace memory = workspace(uses_own_workspace() ? 0 : plan.workspace_size());
      run_unlocked([&](Unlocked&) { plan.run(tensors, memory); });
    }
  }

  // The same, for an operator whose one-call form does more than a plan, and takes a WorkspaceSource.
  template <class Tensors, class Options, class Source>
  void run(void (*one_call)(const Context&, const Tensors&, const Options&, const Source&),
           const Tensors& tensors, const Options& options) {
    const Context chosen = context();
    if (is_rehearsal()) static_cast<void>(Plan<Tensors, Options>(chosen, tensors, options));
    run_unlocked([&](Unlocked& unlocked) {
      const Source library = [&](size_t size) { return unlocked.locked([&] { return workspace(size); }); };
      // No rehearsal knows this size, which may follow from the values.
      one_call(chosen, tensors, options, uses_own_workspace() || first_type_->is_slot() ? Source{} : library);
    });
  }

 private:
  enum class BackendName { kAutomatic, kCpu, kCuda, kOpenCl };

  // An output, and the array that the operator writes in its place.
  struct StandIn {
    const ArrayType& type;
    nb::object output;
    nb::handle written;
  };

  ArrayView view(const Named& array, bool is_output = false);
  ArrayView view_in_place(const Named& array, const ArrayType& type);
  nb::handle admitted(const Named& tensor, const ArrayType& type);
  nb::handle dense_copy(nb::handle array, const ArrayType& type, const Layout& layout);
  ArrayView view_pyopencl(const Named& array, const ArrayType& type);
  void place(nb::handle first, const ArrayType& type, Device device);
  ConstTensor small_array(const Named& array);
  Result output(const char* name, nb::object array, const Tensor& tensor, OutputUse use = {});
  Workspace workspace(size_t size);
  bool uses_own_workspace() const { return device_.type != DeviceType::kCuda || staging_ || must_wait_; }
  bool is_rehearsal() const { return first_type_->role == Role::kOutline; }

  template <class T>
  Scalar<T> scalar(const char* name, nb::handle value);

  template <class Work>
  void run_unlocked(const Work& work) const {
    if (is_rehearsal()) return;
    {
      Unlocked unlocked(device_ != Device{});
      if (staging_) staging_->upload_inputs();
      work(unlocked);
      if (staging_) staging_->download_outputs();
      if (must_wait_) cuda_synchronize(device_.index, stream_);
      if (pyopencl_ && pyopencl_->must_wait()) opencl_synchronize(pyopencl_->queue());
    }
    if (pyopencl_) pyopencl_->mark_outputs();
    for (const auto& [type, output, written] : stand_ins_) call_back(type.copy, output, written);
  }

  Checker check_;
  Derivative derivative_;
  BackendName backend_ = BackendName::kAutomatic;
  nb::handle first_;
  const ArrayType* first_type_ = nullptr;
  Device first_device_;
  Device device_;  // Where the operator runs.
  CudaStream stream_ = nullptr;
  bool must_wait_ = false;  // An array's library may go on to use it on another stream.
  std::optional<DefaultArithmetic> arithmetic_;
  std::optional<Staging> staging_;
  std::optional<OpenClArrays> pyopencl_;
  std::vector<nb::object> owners_;
  std::vector<StandIn> stand_ins_;
};

}  // namespace seqkern::python
