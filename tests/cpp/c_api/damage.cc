#include "c_api/damage.h"

#include <algorithm>

#include "c_api/call.h"
#include "seqkern/context.h"

namespace seqkern::test {
namespace {

// clang-format off
constexpr std::initializer_list<int64_t> kOddNumbers{
    0, 1, -1, 2, 3, -7, 64, 255, 1 << 16, INT32_MAX,
    int64_t{1} << 31, int64_t{1} << 32, int64_t{1} << 45, int64_t{1} << 59, INT64_MAX, INT64_MIN};
// clang-format on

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
    case 3: operand.view.dtype = static_cast<int32_t>(choices.between(-1, SEQKERN_F8E4M3 + 1)); break;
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

seqkern_status try_damaged_call(Choices& choices) {
  const std::vector<CpuIsa> isas = supported_cpu_isas();
  const ContextHandle context =
      cpu_context(1, cpu_isa_name(isas[choices.between(0, std::ssize(isas) - 1)]).data());
  Call call(static_cast<int>(choices.between(0, Call::kOperators - 1)), choices, 40);
  for (int64_t count = choices.between(1, 3); count > 0; --count) damage(call);

  const PlanHandle plan = call.plan(context);
  if (call.status != SEQKERN_OK) return call.status;
  const size_t size = seqkern_plan_workspace_size(plan.get());
  if (size > 1 << 26 || !std::ranges::all_of(call.operands, is_small)) return SEQKERN_OK;
  call.allocate();
  const GuardedMemory workspace(size, true);
  return call.run(plan.get(), workspace.bytes().data(), size);
}

}  // namespace seqkern::test
