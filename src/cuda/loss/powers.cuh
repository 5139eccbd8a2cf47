// The epilogue of Hopper's product that turns a tile of logits into exp(logit - base), in 16 bits, and adds
// those up. bf16 has the range to give usual logits one base, 0, so that a row's powers differ from its
// gradients by a single factor.
#pragma once

#include "cuda/loss/block.cuh"
#include "cuda/matmul/hopper/backlog.cuh"
#include "cuda/matmul/hopper/panels.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::loss {

inline constexpr int kTileClasses = 256;

// The largest logit, in size, to take a base of 0. A row's factor is then within 2^67 of 1, which leaves
// about as much of bf16's range to the x that it multiplies.
inline constexpr float kUsualLogit = 40;

// Of one row of a tile.
struct alignas(16) TileTotals {
  float base;
  float rest;  // The sum of the powers, without the label's.
  float sum;   // Of the logits. Only under smoothing.
};

struct PowersOptions {
  LossRowsProblem problem;
  LogitRule rule;
  float lift_bits;  // The stored powers are so many octaves larger, to use the range of f16.
  bool smooths;
  int tiles;           // Of a row.
  TileTotals* totals;  // Row-major (rows, tiles).
  float* uncapped;     // For each row, the label's logit before the cap.
};

class Powers {
  using Tile = matmul::hopper::Tile;
  using Panels = matmul::hopper::Panels;
  static constexpr int kSums = kTileClasses / 2;
  static constexpr int kPanelSums = matmul::hopper::kPanelColumns<uint16_t> / 2;

  __device__ __forceinline__ auto sender() {
    return [this](float* logits) { send(logits); };
  }

 public:
  __device__ __forceinline__ Powers(const matmul::hopper::Parameters& parameters, Panels panels,
                                    int first_row, const PowersOptions& options)
      : out_(parameters.out), panels_(panels), first_row_(first_row), options_(options) {}

  // The labels arrive while the tile is multiplied.
  __device__ __forceinline__ void begin(const Tile& tile) {
    const LossRowsProblem& problem = options_.problem;
    for (int half = 0; half < 2; ++half) {
      const int row = tile.m + first_row_ + matmul::hopper::own_row(half);
      labels_[half] = static_cast<int>(row < problem.rows ? problem.table[row].label : LossRow::kIgnored);
    }
  }

  __device__ __forceinline__ void during(int step, int group) { backlog_.during(step, group, sender()); }

  __device__ __forceinline__ void write(float (&sums)[kSums], const Tile& tile) {
    backlog_.empty(sender());
    row_ = tile.m + first_row_;
    column_ = tile.n;
    for (int half = 0; half < 2; ++half) {
      totals_[half] = {};
      is_ignored_[half] = labels_[half] == LossRow::kIgnored;
    }
    make_logits(sums);
    choose_bases(sums);
    backlog_.take(sums, sender());
  }

  __device__ __forceinline__ void finish() {
    backlog_.empty(sender());
    Panels::finish();
  }

 private:
  __device__ __forceinline__ int row_of(int half) const { return row_ + matmul::hopper::own_row(half); }

  // Calls visit(value, its half, its place) for so many of a thread's values.
  template <int kCount = kSums, class Visit>
  __device__ __forceinline__ static void each(float* values, Visit visit) {
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      visit(values[index], matmul::hopper::half_of(index), matmul::hopper::place_of(index));
  }

  // Where the labels and the end of the classes lie, counted as a thread's places are.
  struct Marks {
    int first;  // The class at place 0.
    int end;
    int labels[2];

    __device__ __forceinline__ bool has_label(int half) const {
      return (labels[half] & ~matmul::hopper::place_of(kSums - 1)) == 0;
    }
  };

  // Each branch finds them anew, or the compiler would keep one's comparisons for the next.
  __device__ __forceinline__ Marks marks() const {
    const int first = column_ + thread_in_branch() % 4 * 2;
    return {
        first, static_cast<int>(options_.problem.classes) - first, {labels_[0] - first, labels_[1] - first}};
  }

