// The checks that the tensors of every operator get, whatever they mean.
#pragma once

#include <optional>
#include <span>

#include "backend/backend.h"
#include "core/checker.h"
#include "seqkern/ctc.h"
#include "seqkern/plan.h"
#include "seqkern/tensor.h"

namespace seqkern {

// A named tensor of a call, which it refers to and does not copy.
struct Argument {
  enum Role {
    kInput,
    kSmallInput,  // May be on the host whatever the back end.
    kOutput
  };

  const char* name;
  Role role;
  const Layout* layout = nullptr;  // Null for an optional tensor that is absent.
  const void* data = nullptr;
  bool may_be_shared = false;

  Argument(const char* label, Role use) : name(label), role(use) {}

  template <class Void>
  Argument(const char* label, Role use, const BasicTensor<Void>& tensor)
      : name(label), role(use), layout(&tensor), data(tensor.data) {}

  template <class Void>
  Argument(const char* label, Role use, const std::optional<BasicTensor<Void>>& tensor)
      : name(label), role(use), layout(tensor ? &*tensor : nullptr), data(tensor ? tensor->data : nullptr) {}

  ConstTensor tensor() const { return {data, *layout}; }

  // An output and an input that are both marked so may be the very same elements.
  Argument in_place() const {
    Argument marked = *this;
    marked.may_be_shared = true;
    return marked;
  }
};

using Arguments = std::span<const Argument>;

// Sizes, strides and devices. Addresses play no part.
void check_layouts(const Checker& check, Arguments arguments, Device device);

// Null and misaligned addresses, outputs that overlap another tensor, and, where the back end can tell,
// tensors that reach outside its memory.
void check_memory(const Checker& check, Arguments arguments, const Backend& backend);

// That a run's tensors and workspace are what its plan was made for.
void check_as_planned(const Checker& check, Arguments arguments, Arguments planned, size_t kernel_alignment);
void check_workspace(const Checker& check, Arguments arguments, Workspace workspace, size_t needed,
                     const Backend& backend);

// The workspace of a one-call form: from the caller's source if there is one, else from the back end.
class CallWorkspace {
 public:
  CallWorkspace(const Checker& check, Arguments arguments, const Backend& backend, size_t bytes,
                const WorkspaceSource& source = {});
  CallWorkspace(const CallWorkspace&) = delete;
  CallWorkspace& operator=(const CallWorkspace&) = delete;
  ~CallWorkspace();

  std::byte* data() const { return data_; }  // Null for no bytes.

 private:
  const Backend* owner_ = nullptr;
  std::byte* data_ = nullptr;
};

// Prints the call to stderr under SEQKERN_VERBOSE=1.
void trace(const Checker& check, Arguments arguments, const char* kernel_name);

}  // namespace seqkern
