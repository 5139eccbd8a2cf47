#include "cpu/ctc/exact.h"

namespace seqkern::cpu {
namespace {

// A team of one.
struct Alone {
  int member = 0;
  int size = 1;

  void sync() const {}
};

}  // namespace

template <class Real>
double ExactSolver<Real>::sum_paths(Callback<double, int64_t> reference) const {
  return ExactLattice(item, Alone{}).sum_paths(reference);
}

template <class Real>
void ExactSolver<Real>::find_occupancies(Callback<void, int64_t, const PairOccupancy*> visit) const {
  ExactLattice(item, Alone{}).find_occupancies(visit);
}

template <class Real>
bool ExactSolver<Real>::find_best_path(Callback<void, int64_t, int32_t> visit) const {
  return ExactLattice(item, Alone{}).find_best_path(visit);
}

template struct ExactSolver<float>;
template struct ExactSolver<double>;

}  // namespace seqkern::cpu
