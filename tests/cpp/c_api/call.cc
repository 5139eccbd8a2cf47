#include "c_api/call.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/half.h"
#include "seqkern/context.h"

namespace seqkern::test {
namespace {

int64_t element_size(const seqkern_tensor& view) { return size_of(static_cast<DType>(view.dtype)); }

void store(unsigned char* to, int32_t dtype, int64_t value) {
  const auto as = [to](auto element) { std::memcpy(to, &element, sizeof(element)); };
  const float real = static_cast<float>(value) / 8;
  switch (dtype) {
    case SEQKERN_BOOL: return as(value != 0);
    case SEQKERN_F16: return as(Float16(real));
    case SEQKERN_BF16: return as(BFloat16(real));
    case SEQKERN_F32: return as(real);
    case SEQKERN_F64: return as(double{real});
    default: std::memcpy(to, &value, size_of(static_cast<DType>(dtype)));
  }
}

constexpr std::initializer_list<int64_t> kOddNumbers{0,
                                                     1,
                                                     -1,
                                                     2,
                                                     3,
                                                     -7,
                                                     64,
                                                     255,
                                                     1 << 16,
                                                     INT32_MAX,
                                                     int64_t{1} << 31,
                                                     int64_t{1} << 32,
                                                     int64_t{1} << 45,
                                                     int64_t{1} << 59,
                                                     INT64_MAX,
                                                     INT64_MIN};

void damage(Call& call) {
  Choices& choices = call.choices;
  Operand& operand = call.operands[choices.between(0, std::ssize(call.operands) - 1)];
  const auto axis = choices.between(0, std::clamp(operand.view.rank, 1, SEQKERN_MAX_RANK) - 1);
  const int64_t number = choices.one_of(kOddNumbers);
  const int64_t old_size = operand.view.shape[axis];
  switch (choices.between(0, 7)) {
    case 0: operand.view.shape[axis] = number; break;
    case 1: operand.view.strides[axis] = number; break;
    case 2: operand.view.rank = static_cast<int32_t>(choices.between(-1, SEQKERN_MAX_RANK + 1)); break;
    case 3: operand.view.dtype = static_cast<int32_t>(choices.between(-1, SEQKERN_F64 + 1)); break;
    case 4: operand.value = [number](int64_t index) { return index % 3 == 0 ? number : 1; }; break;
    default:  // The same change everywhere gets past the checks that shapes agree.
      for (Operand& other : call.operands) {
        seqkern_tensor& view = other.view;
        std::ranges::replace(view.shape, old_size, number);
        if (number < 0 ||
            seqkern_tensor_dense(nullptr, view.dtype, view.rank, view.shape, &view) != SEQKERN_OK)
          std::ranges::fill(view.strides, 0);
      }
  }
}

bool is_small(const Operand& operand) {
  const seqkern_tensor& view = operand.view;
  return operand.elements() < 1 << 20 && operand.extent() < 1 << 24 &&
         std::all_of(view.shape, view.shape + view.rank, [](int64_t size) { return size < 256; });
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

double Operand::elements() const {
  return std::accumulate(view.shape, view.shape + view.rank, 1.0, std::multiplies());
}

double Operand::extent() const {
  if (elements() == 0) return 0;
  double reach = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    reach += static_cast<double>(view.shape[axis] - 1) * std::abs(static_cast<double>(view.strides[axis]));
  }
  return reach * static_cast<double>(element_size(view));
}

// Its gaps hold all one bits, which is NaN.
void Operand::allocate(bool at_end) {
  memory = std::make_shared<GuardedMemory>(static_cast<size_t>(extent()), at_end);
  std::ranges::fill(memory->bytes(), 0xff);
  unsigned char* origin = memory->bytes().data();
  for (int axis = 0; axis < view.rank && elements() > 0; ++axis) {
    origin -= (view.shape[axis] - 1) * std::min<int64_t>(view.strides[axis], 0) * element_size(view);
  }
  view.data = origin;
  const auto count = is_output ? 0 : static_cast<int64_t>(elements());
  for (int64_t index = 0; index < count; ++index) {
    int64_t offset = 0;
    int64_t rest = index;
    for (int axis = view.rank - 1; axis >= 0; rest /= view.shape[axis--]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    store(origin + offset * element_size(view), view.dtype,
          value ? value(index) : (index * index * 7 + index) % 23 - 11);
  }
}

void Call::allocate() {
  for (Operand& operand : operands) operand.allocate(!choices.one_in(4));
}

PlanHandle Call::plan(const ContextHandle& context) {
  seqkern_plan* plan = nullptr;
  status = create_(context.get(), &plan);
  return {plan, seqkern_plan_destroy};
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

seqkern_status try_damaged_call(Choices& choices) {
  const std::vector<CpuIsa> isas = supported_cpu_isas();
  const ContextHandle context =
      cpu_context(1, cpu_isa_name(isas[choices.between(0, std::ssize(isas) - 1)]).data());
  Call call(static_cast<int>(choices.between(0, Call::kOperators - 1)), choices, 40);
  for (int64_t count = choices.between(1, 3); count > 0; --count) damage(call);

  const PlanHandle plan = call.plan(context);
  if (!plan) return call.status;
  const size_t size = seqkern_plan_workspace_size(plan.get());
  if (size > 1 << 26 || !std::ranges::all_of(call.operands, is_small)) return SEQKERN_OK;
  call.allocate();
  const GuardedMemory workspace(size, true);
  return call.run(plan.get(), workspace.bytes().data(), size);
}

}  // namespace seqkern::test
