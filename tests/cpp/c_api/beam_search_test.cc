// The beam search through the C interface, and what it and the ARPA reader must withstand.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <numbers>
#include <thread>

#include "c_api/call.h"
#include "c_api/damaged_model.h"
#include "support/tolerance.h"

namespace seqkern::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

using Found = std::vector<std::tuple<std::vector<int32_t>, std::vector<int32_t>, double>>;

// The first item's labels, frames and scores.
Found take(seqkern_ctc_hypotheses* hypotheses) {
  Found found;
  for (size_t index = 0; index < seqkern_ctc_hypotheses_count(hypotheses, 0); ++index) {
    seqkern_ctc_hypothesis one{};
    EXPECT_EQ(seqkern_ctc_hypotheses_get(hypotheses, 0, index, &one), SEQKERN_OK);
    found.emplace_back(std::vector(one.labels, one.labels + one.length),
                       std::vector(one.frames, one.frames + one.length), one.score);
  }
  seqkern_ctc_hypotheses_destroy(hypotheses);
  return found;
}

seqkern_tensor frames_of(std::span<float> scores, int64_t classes) {
  return {scores.data(), SEQKERN_F32, 3, 0, {std::ssize(scores) / classes, 1, classes}, {classes, 0, 1}};
}

Found search(const seqkern_tensor& logits, const seqkern_ctc_beam_options* options) {
  const seqkern_ctc_beam_tensors tensors{sizeof(tensors), &logits};
  seqkern_ctc_hypotheses* found = nullptr;
  EXPECT_EQ(seqkern_ctc_beam_search(cpu_context(1).get(), &tensors, options, &found), SEQKERN_OK)
      << seqkern_last_error();
  return take(found);
}

std::vector<float> random_logits(size_t count) {
  Choices choices(0);
  std::vector<float> logits(count);
  for (float& logit : logits) logit = static_cast<float>(choices.between(0, 255)) / 32;
  return logits;
}

auto is_near(double score) { return DoubleNear(score, 1e-5); }

TEST(BeamSearch, AddsThePathsOfAText) {
  std::vector<float> scores{std::log(0.5F), 0, std::log(0.25F), 0};
  const seqkern_tensor logits = frames_of(scores, 2);
  const auto nothing = ElementsAre();
  EXPECT_THAT(search(logits, nullptr),
              ElementsAre(FieldsAre(nothing, nothing, is_near(std::log(1 / 1.875)))));
  seqkern_ctc_beam_options options = SEQKERN_CTC_BEAM_OPTIONS;
  options.best = 64;
  options.skip_softmax = 1;
  EXPECT_THAT(search(logits, &options),
              ElementsAre(FieldsAre(nothing, nothing, 0),
                          FieldsAre(ElementsAre(0), ElementsAre(0), is_near(std::log(0.875)))));
  options.prune = 1;
  EXPECT_THAT(std::get<2>(search(logits, &options).at(1)), is_near(std::log(0.5)));
  // The label leads by the sum of its paths only if it survives the first frame.
  scores = {std::log(0.8F), 0, std::log(0.8F), 0};
  options.best = 1;
  EXPECT_THAT(std::get<0>(search(frames_of(scores, 2), &options).at(0)), ElementsAre(0));
  const double margin = 0.1;
  options.margin = &margin;
  EXPECT_THAT(std::get<0>(search(frames_of(scores, 2), &options).at(0)), nothing);
}

TEST(BeamSearch, ScoresWordsAndHotwords) {
  const std::string path = testing::TempDir() + "seqkern_" + std::to_string(getpid()) + ".arpa";
  std::ofstream(path) << kSmallModel;
  seqkern_ngram_model* made = nullptr;
  ASSERT_EQ(seqkern_ngram_model_create(path.c_str(), kSmallModelTokens, 4, nullptr, &made), SEQKERN_OK);
  const ModelHandle model(made, seqkern_ngram_model_destroy);
  unlink(path.c_str());
  EXPECT_EQ(seqkern_ngram_model_order(made), 3);
  EXPECT_STREQ(seqkern_ngram_model_warning(made), "");

  const std::vector<int32_t> labels{0, 2, 0, 1, 2, 1};  // "a ab b"
  std::vector<float> scores(4 * labels.size(), -99);
  for (size_t frame = 0; frame < labels.size(); ++frame) scores[4 * frame + labels[frame]] = 0;
  const int64_t phrase[] = {2, 1};
  const seqkern_ctc_hotword hotword{phrase, 2, 100};
  seqkern_ctc_beam_options options = SEQKERN_CTC_BEAM_OPTIONS;
  options.lm = made;
  options.lm_weight = 2 / std::numbers::ln10;
  options.word_bonus = 10;
  options.unknown_penalty = 7;
  options.hotwords = &hotword;
  options.hotword_count = 1;
  EXPECT_THAT(search(frames_of(scores, 4), &options),
              ElementsAre(FieldsAre(labels, ElementsAre(0, 1, 2, 3, 4, 5),
                                    is_near(2 * (-0.5 - 0.0625 - 3 - 1) + 3 * 10 - 7 + 100))));
}

