#include "beam/emissions.h"

#include <algorithm>
#include <cmath>

#include "core/integers.h"

namespace seqkern::beam {

Emissions::Emissions(const Backend& backend, const CtcInputs& inputs, double prune, bool normalize)
    : backend_(backend),
      inputs_(inputs),
      scan_(cpu::select_frame_scan(backend, inputs)),
      usual_prune_(prune),
      normalize_(normalize),
      is_f64_(inputs.logits.dtype == DType::kF64),
      row_(scan_.copy.workspace_size / sizeof(Block)),
      labels_(round_up(inputs.classes, cpu::kScannedTogether)) {}

double Emissions::read(int64_t frame, int64_t item) {
  found_ = {};
  scan_.copy.run(backend_, {&inputs_, frame, item, normalize_, &found_}, row());
  if (!(found_.blank < -kImpossible && found_.best_label < -kImpossible))
    return std::numeric_limits<double>::quiet_NaN();
  top_ = std::max(found_.blank, found_.best_label);
  prune_at(usual_prune_);
  return normalize_ ? -std::log(found_.sum) : top_;
}

void Emissions::prune_at(double prune) {
  prune_ = prune;
  blank_ = score_of(found_.blank);
  best_score_ = score_of(found_.best_label);
}

std::span<const int32_t> Emissions::labels_from(double least) {
  if (least > best_score_) return {};
  least = std::max(least, -prune_);
  // More than rounding can have taken from a score.
  const double slack = 1e-15 * std::abs(top_) + 1e-15 * std::abs(least);
  const double lowest =
      is_f64_ ? std::numeric_limits<double>::lowest() : std::numeric_limits<float>::lowest();
  int64_t count = 0;
  scan_.list.run(backend_, {&inputs_, std::max(lowest, top_ + least - slack), labels_.data(), &count}, row());
  return std::span(labels_).first(count);
}

}  // namespace seqkern::beam
