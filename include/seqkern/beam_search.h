// CTC prefix beam search on the CPU, with an n-gram language model and hotwords.
// docs/beam-search.md defines what is computed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "seqkern/context.h"
#include "seqkern/export.h"
#include "seqkern/tensor.h"

namespace seqkern {

namespace beam {
class LanguageModel;
}

/// Writes up to `size` further bytes of a file, and returns how many: 0 only at its end. What it throws is
/// passed on, a ValueError with the line that had been reached.
using ByteSource = std::function<size_t(char* buffer, size_t size)>;

/// A word-level ARPA model, and how the classes spell its words. It is immutable, cheap to copy, and may be
/// shared among threads. A file that cannot be read or is no such model is a ValueError.
class SEQKERN_API NgramModel {
 public:
  /// `tokens` has each class's text, in the encoding of the file.
  NgramModel(const std::string& path, std::span<const std::string> tokens,
             std::string_view word_delimiter = "|");

  /// Takes the text from `source`, such as a decompressor. Messages call the file `name`.
  NgramModel(const ByteSource& source, std::string_view name, std::span<const std::string> tokens,
             std::string_view word_delimiter = "|");

  int order() const;

  /// The natural-log probability of each word of a sentence, and then of its end.
  std::vector<double> log_probabilities(std::span<const std::string> words) const;

  /// Why the tokens seem not to belong to this model, for showing to the user. Empty if they do.
  const std::string& warning() const;

  /// For seqkern's own search.
  const beam::LanguageModel& contents() const { return *contents_; }

 private:
  std::shared_ptr<const beam::LanguageModel> contents_;
};

struct CtcHotword {
  std::vector<int64_t> labels;
  double bonus = 0;  ///< Added to the score wherever the labels occur.
};

struct CtcBeamOptions {
  int64_t blank = -1;                ///< Counted from the end when negative.
  int64_t beam = 32;                 ///< The most texts that are kept after each frame.
  int64_t best = 1;                  ///< The most hypotheses that an item gives.
  std::optional<double> prune = 10;  ///< Classes more than this below a frame's best are left out.
  bool normalize = true;             ///< If false, the logits are taken as log-probabilities.
  std::optional<NgramModel> lm = {};
  double lm_weight = 0.5;
  double word_bonus = 1;
  std::vector<CtcHotword> hotwords = {};
  double unknown_penalty = 0;  ///< Taken from the score for each word that `lm` does not have.
  /// Texts more than this below the `best` likeliest leave the beam. Infinity keeps them. If it is not given,
  /// it follows from `lm` and the weights, and is infinite without `lm` or without `prune`.
  std::optional<double> margin = {};
};

struct CtcBeamTensors {
  ConstTensor logits;                             ///< (T, B, C), on the host
  std::optional<ConstTensor> input_lengths = {};  ///< (B), integers, on the host
};

struct CtcHypothesis {
  std::vector<int32_t> labels;
  std::vector<int32_t> frames;  ///< Where each label starts.
  double score = 0;
};

/// Each item's hypotheses, likeliest first.
using CtcHypotheses = std::vector<std::vector<CtcHypothesis>>;

/// `context` is a CPU's, whose threads share the items.
SEQKERN_API CtcHypotheses ctc_beam_search(const Context& context, const CtcBeamTensors& tensors,
                                          const CtcBeamOptions& options = {});

/// The same search over frames that arrive in chunks. One thread uses a stream at a time.
class SEQKERN_API CtcBeamStream {
 public:
  explicit CtcBeamStream(const Context& context, const CtcBeamOptions& options = {});
  CtcBeamStream(CtcBeamStream&&) noexcept;
  CtcBeamStream& operator=(CtcBeamStream&&) noexcept;
  ~CtcBeamStream();

  /// Every chunk has the items and classes of the first. One that is refused changes nothing.
  void feed(const CtcBeamTensors& chunk);

  /// What ctc_beam_search gives for all frames so far. More may follow.
  CtcHypotheses hypotheses() const;

 private:
  class State;
  friend CtcHypotheses ctc_beam_search(const Context&, const CtcBeamTensors&, const CtcBeamOptions&);

  std::unique_ptr<State> state_;
};

}  // namespace seqkern
