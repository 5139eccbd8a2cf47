// CTC's kernels. Compiled once for each instruction set.
#include "cpu/ctc/align.h"
#include "cpu/ctc/decode.h"
#include "cpu/ctc/lattice_job.h"
#include "cpu/ctc/loss.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

template <class Real>
using Loss = LatticeJob<Real, CtcLossProblem, LossSolver<Real>>;

template <class Real>
using Align = LatticeJob<Real, CtcAlignProblem, AlignSolver<Real>>;

template <template <class> class Job, class Problem>
Kernel<Problem> ctc_kernel(const char* name, const Problem& problem, const Threads& threads) {
  return problem.logits.dtype == DType::kF64 ? kernel_of<Job<double>>(name, problem, threads)
                                             : kernel_of<Job<float>>(name, problem, threads);
}

}  // namespace

template <>
Kernel<CtcLossProblem> select(const CtcLossProblem& problem, const Threads& threads) {
  return ctc_kernel<Loss>(SEQKERN_ISA_NAME "_ctc_loss", problem, threads);
}

template <>
Kernel<CtcAlignProblem> select(const CtcAlignProblem& problem, const Threads& threads) {
  return ctc_kernel<Align>(SEQKERN_ISA_NAME "_ctc_align", problem, threads);
}

template <>
Kernel<CtcDecodeProblem> select(const CtcDecodeProblem& problem, const Threads& threads) {
  return ctc_kernel<GreedyDecode>(SEQKERN_ISA_NAME "_ctc_decode", problem, threads);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
