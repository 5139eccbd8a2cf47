#include "seqkern/beam_search.h"

#include <algorithm>

#include "c_api/reader.h"

struct seqkern_ngram_model {
  seqkern::NgramModel model;
};

struct seqkern_ctc_beam_stream {
  seqkern::CtcBeamStream stream;
};

struct seqkern_ctc_hypotheses {
  seqkern::CtcHypotheses items;
};

namespace seqkern::c_api {
namespace {

std::vector<std::string> texts_of(const Reader& read, const char* name, const char* const* first,
                                  size_t count) {
  std::vector<std::string> texts;
  for (const char* text : read.array(name, first, count)) {
    read.check.value(text != nullptr, name, "[", texts.size(), "] is null, expected a string");
    texts.emplace_back(text);
  }
  return texts;
}

NgramModel read_model(const Reader& read, const char* path, const std::vector<std::string>& tokens,
                      const seqkern_ngram_model_options& given) {
  const char* delimiter = &required(read.check, "word_delimiter", given.word_delimiter);
  if (!given.source) return {path, tokens, delimiter};
  const ByteSource source = [&](char* buffer, size_t size) {
    const ptrdiff_t count = given.source(given.file, buffer, size);
    if (count < 0) throw ValueError("the source has failed");
    return static_cast<size_t>(count);
  };
  return {source, path, tokens, delimiter};
}

CtcBeamOptions beam_options(const Reader& read, const seqkern_ctc_beam_options* address) {
  if (!address) return {};
  const seqkern_ctc_beam_options given = read.sized("options", address);
  CtcBeamOptions options{.blank = given.blank,
                         .beam = given.beam,
                         .best = given.best,
                         .prune = given.prune,
                         .normalize = given.skip_softmax == 0,
                         .lm = given.lm ? std::optional(given.lm->model) : std::nullopt,
                         .lm_weight = given.lm_weight,
                         .word_bonus = given.word_bonus,
                         .unknown_penalty = given.unknown_penalty,
                         .margin = optional_number(given.margin)};
  for (const seqkern_ctc_hotword& hotword : read.array("hotwords", given.hotwords, given.hotword_count)) {
    const std::span labels = read.array("a hotword's labels", hotword.labels, hotword.label_count);
    options.hotwords.push_back({{labels.begin(), labels.end()}, hotword.bonus});
  }
  return options;
}

CtcBeamTensors beam_tensors(const Reader& read, const seqkern_ctc_beam_tensors* address) {
  const seqkern_ctc_beam_tensors given = read.sized("tensors", address);
  return {read.tensor("logits", given.logits), read.optional_tensor("input_lengths", given.input_lengths)};
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern;
using namespace seqkern::c_api;

seqkern_status seqkern_ngram_model_create(const char* path, const char* const* tokens, size_t token_count,
                                          const seqkern_ngram_model_options* options,
                                          seqkern_ngram_model** model) {
  const Reader read{{"ngram_model_create"}};
  return create_handle(read.check, "model", model, [&] {
    return seqkern_ngram_model{
        read_model(read, &required(read.check, "path", path), texts_of(read, "tokens", tokens, token_count),
                   options ? read.sized("options", options) : kDefaults<seqkern_ngram_model_options>)};
  });
}

int32_t seqkern_ngram_model_order(const seqkern_ngram_model* model) {
  return model ? model->model.order() : 0;
}

const char* seqkern_ngram_model_warning(const seqkern_ngram_model* model) {
  return model ? model->model.warning().c_str() : "";
}

seqkern_status seqkern_ngram_model_log_probabilities(const seqkern_ngram_model* model,
                                                     const char* const* words, size_t word_count,
                                                     double* results) {
  const Reader read{{"ngram_model_log_probabilities"}};
  return guarded([&] {
    const NgramModel& found = required(read.check, "model", model).model;
    std::ranges::copy(found.log_probabilities(texts_of(read, "words", words, word_count)),
                      &required(read.check, "results", results));
  });
}

void seqkern_ngram_model_destroy(seqkern_ngram_model* model) { delete model; }

seqkern_status seqkern_ctc_beam_search(const seqkern_context* context,
                                       const seqkern_ctc_beam_tensors* tensors,
                                       const seqkern_ctc_beam_options* options,
                                       seqkern_ctc_hypotheses** hypotheses) {
  const Reader read{{"ctc_beam_search"}};
  return create_handle(read.check, "hypotheses", hypotheses, [&] {
    return seqkern_ctc_hypotheses{ctc_beam_search(required(read.check, "context", context).context,
                                                  beam_tensors(read, tensors), beam_options(read, options))};
  });
}

seqkern_status seqkern_ctc_beam_stream_create(const seqkern_context* context,
                                              const seqkern_ctc_beam_options* options,
                                              seqkern_ctc_beam_stream** stream) {
  const Reader read{{"ctc_beam_stream_create"}};
  return create_handle(read.check, "stream", stream, [&] {
    return seqkern_ctc_beam_stream{
        CtcBeamStream(required(read.check, "context", context).context, beam_options(read, options))};
  });
}

seqkern_status seqkern_ctc_beam_stream_feed(seqkern_ctc_beam_stream* stream,
                                            const seqkern_ctc_beam_tensors* chunk) {
  const Reader read{{"ctc_beam_stream_feed"}};
  return guarded([&] { required(read.check, "stream", stream).stream.feed(beam_tensors(read, chunk)); });
}

seqkern_status seqkern_ctc_beam_stream_hypotheses(const seqkern_ctc_beam_stream* stream,
                                                  seqkern_ctc_hypotheses** hypotheses) {
  const Checker check{"ctc_beam_stream_hypotheses"};
  return create_handle(check, "hypotheses", hypotheses, [&] {
    return seqkern_ctc_hypotheses{required(check, "stream", stream).stream.hypotheses()};
  });
}

void seqkern_ctc_beam_stream_destroy(seqkern_ctc_beam_stream* stream) { delete stream; }

size_t seqkern_ctc_hypotheses_count(const seqkern_ctc_hypotheses* hypotheses, size_t item) {
  return hypotheses && item < hypotheses->items.size() ? hypotheses->items[item].size() : 0;
}

seqkern_status seqkern_ctc_hypotheses_get(const seqkern_ctc_hypotheses* hypotheses, size_t item, size_t index,
                                          seqkern_ctc_hypothesis* result) {
  const Checker check{"ctc_hypotheses_get"};
  return guarded([&] {
    const size_t count = seqkern_ctc_hypotheses_count(&required(check, "hypotheses", hypotheses), item);
    check.value(index < count, "index is ", index, ", expected one below the ", count, " of item ", item);
    const auto& [labels, frames, score] = hypotheses->items[item][index];
    required(check, "result", result) = {labels.data(), frames.data(), labels.size(), score};
  });
}

void seqkern_ctc_hypotheses_destroy(seqkern_ctc_hypotheses* hypotheses) { delete hypotheses; }
