// Ways to combine the terms of a row. A Fold may first change each, and may keep it.
#pragma once

#include "cpu/gemm/matrix.h"
#include "cpu/simd/powers.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct Adding {
  static constexpr float kIdentity = 0;

  template <class V>
  static V combine(V a, V b) {
    return a + b;
  }

  template <class V>
  static V prepare(V term) {
    return term;
  }

  template <class V>
  static void keep(int64_t /*line*/, int64_t /*index*/, V /*term*/) {}
};

struct TakingLargest : Adding {
  static constexpr float kIdentity = -kInfinity<float>;

  template <class V>
  static V combine(V a, V b) {
    return max(a, b);
  }
};

template <class Real>
struct AddingPowers : Adding {
  explicit AddingPowers(Real slope) : powers(slope) {}

  Vec<Real> prepare(Vec<Real> term) const { return powers.of(term); }

  Powers<Real> powers;
};

// Also stores the terms that a Fold combines.
template <class Fold, class Real>
struct Keeping : Fold {
  Keeping(Fold fold, Matrix<Real> target) : Fold(fold), kept(target) {}

  void keep(int64_t line, int64_t index, Vec<Real> term) const { store(kept[line] + index, term); }

  Matrix<Real> kept;
};

// Adds without an error that grows with the number of terms (Kahan).
template <class V>
struct CompensatedSum {
  V sum{};
  V excess{};

  void add(V term) {
    const V corrected = term - excess;
    const V next = sum + corrected;
    excess = next - sum - corrected;
    excess = is_nan(excess) ? V{} : excess;  // An infinite sum stays so.
    sum = next;
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
