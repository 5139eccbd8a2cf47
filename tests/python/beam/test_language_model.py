"""The search with a language model and hotwords."""

import itertools
import math

import numpy as np
import pytest

import seqkern as sk
from support.beam_reference import BackoffModel, TextScores, all_texts, textbook_search, words_of
from support.ctc_reference import log_softmax

WORDS = ["a", "b", "ab", "ba", "aab", "abba", "bb"]
LETTERS = ["a", "b", "|", "-"]
PIECES = ["▁a", "▁", "b", "▁ab", "ba", "a", "", "|", "<blank>"]
# More than the 64 labels that the search tells apart by a bit.
MANY_PIECES = [
    mark + "".join(piece) for piece in itertools.product("ab", "abc", "abcd", ["", "a"]) for mark in ("▁", "")
]
MANY_PIECES += PIECES
HOTWORDS = {(0, 1): 1.5, (1, 0, 1): 2.0, (1,): -0.25, (0, 1, 0, 1, 2): 4.0, (2, 2): -math.inf}
OPTIONS = [
    {},
    {"lm_weight": 2.0, "word_bonus": -0.5},
    {"word_bonus": 3.0, "unknown_penalty": 4.0, "hotwords": HOTWORDS},
    {"unknown_penalty": math.inf},
]


def by_text(hypotheses):
    return {tuple(labels): score for labels, _, score in hypotheses}


def with_final_scores(sums, text_scores, best=None):
    totals = {text: score + text_scores.final(text) for text, score in sums.items()}
    results = sorted(totals, key=totals.get, reverse=True)[:best]
    return pytest.approx({text: totals[text] for text in results if totals[text] > -np.inf}, abs=1e-5)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("tokens", "frames", "order"), [(LETTERS, 6, 3), (LETTERS, 5, 1), (PIECES, 3, 2)])
def test_a_score_is_the_sum_of_all_paths_plus_the_words(tmp_path, tokens, frames, order, options):
    rng = np.random.default_rng(frames)
    model, logits = BackoffModel.random(rng, WORDS, order), rng.standard_normal((frames, len(tokens)))
    lm = sk.NgramModel(model.save(tmp_path), tokens)
    found = sk.ctc_beam_search(logits[:, None], beam=10**6, best=10**6, prune=None, lm=lm, **options)[0]
    sums = {text: score for text, (score, _) in all_texts(log_softmax(logits), len(tokens) - 1).items()}
    assert by_text(found) == with_final_scores(sums, TextScores(model, tokens, **options))
    assert [each.score for each in found] == sorted(by_text(found).values(), reverse=True)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("tokens", [LETTERS, PIECES], ids=["letters", "pieces"])
@pytest.mark.parametrize("beam", [1, 4, 12])
def test_a_narrow_beam_keeps_the_texts_with_the_best_estimates(tmp_path, tokens, beam, options):
    rng = np.random.default_rng(beam)
    model, logits = BackoffModel.random(rng, WORDS, 4), 2 * rng.standard_normal((30, len(tokens)))
    lm, text_scores = sk.NgramModel(model.save(tmp_path), tokens), TextScores(model, tokens, **options)
    found = sk.ctc_beam_search(logits[:, None], beam=beam, best=beam, lm=lm, **options)[0]
    sums = textbook_search(log_softmax(logits), len(tokens) - 1, beam, 10, text_scores)
    assert by_text(found) == with_final_scores(sums, text_scores)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("tokens", [LETTERS, PIECES, MANY_PIECES], ids=["letters", "pieces", "many"])
def test_a_margin_keeps_what_the_textbook_search_does(tmp_path, tokens, seed):
    rng = np.random.default_rng(seed)
    beam, best, margin, options = rng.choice([6, 20]), rng.choice([1, 3]), rng.choice([2, 5]), OPTIONS[seed % 4]
    model, logits = BackoffModel.random(rng, WORDS, 3), 3 * rng.standard_normal((12, len(tokens)))
    logits[::2, -1] += 8
    lm, text_scores = sk.NgramModel(model.save(tmp_path), tokens), TextScores(model, tokens, **options)
    found = sk.ctc_beam_search(logits[:, None], beam=beam, best=best, lm=lm, margin=margin, **options)[0]
    sums = textbook_search(log_softmax(logits), len(tokens) - 1, beam, 10, text_scores, margin, best)
    assert by_text(found) == with_final_scores(sums, text_scores, best)


