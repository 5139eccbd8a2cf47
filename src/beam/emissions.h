// One frame as the search sees it: scores that count from its best, and kImpossible for a pruned class.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "backend/ctc_problem.h"
#include "cpu/ctc/frame_scan.h"

namespace seqkern::beam {

inline constexpr double kImpossible = -std::numeric_limits<double>::infinity();

class Emissions {
 public:
  Emissions(const Backend& backend, const CtcInputs& inputs, double prune, bool normalize);

  // Returns the best class's own score, which is NaN for a frame that has NaN or +inf, or no softmax where
  // one is needed.
  double read(int64_t frame, int64_t item);

  // Until the next frame is read.
  void stop_pruning() { prune_at(-kImpossible); }

  double blank() const { return blank_; }

  // For the rest the blank is no label, and its score is kImpossible.
  double score(int32_t label) const { return score_of(is_f64_ ? logit<double>(label) : logit<float>(label)); }
  double best_score() const { return best_score_; }

  // All that have that score or more, and perhaps a few that have nearly as much. Valid until the next call.
  std::span<const int32_t> labels_from(double least);

 private:
  // A vector that crosses cache lines takes twice as long.
  struct alignas(64) Block {
    std::byte bytes[64];
  };

  double score_of(double logit) const { return logit - top_ >= -prune_ ? logit - top_ : kImpossible; }
  void prune_at(double prune);
  std::byte* row() { return row_.front().bytes; }

  template <class Real>
  Real logit(int32_t label) const {
    return reinterpret_cast<const Real*>(row_.data())[label];
  }

  const Backend& backend_;
  const CtcInputs& inputs_;
  cpu::FrameScan scan_;
  double usual_prune_;
  bool normalize_;
  bool is_f64_;
  std::vector<Block> row_;  // The frame's logits.
  std::vector<int32_t> labels_;
  cpu::FrameSummary found_{};
  double prune_ = 0, top_ = 0, blank_ = 0, best_score_ = 0;
};

}  // namespace seqkern::beam
