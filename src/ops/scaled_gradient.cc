#include "ops/scaled_gradient.h"

#include "backend/backend.h"
#include "backend/loss_problem.h"

namespace seqkern {

void scale_gradient(const Context& context, const ScaledGradientTensors& tensors) {
  if (tensors.out.empty()) return;
  int64_t elements = 1;
  for (const int64_t size : tensors.out.shape) elements *= size;
  const auto as_row = [](const ConstTensor& tensor) {
    return RowsView{const_cast<void*>(tensor.data), tensor.dtype, {}, 1};
  };
  const RowCopyProblem problem{1, elements, as_row(tensors.out), as_row(tensors.gradient),
                               tensors.dloss.data};
  const Backend& backend = context.backend();
  backend.select(problem).run(backend, problem, nullptr);
}

}  // namespace seqkern
