#include "c_api/damaged_model.h"

#include <cmath>
#include <cstring>

#include "c_api/call.h"

namespace seqkern::test {
namespace {

void damage(std::string& text, Choices& choices) {
  const size_t place = (choices.between(0, 255) * 256 + choices.between(0, 255)) % (text.size() + 1);
  const std::string stretch = text.substr(place, choices.between(1, 24));
  switch (choices.between(0, 5)) {
    case 0: text.replace(place, 1, 1, static_cast<char>(choices.between(0, 255))); break;
    case 1: text.erase(place, stretch.size()); break;
    case 2: text.insert(place, stretch); break;
    case 3: text.resize(place); break;
    case 4:
      text.insert(place, size_t{1} << choices.between(0, 17), choices.one_of({'a', '9', ' ', '\n'}));
      break;
    default:
      text.insert(place, choices.one_of({"\r", "\t", "-", ".", "0", "e38", "e-400", "inf", " -inf", " 3e38",
                                         "nan", "\\", "<unk>", "\xef\xbb\xbf", "\nngram 4=0\n", "\n-1 b\n"}));
  }
}

seqkern_status search_with(const seqkern_ngram_model* model, Choices& choices) {
  const auto odd_or = [&](double usual) {
    return choices.one_in(12) ? choices.one_of<double>({0, -1, 1e308, -1e308, INFINITY, -INFINITY, NAN})
                              : usual;
  };
  const int64_t frames = choices.between(0, 80), items = choices.between(0, 3), classes = 4;
  const GuardedMemory memory(frames * items * classes * sizeof(float), choices.one_in(2));
  const bool has_odd_logits = choices.one_in(4);
  for (size_t offset = 0; offset < memory.bytes().size(); offset += sizeof(float)) {
    const auto logit = has_odd_logits && choices.one_in(20) ? choices.one_of({-INFINITY, 3e38F, -3e38F, NAN})
                                                            : static_cast<float>(choices.between(-6, 6));
    std::memcpy(&memory.bytes()[offset], &logit, sizeof(logit));
  }
  const seqkern_tensor logits{memory.bytes().data(),        SEQKERN_F32, 3, 0, {frames, items, classes},
                              {items * classes, classes, 1}};
  const seqkern_ctc_beam_tensors tensors{sizeof(tensors), &logits};
  const int64_t labels[] = {0, choices.between(0, 2), choices.between(0, 4)};
  const seqkern_ctc_hotword hotwords[] = {{labels, 2, odd_or(3)}, {labels + 1, 2, odd_or(-1)}};
  const double margin = odd_or(5);
  seqkern_ctc_beam_options options = SEQKERN_CTC_BEAM_OPTIONS;
  options.beam = choices.between(1, 20);
  options.best = choices.one_of<int64_t>({1, 3, INT64_MAX});
  options.skip_softmax = choices.one_in(2);
  options.lm = model;
  options.hotwords = hotwords;
  options.hotword_count = choices.between(0, 2);
  options.margin = choices.one_in(2) ? &margin : nullptr;
  for (double* number : {&options.prune, &options.lm_weight, &options.word_bonus, &options.unknown_penalty}) {
    *number = odd_or(*number);
  }
  seqkern_ctc_hypotheses* found = nullptr;
  const seqkern_status status = seqkern_ctc_beam_search(cpu_context(2).get(), &tensors, &options, &found);
  seqkern_ctc_hypotheses_destroy(found);
  return status;
}

}  // namespace

seqkern_status read_model(std::string_view text, size_t piece, ModelHandle& model) {
  std::pair file(text, piece);
  seqkern_ngram_model_options options = SEQKERN_NGRAM_MODEL_OPTIONS;
  options.file = &file;
  options.source = [](void* address, char* buffer, size_t size) {
    auto& [rest, most] = *static_cast<decltype(file)*>(address);
    const size_t count = rest.copy(buffer, std::min(size, most));
    rest.remove_prefix(count);
    return static_cast<ptrdiff_t>(count);
  };
  seqkern_ngram_model* made = nullptr;
  const seqkern_status status = seqkern_ngram_model_create("small.arpa", kSmallModelTokens,
                                                           std::size(kSmallModelTokens), &options, &made);
  model.reset(made, seqkern_ngram_model_destroy);
  return status;
}

seqkern_status try_damaged_model(Choices& choices) {
  std::string text = kSmallModel;
  for (int64_t count = choices.between(0, 3); count > 0; --count) damage(text, choices);
  ModelHandle model;
  const seqkern_status status = read_model(text, choices.one_of<size_t>({7, 100, SIZE_MAX}), model);
  return status == SEQKERN_OK ? search_with(model.get(), choices) : status;
}

}  // namespace seqkern::test
