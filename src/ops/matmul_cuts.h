// Where a product is cut, and the walk over its pieces. matmul_pieces.h has what is done with each.
#pragma once

#include <cstdint>
#include <functional>

#include "backend/matmul_problem.h"

namespace seqkern {

// The places of a product's axes: first those of its results, and then those of its terms.
namespace matmul_places {

inline constexpr int kM = MatmulAxes::kMost;
inline constexpr int kN = kM + 1;
inline constexpr int kFirstSum = kN + 1;
inline constexpr int kK = kFirstSum + MatmulAxes::kMost;
inline constexpr int kPlaces = kK + 1;

template <class Problem>
auto& axis_at(Problem& problem, int place) {
  if (place < kM) return problem.batches.axes[place];
  if (place < kFirstSum) return place == kM ? problem.m : problem.n;
  return place < kK ? problem.sums.axes[place - kFirstSum] : problem.k;
}

inline int place_of(ScaledAxis axis) {
  return axis == ScaledAxis::kM ? kM : axis == ScaledAxis::kN ? kN : kK;
}

inline bool is_scaled_at(const MatmulProblem& problem, int place) {
  return problem.scales && place == place_of(problem.scaled_axis);
}

}  // namespace matmul_places

// Some results, and one or more parts of their sums.
struct MatmulPiece {
  MatmulProblem product;
  size_t kind = 0;  // Pieces of one kind have the same sizes. Kinds are numbered from 0 without gaps.
  bool is_first = true;
  bool is_last = true;
};

class MatmulCuts {
 public:
  struct Needs {
    int64_t longest_part;  // In terms.
    int64_t sum_size;      // In bytes.
    bool cuts_scales;      // Whether scales may change from one part of a batch to the next.
    // Of 4 bytes, that a part of these sizes takes besides its sums.
    std::function<int64_t(const MatmulProblem&)> count_extra_words;
  };

  MatmulCuts(const MatmulProblem& problem, const Needs& needs);

  const MatmulProblem& largest_part() const { return part_; }

  // A piece has up to so many parts, which follow each other along one axis.
  int64_t parts_at_once() const { return parts_at_once_; }
  int batched_place() const { return batched_place_; }
  int64_t count_parts(const MatmulProblem& product) const;

  using Visit = std::function<void(const MatmulPiece&)>;

  void for_each_piece(const Visit& visit) const { walk({problem_}, 0, false, visit); }

  // Takes a time that does not grow with the sizes. Each kind comes in order, as a first and last piece whose
  // addresses tell only the least alignment.
  void for_each_kind(const Visit& visit) const { walk({problem_}, 0, true, visit); }

 private:
  void cut_results();
  void cut_terms(int64_t terms);
  int longest_axis() const;
  void batch_parts(const Needs& needs);
  void walk(const MatmulPiece& uncut, int place, bool by_kinds, const Visit& visit) const;

  const MatmulProblem& problem_;
  MatmulProblem part_;
  int batched_place_ = matmul_places::kK;
  int64_t parts_at_once_ = 1;
};

}  // namespace seqkern
