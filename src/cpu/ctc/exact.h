// The exact recursion on one thread. It has no vectors, so it is compiled once for all instruction sets.
#pragma once

#include "backend/ctc_exact.h"

namespace seqkern::cpu {

// Refers to a lambda. Unlike std::function it leaves no code that the instruction sets would share.
template <class Result, class... Arguments>
class Callback {
 public:
  template <class Body>
  SEQKERN_HOST_INLINE Callback(const Body& body)
      : closure_(&body), call_([](const void* closure, Arguments... arguments) -> Result {
          return (*static_cast<const Body*>(closure))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(closure_, arguments...); }

 private:
  const void* closure_;
  Result (*call_)(const void*, Arguments...);
};

// These are ExactLattice's.
template <class Real>
struct ExactSolver {
  ExactItem<Real> item;

  double sum_paths(Callback<double, int64_t> reference) const;
  void find_occupancies(Callback<void, int64_t, const PairOccupancy*> visit) const;
  bool find_best_path(Callback<void, int64_t, int32_t> visit) const;
};

}  // namespace seqkern::cpu
