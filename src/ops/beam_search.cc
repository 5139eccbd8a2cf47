// ctc_beam_search, which is one chunk of a stream.
#include "seqkern/beam_search.h"

#include <array>
#include <cmath>
#include <exception>
#include <limits>

#include "beam/search.h"
#include "cpu/isa.h"
#include "cpu/threads.h"
#include "ops/arguments.h"
#include "ops/ctc_inputs.h"

namespace seqkern {
namespace {

void check_options(const Checker& check, const CtcBeamOptions& options) {
  check.value(options.beam > 0, "beam is ", options.beam, ", expected 1 or more");
  check.value(options.best > 0, "best is ", options.best, ", expected 1 or more");
  check.value(options.prune.value_or(0) >= 0, "prune is ", options.prune.value_or(0), ", expected 0 or more");
  check.value(options.margin.value_or(0) >= 0, "margin is ", options.margin.value_or(0),
              ", expected 0 or more");
  check.value(options.lm_weight >= 0 && std::isfinite(options.lm_weight), "lm_weight is ", options.lm_weight,
              ", expected a finite number, 0 or more");
  check.value(std::isfinite(options.word_bonus), "word_bonus is ", options.word_bonus,
              ", expected a finite number");
  check.value(options.unknown_penalty >= 0, "unknown_penalty is ", options.unknown_penalty,
              ", expected 0 or more");
  for (size_t index = 0; index < options.hotwords.size(); ++index) {
    const CtcHotword& hotword = options.hotwords[index];
    check.value(!hotword.labels.empty(), "entry ", index, " of hotwords has no labels, expected some");
    check.value(hotword.bonus < std::numeric_limits<double>::infinity(), "entry ", index,
                " of hotwords has the bonus ", hotword.bonus, ", expected a finite number or -inf");
  }
}

void check_classes(const Checker& check, const CtcBeamOptions& options, const CtcInputs& inputs) {
  const int64_t tokens = options.lm ? std::ssize(options.lm->contents().tokens) : inputs.classes;
  check.value(tokens == inputs.classes, "lm has ", tokens, " tokens, expected one for each of the ",
              inputs.classes, " classes of logits, the blank included");
  for (size_t index = 0; index < options.hotwords.size(); ++index) {
    for (const int64_t label : options.hotwords[index].labels) {
      check.value(label >= 0 && label < inputs.classes && label != inputs.blank, "entry ", index,
                  " of hotwords has the label ", label, ", expected a class in [0, ", inputs.classes,
                  ") other than the blank, ", inputs.blank);
    }
  }
}

}  // namespace

class CtcBeamStream::State {
 public:
  State(const Checker& check, Context context, CtcBeamOptions options)
      : check_(check), context_(std::move(context)), options_(std::move(options)) {
    if (context_.device() != Device{})
      check.fail<BackendError>("the context is on ", context_.device(), ", expected the CPU");
    check_options(check, options_);
  }

  void feed(const CtcBeamTensors& chunk) {
    const auto arguments =
        std::to_array<Argument>({{"logits", Argument::kInput, chunk.logits},
                                 {"input_lengths", Argument::kInput, chunk.input_lengths}});
    check_layouts(check_, arguments, Device{});
    check_ctc_inputs(check_, chunk.logits, chunk.input_lengths, options_.blank);
    check_memory(check_, arguments, context_.backend());
    const CtcInputs inputs = reduce_ctc_inputs(chunk.logits, chunk.input_lengths, options_.blank);
    check_input_lengths(check_, inputs);
    if (scorer_) {
      check_sequel(inputs);
    } else {
      start(inputs);
    }
    trace(check_, arguments, cpu::select_frame_scan(context_.backend(), inputs).copy.name);
    advance(inputs);
  }

  CtcHypotheses hypotheses() const {
    CtcHypotheses found;
    for (const beam::Beam& item : items_) found.push_back(item.hypotheses(*scorer_, options_.best));
    return found;
  }

 private:
  void start(const CtcInputs& inputs) {
    check_classes(check_, options_, inputs);
    auto scorer = std::make_unique<beam::Scorer>(options_, inputs.classes);
    items_ = std::vector(inputs.batch, beam::Beam(*scorer, inputs.blank));
    classes_ = inputs.classes;
    scorer_ = std::move(scorer);
  }

  void check_sequel(const CtcInputs& inputs) const {
    check_.value(inputs.batch == std::ssize(items_) && inputs.classes == classes_, "logits has ",
                 inputs.batch, " items and ", inputs.classes, " classes, expected the ", items_.size(),
                 " and ", classes_, " of the first chunk");
    for (int64_t item = 0; item < inputs.batch; ++item) {
      const int64_t frames = items_[item].frames + inputs.frames_of(item);
      check_.value(frames <= INT32_MAX, "item ", item, " would have ", frames,
                   " frames, expected below 2^31");
    }
  }

  void advance(const CtcInputs& inputs) {
    // A prefix takes about as long over a frame as this many vector operands.
    constexpr double kOperationsPerPrefix = 500;
    const double per_frame =
        static_cast<double>(options_.beam) * kOperationsPerPrefix + 10.0 * inputs.classes;
    const cpu::Threads& threads = cpu::threads_of(context_.backend());
    const int workers = threads.workers_for(inputs.batch, per_frame * inputs.frames * inputs.batch);
    std::vector<std::exception_ptr> failures(workers);
    threads.run(workers, inputs.batch, [&](int worker, cpu::TaskQueue& queue) {
      try {
        beam::Search search(context_.backend(), inputs, options_, *scorer_);
        for (int64_t item = 0; queue.pop(item);) search.advance(items_[item], item);
      } catch (...) {
        failures[worker] = std::current_exception();
      }
    });
    for (const std::exception_ptr& failure : failures) {
      if (!failure) continue;
      // Some items have missed frames, so none may go on to a result.
      for (beam::Beam& item : items_) item.offset = std::numeric_limits<double>::quiet_NaN();
      std::rethrow_exception(failure);
    }
  }

  Checker check_;
  Context context_;
  CtcBeamOptions options_;
  std::unique_ptr<beam::Scorer> scorer_;  // Null before the first chunk.
  int64_t classes_ = 0;
  std::vector<beam::Beam> items_;
};

CtcBeamStream::CtcBeamStream(const Context& context, const CtcBeamOptions& options)
    : state_(std::make_unique<State>(Checker{"CtcBeamStream"}, context, options)) {}

CtcBeamStream::CtcBeamStream(CtcBeamStream&&) noexcept = default;
CtcBeamStream& CtcBeamStream::operator=(CtcBeamStream&&) noexcept = default;
CtcBeamStream::~CtcBeamStream() = default;

void CtcBeamStream::feed(const CtcBeamTensors& chunk) { state_->feed(chunk); }

CtcHypotheses CtcBeamStream::hypotheses() const { return state_->hypotheses(); }

CtcHypotheses ctc_beam_search(const Context& context, const CtcBeamTensors& tensors,
                              const CtcBeamOptions& options) {
  CtcBeamStream::State state({"ctc_beam_search"}, context, options);
  state.feed(tensors);
  return state.hypotheses();
}

}  // namespace seqkern
