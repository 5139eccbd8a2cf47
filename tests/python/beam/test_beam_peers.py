"""Against other decoders and KenLM, where they are installed. docs/testing.md says how."""

import math

import numpy as np
import pytest

import seqkern as sk
from support.beam_reference import BackoffModel, words_of
from support.ctc_reference import emitted, log_softmax

WORDS = ["a", "b", "ab", "ba", "aab", "abba"]
TOKENS = ["a", "b", "|", ""]


@pytest.mark.parametrize("order", [2, 3, 5])
def test_words_score_as_in_kenlm(tmp_path, order):
    kenlm = pytest.importorskip("kenlm")
    rng = np.random.default_rng(order)
    path = BackoffModel.random(rng, WORDS, order, 100).save(tmp_path)
    ours, theirs = sk.NgramModel(path, TOKENS), kenlm.Model(str(path))
    for size in range(40):
        words = list(map(str, rng.choice([*WORDS, "bbb"], size)))
        expected = [math.log(10) * score for score, _, _ in theirs.full_scores(" ".join(words))]
        assert ours.log_probabilities(words) == pytest.approx(expected, 1e-6, 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_texts_score_as_in_flashlight(seed):
    peer = pytest.importorskip("flashlight.lib.text.decoder")
    scores = log_softmax(np.random.default_rng(seed).standard_normal((7, 4))).astype(np.float32)
    scores[0] = -1e9, -1e9, -1e9, 0  # It starts as if after a delimiter, with which a first one would merge.
    options = peer.LexiconFreeDecoderOptions(10_000, 4, 1e3, 0, 0, True, peer.CriterionType.CTC)
    expected = {}
    # It keeps the paths that end in a blank apart from the others, and adds a frame at either end.
    for found in peer.LexiconFreeDecoder(options, peer.ZeroLM(), 2, 3, []).decode(scores.ctypes.data, *scores.shape):
        text = tuple(emitted(found.tokens[1:-1], 3))
        expected[text] = np.logaddexp(expected.get(text, -np.inf), found.score)
    ours = sk.ctc_beam_search(scores[:, None], beam=10_000, best=10_000)[0]
    assert {tuple(labels): score for labels, _, score in ours} == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_sentences_score_as_in_pyctcdecode_with_kenlm(tmp_path, seed):
    peer, _ = pytest.importorskip("pyctcdecode"), pytest.importorskip("kenlm")
    rng = np.random.default_rng(seed)
    path, logits = BackoffModel.random(rng, WORDS, 3).save(tmp_path), rng.standard_normal((6, 4))
    logits[-1, 2:] = -99  # After a last delimiter it would score an empty word.
    decoder = peer.build_ctcdecoder(["a", "b", " ", ""], str(path), WORDS, alpha=0.7, beta=1.2, unk_score_offset=0.0)
    theirs = decoder.decode_beams(logits, beam_width=10_000, beam_prune_logp=-1e9, token_min_logp=-20)
    lm, ours = sk.NgramModel(path, TOKENS), {}
    # Its hypotheses are sentences, whatever the delimiters around their words.
    for labels, _, score in sk.ctc_beam_search(
        logits[:, None], beam=10_000, best=10_000, lm=lm, lm_weight=0.7, word_bonus=1.2
    )[0]:
        sentence = " ".join(filter(None, words_of(labels, TOKENS)))
        ours[sentence] = np.logaddexp(ours.get(sentence, -np.inf), score)
    assert ours == pytest.approx({found[0]: found[-1] for found in theirs}, abs=1e-4)