TEST(BeamSearch, ReadsAModelInPiecesOfAnySize) {
  const char* words[] = {"a", "ab"};
  for (size_t piece = 1; piece < 40; ++piece) {
    ModelHandle model;
    ASSERT_EQ(read_model(std::string("\xef\xbb\xbf") + kSmallModel, piece, model), SEQKERN_OK);
    std::array<double, 3> logs{};
    ASSERT_EQ(seqkern_ngram_model_log_probabilities(model.get(), words, 2, logs.data()), SEQKERN_OK);
    for (double& log : logs) log /= std::numbers::ln10;
    EXPECT_THAT(logs, ElementsAre(is_near(-0.5), is_near(-0.0625), is_near(-0.125)));
  }
}

TEST(BeamSearch, ThreadsShareAModelAndTheirStreamsOutliveIt) {
  ModelHandle model;
  ASSERT_EQ(read_model(kSmallModel, SIZE_MAX, model), SEQKERN_OK);
  seqkern_ctc_beam_options options = SEQKERN_CTC_BEAM_OPTIONS;
  options.lm = model.get();
  options.best = 3;
  constexpr size_t kChunk = size_t{4} * 300;
  std::vector<float> scores = random_logits(5 * kChunk);
  const Found expected = search(frames_of(scores, 4), &options);
  ASSERT_EQ(expected.size(), 3);
  std::array<seqkern_ctc_beam_stream*, 3> streams{};
  for (auto& stream : streams) {
    ASSERT_EQ(seqkern_ctc_beam_stream_create(cpu_context(1).get(), &options, &stream), SEQKERN_OK);
  }
  model.reset();
  std::vector<std::jthread> threads;
  threads.reserve(streams.size());
  for (seqkern_ctc_beam_stream* stream : streams) {
    threads.emplace_back([&, stream] {
      for (size_t first = 0; first < scores.size(); first += kChunk) {
        const seqkern_tensor logits = frames_of(std::span(scores).subspan(first, kChunk), 4);
        const seqkern_ctc_beam_tensors chunk{sizeof(chunk), &logits};
        EXPECT_EQ(seqkern_ctc_beam_stream_feed(stream, &chunk), SEQKERN_OK);
      }
      seqkern_ctc_hypotheses* found = nullptr;
      EXPECT_EQ(seqkern_ctc_beam_stream_hypotheses(stream, &found), SEQKERN_OK);
      EXPECT_EQ(take(found), expected);
      seqkern_ctc_beam_stream_destroy(stream);
    });
  }
}

TEST(BeamSearch, NamesWhatIsWrong) {
  const auto expect_refusal = [](seqkern_status status, const char* words) {
    EXPECT_EQ(status, SEQKERN_VALUE_ERROR);
    EXPECT_THAT(seqkern_last_error(), HasSubstr(words));
  };
  seqkern_ngram_model* made = nullptr;
  const auto create = [&](const char* path, const seqkern_ngram_model_options* options = nullptr) {
    return seqkern_ngram_model_create(path, kSmallModelTokens, 4, options, &made);
  };
  expect_refusal(create("absent.arpa"), "cannot open absent.arpa: No such file");
  expect_refusal(create("."), "Is a directory");
  expect_refusal(create(nullptr), "path is null");
  seqkern_ngram_model_options options = SEQKERN_NGRAM_MODEL_OPTIONS;
  options.source = [](void*, char*, size_t) { return ptrdiff_t{-1}; };
  expect_refusal(create("piped", &options), "piped, line 1: the source has failed");
  const char* tokens[] = {"a", nullptr};
  expect_refusal(seqkern_ngram_model_create("piped", tokens, 2, &options, &made), "tokens[1] is null");
  EXPECT_EQ(made, nullptr);
  ModelHandle model;
  expect_refusal(read_model("\x1f\x8b\x08", 1, model), "small.arpa is compressed with gzip");

  const seqkern_tensor logits{nullptr, SEQKERN_F32, 3, 0, {1, 1, 2}, {0, 0, 1}};
  const seqkern_ctc_beam_tensors tensors{sizeof(tensors), &logits};
  seqkern_ctc_hypotheses* found = nullptr;
  expect_refusal(seqkern_ctc_beam_search(cpu_context(1).get(), &tensors, nullptr, &found), "null address");
  expect_refusal(seqkern_ctc_beam_stream_feed(nullptr, &tensors), "stream is null");
  seqkern_ctc_hypothesis one{};
  expect_refusal(seqkern_ctc_hypotheses_get(found, 0, 0, &one), "hypotheses is null");
}

TEST(DamagedModels, AreServedOrRefused) {
  const int calls = 20 * case_count();
  int served = 0;
  for (int seed = 0; seed < calls; ++seed) {
    Choices choices(seed);
    const seqkern_status status = try_damaged_model(choices);
    ASSERT_THAT(status, testing::AnyOf(SEQKERN_OK, SEQKERN_VALUE_ERROR))
        << seed << ": " << seqkern_last_error();
    served += status == SEQKERN_OK;
  }
  EXPECT_GT(served, calls / 10);
  EXPECT_LT(served, calls / 2);
}

}  // namespace
}  // namespace seqkern::test
