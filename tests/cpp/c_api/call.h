// A call of any operator through the C interface, in a form that tests and the fuzzer can take apart.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "c_api/choices.h"
#include "c_api/guarded_memory.h"
#include "seqkern/seqkern_c.h"

namespace seqkern::test {

using Shape = std::vector<int64_t>;
using ContextHandle = std::shared_ptr<seqkern_context>;
using PlanHandle = std::shared_ptr<seqkern_plan>;

ContextHandle cpu_context(int threads, const char* max_isa = nullptr);

struct Operand {
  std::string name;
  seqkern_tensor view;
  bool is_output;
  // What an input holds, by row-major index. The default is small numbers.
  std::function<int64_t(int64_t)> value = {};
  std::shared_ptr<GuardedMemory> memory = {};

  int64_t element_size() const;
  double elements() const;
  double extent() const;  // The bytes from its lowest element to the end of its highest.
  void allocate(bool at_end);
};

class Call {
 public:
  static constexpr int kOperators = 15;
  static const char* name_of(int operation);

  // A valid call without memory, with no size above `largest`.
  Call(int operation, Choices& source, int64_t largest);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  void allocate();
  PlanHandle plan(const ContextHandle& context);  // Null if it is refused, or the operator has no plan.
  seqkern_status status = SEQKERN_OK;             // Of that.
  std::function<seqkern_status(const seqkern_plan*, void* workspace, size_t size)> run;

  std::deque<Operand> operands;

  // What the operators' builders use.
  Choices& choices;
  int64_t size(int64_t most = INT64_MAX) { return choices.between(1, std::min(most, largest_)); }
  const seqkern_tensor* input(const char* name, int32_t dtype, const Shape& shape,
                              std::function<int64_t(int64_t)> value = {});
  const seqkern_tensor* output(const char* name, int32_t dtype, const Shape& shape);

  template <class T>
  T* keep(const T& value) {
    return static_cast<T*>(kept_.emplace_back(std::make_shared<T>(value)).get());
  }

  template <class Tensors, class Options>
  void bind(seqkern_status (*create_plan)(const seqkern_context*, const Tensors*, const Options*,
                                          seqkern_plan**),
            seqkern_status (*run_plan)(const seqkern_plan*, const Tensors*, void*, size_t), Tensors tensors,
            const Options& options) {
    tensors.struct_size = sizeof(Tensors);
    create_ = [=](const seqkern_context* context, seqkern_plan** plan) {
      return create_plan(context, &tensors, &options, plan);
    };
    run = [=](const seqkern_plan* plan, void* workspace, size_t size) {
      return run_plan(plan, &tensors, workspace, size);
    };
  }

  // For an operator that checks and runs in one function.
  void bind_without_plan(const std::function<seqkern_status(const seqkern_context*)>& call);

 private:
  seqkern_tensor layout(int32_t dtype, const Shape& shape);

  int64_t largest_;
  ContextHandle context_;
  std::vector<std::shared_ptr<void>> kept_;
  std::function<seqkern_status(const seqkern_context*, seqkern_plan**)> create_;
};

}  // namespace seqkern::test
