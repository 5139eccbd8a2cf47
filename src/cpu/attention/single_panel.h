// The gradients of the scores of one panel of one head, for the passes that add them up for a bias.
#pragma once

#include "cpu/attention/score_gradients.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class SinglePanel {
  using Real = typename Tiles::Real;
  using Word = typename Tiles::Word;
  static constexpr int64_t kRows = Tiles::kPanelRows;

 public:
  SinglePanel(const AttentionBackwardProblem& problem, const MaskMap<Real>& map, WorkspaceCarver& carver)
      : problem_(problem),
        gradients_(problem, Pattern(problem), map, false, ahead_, carver),
        memory_(carver.take<Word>(gradients_.panel_words())),
        dout_rows_(take_staggered<Word>(carver, kRows, Channels<Tiles>(problem.value_dim).words)) {}

  void prepare() const { gradients_.prepare(); }

  // Calls add(panel, keys, their gradients as [key][query]) for what the panel sees of `share`.
  template <class Add>
  void pass_over(const Sequence& sequence, int64_t head, int64_t number, Range share, Add add) {
    const KeyList band = Pattern(problem_).band_of(sequence, head / problem_.group_size());
    const QueryRows rows{.sequence = sequence, .first_head = head, .heads = 1, .count = sequence.q_len};
    panel_.assign(rows, number * kRows);
    TileWalk<Tiles>& walk = gradients_.walk();
    walk.start(band, &panel_, 1, share);
    if (walk.is_done()) return;
    gradients_.load_panel(panel_, rows, number, memory_, dout_rows_);
    gradients_.load_terms(panel_);
    for (; !walk.is_done(); walk.advance()) {
      gradients_.load_tile();
      gradients_.visit(&panel_, [&](const GradientPanel<Tiles>& panel, Range keys) {
        gradients_.differentiate(panel);
        add(panel, keys, gradients_.gradients());
      });
    }
  }

 private:
  const AttentionBackwardProblem& problem_;
  Prefetcher ahead_;
  ScoreGradients<Tiles> gradients_;
  Word* memory_;
  Matrix<Word> dout_rows_;
  GradientPanel<Tiles> panel_;
};

// For whole vectors.
template <class Real>
void add_lanes(const Real* source, Real* target, int64_t count) {
  for (int64_t lane = 0; lane < count; lane += kLanes<Real>)
    store(target + lane, load(target + lane) + load(source + lane));
}

}  // namespace seqkern::cpu::SEQKERN_ISA