@pytest.mark.parametrize(
    ("lag", "options", "survives"),
    [
        (3, {}, True),
        (9, {}, False),
        (9, {"margin": math.inf}, True),
        (9, {"prune": None}, True),
        (9, {"prune": 20}, True),
        (9, {"best": 2}, True),
        (9, {"lm_weight": 1}, True),
        (9, {"word_bonus": 5}, True),
        (9, {"unknown_penalty": 15}, True),
        (9, {"hotwords": {(0, 0): -5}}, True),
        (9, {"hotwords": {(0, 0, 0): -1.5}}, False),
        (9, {"hotwords": {(0, 0, 0): -1.5, (0, 0): -1.5}}, True),
    ],
    ids=str,
)
def test_the_default_margin_follows_what_one_word_can_do(tmp_path, lag, options, survives):
    entries = dict.fromkeys([("<s>",), ("</s>",), ("<unk>",), ("a",), ("b",)], (-1, 0)) | {("a", "</s>"): (-30, 0)}
    lm = sk.NgramModel(BackoffModel(entries).save(tmp_path), LETTERS)
    found = sk.ctc_beam_search(np.array([[[0, -lag, -np.inf, -np.inf]]]), lm=lm, **options)[0]
    assert found[0].labels == [1 if survives else 0]


@pytest.mark.parametrize("never", [-99, -math.inf])
def test_the_default_margin_keeps_the_text_that_a_grammar_allows(tmp_path, never):
    def best_labels(entries):
        words = dict.fromkeys([("<s>",), ("</s>",), ("<unk>",), ("a",), ("b",)], (-1, 0))
        lm = sk.NgramModel(BackoffModel(words | entries).save(tmp_path), LETTERS)
        return [found.labels for found in sk.ctc_beam_search(np.array([[[0, -9, -np.inf, -np.inf]]]), lm=lm)[0]]

    assert best_labels({("a", "</s>"): (never, 0)}) == [[1]]
    assert best_labels({("<s>",): (-1, never), ("<s>", "b"): (0, 0)}) == [[1]]
    # Ordinary models have these two, which rule out no text.
    assert best_labels({("<s>",): (never, 0), ("</s>",): (-1, never), ("a", "</s>"): (-30, 0)}) == [[0]]


@pytest.mark.parametrize(("best", "margin"), [(100, None), (1, None), (1, 3)])
@pytest.mark.parametrize(
    ("spoken", "options"),
    [
        ("ab|ba|a-a|ab|ba", {"unknown_penalty": math.inf}),
        ("ab|ba|a", {"unknown_penalty": math.inf}),
        ("ab|ba|a--a--", {"unknown_penalty": math.inf}),
        ("ab|ba|ab|ba", {"hotwords": {(1, 0): -math.inf}}),
    ],
)
def test_a_sure_word_that_is_forbidden_does_not_cost_the_others(tmp_path, spoken, options, best, margin):
    rng = np.random.default_rng(4)
    model = BackoffModel.random(rng, ["ab", "ba"], 2)
    logits = 12 * np.eye(4)[[LETTERS.index(letter) for letter in spoken]] + rng.random((len(spoken), 4))
    lm, text_scores = sk.NgramModel(model.save(tmp_path), LETTERS), TextScores(model, LETTERS, **options)
    found = sk.ctc_beam_search(logits[:, None], beam=100, best=best, lm=lm, margin=margin, **options)[0]
    assert words_of(found[0].labels, LETTERS)[0] == "ab"
    sums = textbook_search(log_softmax(logits), 3, 100, 10, text_scores, margin or np.inf, best)
    assert by_text(found) == with_final_scores(sums, text_scores, best)


def test_a_stream_has_the_words_before_one_that_cannot_end_yet(tmp_path):
    lm = sk.NgramModel(BackoffModel.random(np.random.default_rng(5), ["ab", "ba"], 2).save(tmp_path), LETTERS)
    stream, path = sk.CtcBeamStream(lm=lm, unknown_penalty=math.inf), [0, 1, 2, 1, 0, 2] * 500
    for frame, label in enumerate(path):
        stream.feed(12 * np.eye(4)[None, [label]])
        assert stream.hypotheses()[0][0].labels == path[: frame + (frame % 3 > 0)]


@pytest.mark.parametrize("beam", [3, 1000])
def test_hotwords_count_wherever_they_occur_and_need_no_model(beam):
    logits, text_scores = np.random.default_rng(0).standard_normal((7, 4)), TextScores(None, None, hotwords=HOTWORDS)
    found = sk.ctc_beam_search(logits[:, None], beam=beam, best=beam, hotwords=HOTWORDS)[0]
    sums = textbook_search(log_softmax(logits), 3, beam, 10, text_scores)
    assert by_text(found) == with_final_scores(sums, text_scores)