  // The label's, and those past the last class, become -inf.
  __device__ __forceinline__ void make_logits(float (&sums)[kSums]) {
    const LogitRule& rule = options_.rule;
    const Marks own = marks();
    const bool has_label = own.has_label(0) || own.has_label(1);
    if (options_.problem.bias) add_bias(sums, marks());
    if (rule.scale != 1) each(sums, [&](float& sum, int, int) { sum = rule.scaled(sum); });
    if (has_label) save_at_labels(sums, marks());
      // A branch for each panel keeps the compiler from starting more caps at once than it has registers for.
#pragma unroll
    for (int first = 0; first < kSums; first += kPanelSums) {
      if (rule.cap > 0 && marks().end > matmul::hopper::place_of(first))
        each<kPanelSums>(sums + first, [&](float& logit, int, int) { logit = rule.capped(logit); });
    }
    if (options_.smooths) {
      const int end = marks().end;
      each(sums, [&](float logit, int half, int place) { totals_[half].sum += place < end ? logit : 0; });
    }
    if (has_label || own.end <= matmul::hopper::place_of(kSums - 1)) {
      const Marks at = marks();
      each(sums, [&](float& logit, int half, int place) {
        logit = place < at.end && place != at.labels[half] ? logit : -INFINITY;
      });
    }
  }

  __device__ __forceinline__ void add_bias(float (&sums)[kSums], const Marks& at) const {
    const float* bias = static_cast<const float*>(options_.problem.bias) + at.first;
    each(sums, [&](float& sum, int, int place) {
      const float2 pair = __ldg(reinterpret_cast<const float2*>(bias + min(place & ~1, (at.end - 1) & ~1)));
      sum += place % 2 == 0 ? pair.x : pair.y;
    });
  }

  __device__ __forceinline__ void save_at_labels(float (&logits)[kSums], const Marks& at) const {
    float found[2] = {};
    each(logits, [&](float logit, int half, int place) {
      found[half] = place == at.labels[half] ? logit : found[half];
    });
    for (int half = 0; half < 2; ++half) {
      if (at.has_label(half)) options_.uncapped[row_of(half)] = found[half];
    }
  }

  __device__ __forceinline__ void choose_bases(float (&logits)[kSums]) {
    // Several maxima for a row, so that none waits for the one before.
    float tops[2][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
    each(logits, [&](float logit, int half, int place) {
      tops[half][place % 2] = fmaxf(tops[half][place % 2], logit);
    });
    for (int half = 0; half < 2; ++half) {
      const float top = maximum_over_lanes(fmaxf(tops[half][0], tops[half][1]), 4);
      const bool is_usual = options_.problem.dtype == DType::kBF16 && fabsf(top) <= kUsualLogit;
      totals_[half].base = is_usual || top == -INFINITY ? 0 : top;
    }
  }

  // Of one panel. Under a cap they take its slope, though not into their sum.
  __device__ __forceinline__ void make_powers(float* logits) {
    const auto added = [&](float logit, int half) {
      const float lifted = fast_exp2(fmaf(logit - totals_[half].base, kLog2e, options_.lift_bits));
      totals_[half].rest += lifted;
      return lifted;
    };
    if (options_.rule.cap > 0) {
      each<kPanelSums>(logits, [&](float& logit, int half, int) {
        const float tanh = logit * options_.rule.inverse_cap;
        logit = added(logit, half) * fmaxf(1 - tanh * tanh, 0);
      });
    } else {
      each<kPanelSums>(logits, [&](float& logit, int half, int) { logit = added(logit, half); });
    }
  }

  __device__ __forceinline__ void store(const float* powers) {
    const auto filled = [&]<class T>(T) -> const matmul::hopper::Panel& {
      return panels_.fill<uint16_t>([&](int index) {
        return is_ignored_[matmul::hopper::half_of(index)] ? 0 : pack<T>(powers[index], powers[index + 1]);
      });
    };
    Panels::store(options_.problem.dtype == DType::kF16 ? filled(Float16{}) : filled(BFloat16{}), out_, row_,
                  column_, {});
  }

  __device__ __forceinline__ void send(float* logits) {
    make_powers(logits);
    if (options_.problem.wants_gradients) store(logits);
    column_ += matmul::hopper::kPanelColumns<uint16_t>;
    if (column_ % kTileClasses != 0) return;
    for (int half = 0; half < 2; ++half) {
      TileTotals own = totals_[half];
      own.rest = sum_over_lanes(own.rest, 4) * fast_exp2(-options_.lift_bits);
      if (options_.smooths) own.sum = sum_over_lanes(own.sum, 4);
      if (!is_ignored_[half] && matmul::hopper::own_first_column() == 0)
        options_.totals[int64_t{row_of(half)} * options_.tiles + column_ / kTileClasses - 1] = own;
    }
  }

  const matmul::hopper::TensorBoxes& out_;
  Panels panels_;
  int first_row_;
  const PowersOptions& options_;
  int labels_[2];  // Of the tile that is being multiplied.

  // Of the one that is being sent.
  matmul::hopper::Backlog<kPanelSums> backlog_;
  TileTotals totals_[2];
  bool is_ignored_[2];
  int row_;     // The warp's first.
  int column_;  // The next panel's first.
};

}  // namespace seqkern::cuda::loss
