#include "seqkern/beam_search.h"

#include <nanobind/stl/vector.h>

#include <cstring>
#include <mutex>

#include "call.h"
#include "gil.h"
#include "operators.h"
#include "settings.h"
#include "values.h"

namespace seqkern::python {
namespace {

std::vector<std::string> to_texts(const Checker& check, const char* item_name, const nb::list& texts) {
  std::vector<std::string> found;
  for (const nb::handle text : texts) found.push_back(to_text({check, item_name, text}));
  return found;
}

// `read(size)` gives bytes. A ValueError from it gets the line that had been reached.
NgramModel read_model(const nb::callable& read, nb::handle name, const nb::list& tokens,
                      nb::handle delimiter) {
  const Checker check{"NgramModel"};
  const std::string file = to_text({check, "path", name});
  const std::vector<std::string> texts = to_texts(check, "an item of tokens", tokens);
  const std::string word_delimiter = to_text({check, "word_delimiter", delimiter});
  const auto fill = [&](char* buffer, size_t size) {
    try {
      const auto bytes = nb::cast<nb::bytes>(call_back(read, size));
      std::memcpy(buffer, bytes.data(), std::min(size, bytes.size()));
      return bytes.size();
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_ValueError)) throw ValueError(nb::str(error.value()).c_str());
      throw;
    }
  };
  Unlocked unlocked(/*uses_driver=*/false);
  const ByteSource source = [&](char* buffer, size_t size) {
    return unlocked.locked([&] { return fill(buffer, size); });
  };
  return {source, file, texts, word_delimiter};
}

CtcBeamOptions read_options(const Checker& check, const nb::tuple& given) {
  enum Field { kBlank, kBeam, kBest, kPrune, kMargin, kNormalize, kLm, kWeight, kBonus, kPenalty, kHotwords };
  const auto named = [&](const char* name, Field field) {
    return Named{check, name, PyTuple_GetItem(given.ptr(), field)};
  };
  CtcBeamOptions options{.blank = to_integer(named("blank", kBlank)),
                         .beam = to_integer(named("beam", kBeam)),
                         .best = to_integer(named("best", kBest)),
                         .prune = to_optional_real(named("prune", kPrune)),
                         .normalize = nb::cast<bool>(named("normalize", kNormalize).value),
                         .lm_weight = to_real(named("lm_weight", kWeight)),
                         .word_bonus = to_real(named("word_bonus", kBonus)),
                         .unknown_penalty = to_real(named("unknown_penalty", kPenalty)),
                         .margin = to_optional_real(named("margin", kMargin))};
  if (const nb::handle lm = named("lm", kLm).value; !lm.is_none())
    options.lm = nb::cast<const NgramModel&>(lm);
  for (const nb::handle entry : named("hotwords", kHotwords).value) {
    const nb::object labels = entry[0];
    if (!is_list(labels)) Named{check, "a key of hotwords", labels}.fail_type("a tuple of labels");
    CtcHotword& hotword = options.hotwords.emplace_back();
    for (const nb::handle label : labels)
      hotword.labels.push_back(to_integer({check, "a label in hotwords", label}));
    hotword.bonus = to_real({check, "a bonus in hotwords", entry[1]});
  }
  return options;
}

// A call on the CPU copies small inputs from any device, and so takes the logits as one.
CtcBeamTensors read_tensors(Call& call, nb::handle logits, nb::handle input_lengths) {
  if (!find_array_type(logits))
    Named{call.check(), "logits", logits}.fail_type("an array (NumPy, PyTorch or DLPack)");
  return {*call.small_input("logits", logits, DType::kF64),
          call.small_input("input_lengths", input_lengths, DType::kI64)};
}

nb::list to_lists(const CtcHypotheses& hypotheses) {
  nb::list items;
  for (const std::vector<CtcHypothesis>& item : hypotheses) {
    nb::list found;
    for (const auto& [labels, frames, score] : item) found.append(nb::make_tuple(labels, frames, score));
    items.append(found);
  }
  return items;
}

template <class Work>
auto unlocked(const Work& work) {
  const Unlocked released(/*uses_driver=*/false);
  return work();
}

nb::list search(nb::handle logits, nb::handle input_lengths, const nb::tuple& given) {
  Call call("ctc_beam_search", nb::str("cpu"));
  const CtcBeamTensors tensors = read_tensors(call, logits, input_lengths);
  const CtcBeamOptions options = read_options(call.check(), given);
  const Context context = cpu_context();
  return to_lists(unlocked([&] { return ctc_beam_search(context, tensors, options); }));
}

// Python's threads take turns at it, as they would at any other object.
class Stream {
 public:
  explicit Stream(const nb::tuple& given) : stream_(cpu_context(), read_options({kName}, given)) {}

  void feed(nb::handle logits, nb::handle input_lengths) {
    Call call(kName, nb::str("cpu"));
    const CtcBeamTensors chunk = read_tensors(call, logits, input_lengths);
    unlocked([&] {
      const std::lock_guard turn(mutex_);
      stream_.feed(chunk);
    });
  }

  nb::list hypotheses() {
    return to_lists(unlocked([&] {
      const std::lock_guard turn(mutex_);
      return stream_.hypotheses();
    }));
  }

 private:
  static constexpr const char* kName = "CtcBeamStream";

  CtcBeamStream stream_;
  std::mutex mutex_;
};

}  // namespace

void bind_beam_search(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<NgramModel>(module, "NgramModel")
      .def("order", &NgramModel::order)
      .def("warning", [](const NgramModel& model) { return nb::bytes(model.warning().c_str()); })
      .def("log_probabilities", [](const NgramModel& model, const nb::list& words) {
        return model.log_probabilities(to_texts({"NgramModel"}, "an item of words", words));
      });
  module.def("read_ngram_model", read_model, nb::arg(), nb::arg(), nb::arg(), any);
  module.def("ctc_beam_search", search, any, any, nb::arg());
  nb::class_<Stream>(module, "CtcBeamStream")
      .def(nb::init<nb::tuple>())
      .def("feed", &Stream::feed, any, any)
      .def("hypotheses", &Stream::hypotheses);
}

}  // namespace seqkern::python