def test_a_long_hotword_survives_a_beam_of_one():
    logits = np.log([[[0.7, 0.2, 0.1]], [[1e-9, 1e-9, 1]]] * 6)
    ((labels, _, score),) = sk.ctc_beam_search(logits, beam=1, hotwords={(1,) * 6: 1000})[0]
    assert labels == [1] * 6
    assert score == pytest.approx(1000 + 6 * math.log(0.2))


def test_a_long_stream_scores_every_word(tmp_path):
    rng = np.random.default_rng(1)
    model = BackoffModel.random(rng, WORDS, 3)
    words = list(map(str, rng.choice([*WORDS, "bab"], 3000)))
    path = [label for letter in "|".join(words) for label in (LETTERS.index(letter), 3)]
    logits = 30 * np.eye(4)[path, None]
    stream = sk.CtcBeamStream(lm=sk.NgramModel(model.save(tmp_path), LETTERS), beam=8, prune=None)
    for chunk in np.array_split(logits, 7):
        stream.feed(chunk)
    ((labels, _, score),) = stream.hypotheses()[0]
    assert words_of(labels, LETTERS) == words
    assert score == pytest.approx(TextScores(model, LETTERS).final(labels), abs=1e-3)


@pytest.mark.parametrize(("lm_weight", "texts"), [(0.5, [[1]]), (0, [[0], [1]])])
def test_an_impossible_word_is_left_out_unless_the_weight_is_zero(tmp_path, lm_weight, texts):
    model = BackoffModel({("<s>",): (-math.inf, 0), ("</s>",): (-1, 0), ("a",): (-math.inf, 0), ("b",): (-1, 0)})
    lm = sk.NgramModel(model.save(tmp_path), LETTERS)
    found = sk.ctc_beam_search(np.array([[[1, 0, -99, -99]]], float), best=9, lm=lm, lm_weight=lm_weight)[0]
    assert [labels for labels, _, _ in found] == texts


def test_a_misspelling_does_not_rank_as_all_unknown_words_together(tmp_path):
    filling = {("".join(letters),): (-5, 0) for letters in itertools.product("ab", repeat=10)}
    model = BackoffModel({("<unk>",): (-1, 0), ("<s>",): (-99, 0), ("</s>",): (-1, 0), ("ab",): (-3, 0)} | filling)
    lm = sk.NgramModel(model.save(tmp_path), LETTERS)
    a, b, delimiter, blank, unclear = *np.eye(4), [0.5, 0.5, 0, 0]
    with np.errstate(divide="ignore"):
        logits = np.log([b, blank, b, delimiter, *[a, blank, unclear, delimiter] * 30, b, blank, b])
    ((labels, _, score),) = sk.ctc_beam_search(logits[:, None], beam=1, lm=lm)[0]
    assert words_of(labels, LETTERS) == ["bb", *["ab"] * 30, "bb"]
    assert score == pytest.approx(30 * math.log(0.5) + TextScores(model, LETTERS).final(labels))


def test_another_word_delimiter_and_tokens_that_name_the_marks(tmp_path):
    model = BackoffModel.random(np.random.default_rng(2), WORDS, 2)
    lm = sk.NgramModel(model.save(tmp_path), ["a", "b", " ", "</s>", "<pad>"], word_delimiter=" ")
    ((_, _, score),) = sk.ctc_beam_search(99 * np.eye(5)[[0, 1, 2, 3, 2, 0], None], lm=lm, word_bonus=0)[0]
    assert score == pytest.approx(0.5 * sum(model.log_probabilities(["ab", "unknown", "a"])))


def test_every_word_is_found_among_many_of_any_script(tmp_path):
    rng = np.random.default_rng(6)
    letters = [*map(chr, range(33, 60)), *"azé~яЯ語\U0010ffff"]
    words = sorted({"".join(rng.choice(letters, rng.integers(1, 5))) for _ in range(6000)})
    entries = {(word,): (-1 - index / 1000, 0) for index, word in enumerate(words[::2])}
    model = BackoffModel(entries | {("<unk>",): (-9, 0), ("<s>",): (-99, 0), ("</s>",): (-1, 0)})
    model.words = set(model.words)
    lm = sk.NgramModel(model.save(tmp_path), [*letters, "|"])
    assert lm.log_probabilities(words) == pytest.approx(model.log_probabilities(words))


def test_the_tokens_must_be_those_of_the_logits(tmp_path):
    lm = sk.NgramModel(BackoffModel.random(np.random.default_rng(3), WORDS, 1).save(tmp_path), LETTERS[:3])
    with pytest.raises(ValueError, match="lm has 3 tokens, expected one for each of the 4 classes"):
        sk.ctc_beam_search(np.zeros((1, 1, 4)), lm=lm)
