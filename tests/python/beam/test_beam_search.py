"""The search without a language model."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F32, RESULT_TOLERANCE, accumulator
from support.beam_reference import all_texts, starts, textbook_search
from support.ctc_reference import log_softmax
from support.errors import cases, ones
from support.layouts import LAYOUTS, lay_out
from support.memory import usage
from support.targets import one_of_each_backend

EVERYTHING = {"beam": 10**12, "best": 10**12, "prune": None}


def random_logits(seed, *shape, scale=2):
    return scale * np.random.default_rng(seed).standard_normal(shape)


def search_probabilities(rows, **options):
    with np.errstate(divide="ignore"):
        return sk.ctc_beam_search(np.log(np.array(rows, float))[:, None], **options)[0]


def by_text(hypotheses):
    found = {tuple(hypothesis.labels): hypothesis.score for hypothesis in hypotheses}
    assert len(found) == len(hypotheses), "a text is there twice"
    assert list(found.values()) == sorted(found.values(), reverse=True)
    return found


@pytest.mark.parametrize("blank", [0, 1, -1])
@pytest.mark.parametrize("beam", [2, 64])
def test_the_paths_of_a_text_are_added(blank, beam):
    row, label = ([0.6, 0.4], 1) if blank == 0 else ([0.4, 0.6], 0)
    found = search_probabilities([row, row], blank=blank, beam=beam, best=64)
    assert by_text(found) == pytest.approx({(label,): math.log(0.64), (): math.log(0.36)})
    assert [len(hypothesis.frames) for hypothesis in found] == [1, 0]


@pytest.mark.parametrize("prune", [10, None])
def test_a_blank_parts_two_equal_labels(prune):
    assert search_probabilities([[0, 1], [1, 0], [0, 1]], blank=0, best=8, prune=prune) == [([1, 1], [0, 2], 0)]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("frames", "classes", "blank"), [(1, 1, 0), (1, 5, 2), (4, 4, 3), (6, 3, 0), (10, 2, 1)])
@pytest.mark.parametrize("scale", [1, 10, 1e4])
def test_without_pruning_it_sums_all_paths_and_times_the_best(frames, classes, blank, scale, normalize):
    logits = random_logits(frames, frames, classes, scale=scale)
    expected = all_texts(log_softmax(logits) if normalize else logits, blank)
    found = sk.ctc_beam_search(logits[:, None], blank=blank, normalize=normalize, **EVERYTHING)[0]
    assert by_text(found) == pytest.approx({text: score for text, (score, _) in expected.items()}, 1e-12, 1e-13)
    assert [each.frames for each in found] == [expected[tuple(each.labels)][1] for each in found]


@pytest.mark.parametrize("options", [EVERYTHING, {"beam": 5, "best": 5}, {"best": 32, "prune": 2}], ids=str)
def test_a_score_is_at_most_minus_the_loss_and_equal_without_pruning(options):
    logits = random_logits(0, 7, 1, 4)
    found = sk.ctc_beam_search(logits, **options)[0]
    scores = np.array([hypothesis.score for hypothesis in found])
    full = -sk.ctc_loss(np.broadcast_to(logits, (7, len(found), 4)), [hypothesis.labels for hypothesis in found])
    if options is EVERYTHING:
        np.testing.assert_allclose(scores, full, 1e-12)
        assert np.exp(scores).sum() == pytest.approx(1, 1e-12)
    else:
        assert (scores <= full + 1e-12).all()
        assert (scores < full - 1e-6).any()


@pytest.mark.parametrize("seed", range(40))
def test_a_narrow_beam_keeps_what_the_textbook_search_does(seed):
    rng = np.random.default_rng(seed)
    classes, beam, prune = rng.choice([2, 3, 6, 40]), rng.choice([1, 2, 5, 16]), rng.choice([0, 1, 4, np.inf])
    logits, blank = random_logits(seed, 15 if classes == 40 else 50, classes), rng.integers(classes)
    found = sk.ctc_beam_search(logits[:, None], blank=blank, beam=beam, best=beam, prune=prune)[0]
    assert by_text(found) == pytest.approx(textbook_search(log_softmax(logits), blank, beam, prune), 1e-12)
    for labels, frames, _ in found:
        assert len(frames) == len(labels)
        assert frames == sorted(set(frames) & set(range(len(logits))))


@pytest.mark.parametrize("best", [1, 3])
@pytest.mark.parametrize(("beam", "margin"), [(4, 0), (4, 1.5), (16, 3), (100, 3), (8, math.inf)])
def test_a_margin_drops_the_texts_far_below_the_last_result(beam, margin, best):
    logits = random_logits(beam, 30, 5)
    found = by_text(sk.ctc_beam_search(logits[:, None], beam=beam, best=best, margin=margin)[0])
    sums = textbook_search(log_softmax(logits), 4, beam, 10, margin=margin, best=best)
    assert len(found) == best
    assert found == pytest.approx({text: sums[text] for text in sorted(sums, key=sums.get)[-best:]}, 1e-12)


def test_ties_fill_the_beam_and_no_more():
    found = sk.ctc_beam_search(np.zeros((2, 1, 9)), beam=12, best=99)[0]
    assert list(by_text(found).values()) == pytest.approx(np.log([3 / 81] * 8 + [1 / 81] * 4))


def test_a_class_that_is_masked_far_down_still_counts():
    logits = np.array([[[-1e9, 0]]] * 2, F32)
    assert by_text(sk.ctc_beam_search(logits, best=2, prune=None)[0]) == {(): 0, (0,): pytest.approx(-1e9)}


@one_of_each_backend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_of_any_type_and_layout_come_from_any_device(target, dtype, layout):
    logits = random_logits(1, 9, 3, 21).astype(dtype)
    lengths = np.array([9, 0, 5], np.uint8)
    found = []
    target.call(
        lambda *given: found.extend(sk.ctc_beam_search(*given, beam=4, best=4)), lay_out(logits, layout), lengths
    )
    for item, length in enumerate(lengths):
        expected = textbook_search(log_softmax(logits[:length, item].astype(float)), 20, 4, 10)
        # 16-bit logits tie, and either text may then have the last place.
        tolerance = RESULT_TOLERANCE[accumulator(dtype)]
        assert list(by_text(found[item]).values()) == pytest.approx(sorted(expected.values())[::-1], tolerance)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("classes", [31, 32, 33, 2100])
def test_every_class_of_a_wide_frame_counts(target, dtype, classes):
    logits = random_logits(classes, 1, 1, classes, scale=1).astype(dtype)
    found = by_text(sk.ctc_beam_search(logits, blank=0, **EVERYTHING)[0])
    expected = {(label,)[: label > 0]: score for label, score in enumerate(log_softmax(logits[0, 0].astype(float)))}
    assert found == pytest.approx(expected, RESULT_TOLERANCE[accumulator(dtype)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_may_need_a_gradient(device, dtype):
    torch = pytest.importorskip("torch")
    logits = torch.tensor(random_logits(2, 2, 30, 6), device=device).to(getattr(torch, dtype)).requires_grad_()
    found = sk.ctc_beam_search(logits.transpose(0, 1), torch.tensor([30, 7], device=device), best=3)
    assert found == sk.ctc_beam_search(logits.detach().float().cpu().numpy().swapaxes(0, 1), [30, 7], best=3)


def test_empty_sizes():
    nothing = [([], [], 0)]
    assert sk.ctc_beam_search(ones(3, 0, 4)) == []
    assert sk.ctc_beam_search(ones(0, 2, 4)) == sk.ctc_beam_search(ones(3, 2, 0)) == [nothing, nothing]
    assert sk.ctc_beam_search(ones(3, 1, 1), best=2) == [nothing]
    assert sk.CtcBeamStream().hypotheses() == []


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("frame", [[0, np.nan, 1], [np.inf, 0, 0], [-np.inf] * 3], ids=str)
def test_a_frame_without_a_softmax_spoils_its_own_item_alone(target, dtype, frame):
    logits = random_logits(3, 5, 3, 3).astype(dtype)
    clean = sk.ctc_beam_search(logits, [5, 5, 2])
    logits[2, 1:] = frame
    first, (spoilt,), last = sk.ctc_beam_search(logits, [5, 5, 2])
    assert [first, last] == clean[::2]
    assert spoilt.labels == spoilt.frames == []
    assert math.isnan(spoilt.score)


def test_scores_that_leave_no_path_give_no_hypothesis():
    assert search_probabilities([[1, 1], [0, 0], [1, 1]], normalize=False) == []


@pytest.mark.usefixtures("restore_threads")
def test_the_threads_and_the_other_items_change_nothing():
    logits, lengths = random_logits(4, 200, 7, 12), [200, 3, 150, 0, 199, 17, 64]
    sk.set_num_threads(3)
    together = sk.ctc_beam_search(logits, lengths, best=3)
    assert together == [sk.ctc_beam_search(logits[:size, [item]], best=3)[0] for item, size in enumerate(lengths)]


def test_a_stream_gives_the_same_however_it_is_cut():
    rng, logits, options = np.random.default_rng(5), random_logits(5, 900, 3, 8, scale=4), {"best": 2, "blank": 0}
    stream, fed = sk.CtcBeamStream(**options), np.zeros(3, int)
    while fed.max() < 800:
        lengths = rng.integers(0, 100, 3) * (rng.random(3) < 0.8)
        stream.feed(np.stack([logits[start : start + 100, item] for item, start in enumerate(fed)], 1), lengths)
        fed += lengths
        assert stream.hypotheses() == sk.ctc_beam_search(logits, fed, **options)


def test_a_refused_chunk_leaves_a_stream_as_it_was():
    logits, stream = random_logits(6, 8, 2, 4), sk.CtcBeamStream(blank=3)
    with pytest.raises(ValueError, match="CtcBeamStream: blank is 3"):
        stream.feed(logits[:, :1, :2])
    stream.feed(logits[:4])
    for chunk, lengths in (logits[:, :1], None), (ones(1, 2, 5), None), (logits, [1, 9]):
        with pytest.raises(ValueError, match=r"the 2 and 4 of the first chunk|input_lengths of item 1 is 9"):
            stream.feed(chunk, lengths)
    stream.feed(logits[4:])
    assert stream.hypotheses() == sk.ctc_beam_search(logits)


def test_threads_take_turns_at_a_stream():
    chunk, stream = random_logits(7, 100, 1, 8), sk.CtcBeamStream()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (stream.feed(chunk), stream.hypotheses()), range(12)))
    assert stream.hypotheses() == sk.ctc_beam_search(np.concatenate([chunk] * 12))


def test_a_long_stream_keeps_little_more_than_its_text():
    rng = np.random.default_rng(8)
    path = rng.integers(0, 8, 60_000)
    logits = rng.standard_normal((len(path), 1, 8), F32) + 9 * np.eye(8, dtype=F32)[path, None]
    stream, before = sk.CtcBeamStream(), usage()[0]
    for chunk in np.split(logits, 60):
        stream.feed(chunk)
    assert usage()[0] - before < 8 << 20  # Every prefix that was ever in the beam would take 20 MiB.
    ((labels, frames, _),) = stream.hypotheses()[0]
    assert frames == starts(path, 7)
    assert labels == path[frames].tolist()


def test_near_ties_long_past_leave_the_beam_free_for_the_present():
    def sure(label):
        return np.eye(4)[label]

    doubtful_word = [[0, 0.51, 0.49, 0], *[sure(3), sure(0)] * 40]
    # The 2 is second best at its first frame, and wins only by the sum of its paths.
    ending = [[0, 0.6, 0.4, 0], [0.1, 0, 0.9, 0], sure(0)]
    ((labels, _, _),) = search_probabilities(doubtful_word * 4 + ending, blank=0, beam=4, hotwords={(3, 1, 2): -1})
    assert labels == [1, *[3] * 40] * 4 + [2]


@cases(
    ({"logits": [[[0.0]]]}, TypeError, "logits is of type list, expected an array"),
    ({"logits": ones(3, 4)}, ValueError, r"logits has shape \(3, 4\), expected rank 3"),
    ({"logits": ones(3, 2, 4, dtype=np.int32)}, TypeError, "logits has type int32"),
    ({"input_lengths": [1]}, ValueError, r"input_lengths has shape \(1,?\)"),
    ({"input_lengths": [1, 4]}, ValueError, "input_lengths of item 1 is 4"),
    ({"input_lengths": ones(2)}, TypeError, "input_lengths has type float32"),
    ({"blank": 4}, ValueError, "blank is 4"),
    ({"beam": 0}, ValueError, "beam is 0, expected 1 or more"),
    ({"beam": 2.5}, TypeError, "beam is of type float"),
    ({"best": -1}, ValueError, "best is -1"),
    ({"prune": -10}, ValueError, "prune is -10, expected 0 or more"),
    ({"prune": math.nan}, ValueError, "prune is nan"),
    ({"margin": -10}, ValueError, "margin is -10"),
    ({"lm": "model.arpa"}, TypeError, "lm is of type str, expected a seqkern.NgramModel"),
    ({"lm_weight": -1}, ValueError, "lm_weight is -1"),
    ({"word_bonus": math.inf}, ValueError, "word_bonus is inf"),
    ({"unknown_penalty": -10}, ValueError, "unknown_penalty is -10"),
    ({"hotwords": [(0, 1)]}, TypeError, "hotwords is of type list, expected a dict"),
    ({"hotwords": {"cat": 1}}, TypeError, "a key of hotwords is of type str, expected a tuple of labels"),
    ({"hotwords": {(): 1}}, ValueError, "entry 0 of hotwords has no labels"),
    ({"hotwords": {(0,): 1, (1, 3): 1}}, ValueError, "entry 1 of hotwords has the label 3, .* other than the blank"),
    ({"hotwords": {(-1,): 1}}, ValueError, "entry 0 of hotwords has the label -1"),
    ({"hotwords": {(0,): math.nan}}, ValueError, "entry 0 of hotwords has the bonus nan"),
)
def test_errors(bad, error, pattern):
    with pytest.raises(error, match=f"^ctc_beam_search: {pattern}"):
        sk.ctc_beam_search(**{"logits": ones(3, 2, 4)} | bad)
