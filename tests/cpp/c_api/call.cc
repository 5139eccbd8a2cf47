#include "c_api/call.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/half.h"
#include "seqkern/tensor.h"

namespace seqkern::test {
namespace {

void store(unsigned char* to, int32_t dtype, int64_t value) {
  const auto as = [to](auto element) { std::memcpy(to, &element, sizeof(element)); };
  const float real = static_cast<float>(value) / 8;
  switch (dtype) {
    case SEQKERN_BOOL: return as(value != 0);
    case SEQKERN_F16: return as(Float16(real));
    case SEQKERN_BF16: return as(BFloat16(real));
    case SEQKERN_F32: return as(real);
    case SEQKERN_F64: return as(double{real});
    case SEQKERN_F8E4M3: return as(static_cast<uint8_t>(value & 0xbf));  // Below 2, and never NaN.
    default: std::memcpy(to, &value, size_of(static_cast<DType>(dtype)));
  }
}

}  // namespace

ContextHandle cpu_context(int threads, const char* max_isa) {
  seqkern_cpu_options options = SEQKERN_CPU_OPTIONS;
  options.threads = threads;
  options.max_isa = max_isa;
  seqkern_context* context = nullptr;
  seqkern_context_create_cpu(&options, &context);
  return {context, seqkern_context_destroy};
}

int64_t Operand::element_size() const { return size_of(static_cast<DType>(view.dtype)); }

double Operand::elements() const {
  return std::accumulate(view.shape, view.shape + view.rank, 1.0, std::multiplies());
}

double Operand::extent() const {
  if (elements() == 0) return 0;
  double reach = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    reach += static_cast<double>(view.shape[axis] - 1) * std::abs(static_cast<double>(view.strides[axis]));
  }
  return reach * static_cast<double>(element_size());
}

// Its gaps hold all one bits, which is NaN.
void Operand::allocate(bool at_end) {
  memory = std::make_shared<GuardedMemory>(static_cast<size_t>(extent()), at_end);
  std::ranges::fill(memory->bytes(), 0xff);
  unsigned char* origin = memory->bytes().data();
  for (int axis = 0; axis < view.rank && elements() > 0; ++axis) {
    origin -= (view.shape[axis] - 1) * std::min<int64_t>(view.strides[axis], 0) * element_size();
  }
  view.data = origin;
  const auto count = is_output ? 0 : static_cast<int64_t>(elements());
  for (int64_t index = 0; index < count; ++index) {
    int64_t offset = 0;
    int64_t rest = index;
    for (int axis = view.rank - 1; axis >= 0; rest /= view.shape[axis--]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    store(origin + offset * element_size(), view.dtype,
          value ? value(index) : (index * index * 7 + index) % 23 - 11);
  }
}

void Call::allocate() {
  for (Operand& operand : operands) operand.allocate(!choices.one_in(4));
}

PlanHandle Call::plan(const ContextHandle& context) {
  context_ = context;
  seqkern_plan* plan = nullptr;
  status = create_(context.get(), &plan);
  return {plan, seqkern_plan_destroy};
}

void Call::bind_without_plan(const std::function<seqkern_status(const seqkern_context*)>& call) {
  // Layouts are checked before addresses, so a complaint about those means that the layouts were accepted.
  create_ = [call](const seqkern_context* context, seqkern_plan** /*plan*/) {
    const seqkern_status found = call(context);
    return found != SEQKERN_OK && std::strstr(seqkern_last_error(), "null address") ? SEQKERN_OK : found;
  };
  run = [this, call](const seqkern_plan* /*plan*/, void* /*workspace*/, size_t /*size*/) {
    return call(context_.get());
  };
}

// Mostly dense, as that is where kernels use whole vectors.
seqkern_tensor Call::layout(int32_t dtype, const Shape& shape) {
  seqkern_tensor view{};
  seqkern_tensor_dense(nullptr, dtype, static_cast<int32_t>(shape.size()), shape.data(), &view);
  if (!choices.one_in(3)) return view;
  int64_t stride = choices.one_in(4) ? 2 : 1;
  const auto innermost = choices.between(0, SEQKERN_MAX_RANK);
  for (int place = view.rank; place > 0; --place) {
    const auto axis = (innermost + place) % view.rank;
    view.strides[axis] = choices.one_in(6) ? -stride : stride;
    stride = stride * std::max<int64_t>(shape[axis], 1) + choices.between(0, 1);
  }
  return view;
}

const seqkern_tensor* Call::input(const char* name, int32_t dtype, const Shape& shape,
                                  std::function<int64_t(int64_t)> value) {
  operands.push_back({name, layout(dtype, shape), false, std::move(value)});
  return &operands.back().view;
}

const seqkern_tensor* Call::output(const char* name, int32_t dtype, const Shape& shape) {
  operands.push_back({name, layout(dtype, shape), true});
  return &operands.back().view;
}

}  // namespace seqkern::test
