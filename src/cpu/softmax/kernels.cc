// Softmax's kernels for one instruction set.
#include "cpu/softmax/backward.h"
#include "cpu/softmax/forward.h"
#include "cpu/softmax/job.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

template <class Pass>
Kernel<typename Pass::Problem> kernel_for(const typename Pass::Problem& problem, const Threads& threads) {
  const SoftmaxTiling<typename Pass::Real> tiling(problem.geometry, Pass::kKeptTiles);
  const char* whole = tiling.across ? SEQKERN_ISA_NAME "_columns" : SEQKERN_ISA_NAME "_rows";
  const char* split = tiling.across ? SEQKERN_ISA_NAME "_split_columns" : SEQKERN_ISA_NAME "_split_rows";
  return kernel_of<SoftmaxJob<Pass>>(tiling.spans > 1 ? split : whole, problem, threads);
}

}  // namespace

template <>
Kernel<SoftmaxProblem> select(const SoftmaxProblem& problem, const Threads& threads) {
  return problem.in_f64 ? kernel_for<SoftmaxForward<double>>(problem, threads)
                        : kernel_for<SoftmaxForward<float>>(problem, threads);
}

template <>
Kernel<SoftmaxBackwardProblem> select(const SoftmaxBackwardProblem& problem, const Threads& threads) {
  return problem.in_f64 ? kernel_for<SoftmaxBackward<double>>(problem, threads)
                        : kernel_for<SoftmaxBackward<float>>(problem, threads);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
