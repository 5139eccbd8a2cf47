"""Edges of the definition, special values, and inputs that have broken other libraries."""

from dataclasses import replace

import numpy as np
import pytest

import seqkern as sk
from support import ctc_reference as reference
from support.accuracy import BF16, F32, F64, assert_all, assert_close, assert_same_bits, lowest
from support.ctc_problem import FORMATS, CtcProblem, every_kernel, random_problem

pytestmark = every_kernel
formats = pytest.mark.parametrize("form", FORMATS)


@formats
def test_an_empty_target_costs_its_blanks(target, form):
    problem = random_problem(9, [3, 0, 2, 0], 5, form=form, infeasible="error")
    blanks = reference.log_softmax(problem.logits.astype(F64))[:, 1::2, -1]
    problem.assert_sums("loss", problem.loss(target)[0][1::2], -blanks.sum(0))
    problem.check(target)


@formats
@pytest.mark.parametrize(("frames", "counts"), [(0, [0, 2]), (4, []), (0, []), (4, [0, 0])], ids=str)
def test_sizes_may_be_zero(target, form, frames, counts):
    random_problem(frames, counts, 3, form=form).check(target)


def test_sparse_labels_may_be_empty_lists(target):
    problem, labels = random_problem(9, [0, 0], 5), sk.SparseLabels([], [])
    problem.assert_sums("loss", target.ctc_loss(problem.logits, labels), problem.expected_loss[0])
    problem.assert_sums("score", target.ctc_align(problem.logits, labels)[1], problem.expected_alignment[1])


def test_logits_without_classes_give_empty_results(target):
    logits = np.zeros((3, 2, 0), F32)
    loss, grad = target.ctc_loss(logits, [[], []], return_grad=True)
    assert (loss.tolist(), grad.shape) == ([0, 0], logits.shape)
    for classes, zeros in (target.ctc_align(logits, [[], []]), target.ctc_greedy_decode(logits)):
        assert (classes.tolist(), zeros.tolist()) == ([[-1] * 3] * 2, [0, 0])


def test_the_blank_may_be_the_only_class(target):
    CtcProblem(np.full((5, 2, 1), 3, F32), [[], []]).check(target)


@pytest.mark.parametrize(("infeasible", "expected"), [("zero", 0), ("inf", np.inf)])
def test_no_frames_fit_no_labels_and_nothing_else(target, infeasible, expected):
    loss, grad = random_problem(4, [0, 2], 5, input_lengths=[0, 0], infeasible=infeasible).loss(target)
    assert loss.tolist() == [0, expected]
    assert not grad.any()


def test_equal_neighbours_need_a_blank_only_when_merging(target):
    problem = replace(random_problem(3, [3], 4), labels=[[0, 1, 1]])
    assert problem.loss(target)[0] == np.inf
    assert problem.align(target)[0].tolist() == [[-1, -1, -1]]
    unmerged = replace(problem, merge_repeated=False, infeasible="error")
    unmerged.assert_sums("loss", unmerged.loss(target)[0], -reference.score_of(problem.logits[:, 0], [0, 1, 1]))


@formats
def test_collapsing_treats_each_item_as_if_alone(target, form):
    # The last has more labels than frames until they are collapsed.
    labels = [[0, 0, 1], [1, 1, 1, 2], [2], [2, 2, 0, 0], [1] * 40 + [0] * 40]
    problem = replace(random_problem(7, [0] * 5, 4), labels=labels, collapse_repeated=True, form=form)
    replace(problem, infeasible="error").check_loss(target)


@formats
def test_an_item_may_have_far_more_labels_than_frames(target, form):
    random_problem(6, [2, 300, 3], 9, form=form).check(target)


@pytest.mark.parametrize("offset", [-1000, 2**20])
def test_an_offset_of_all_logits_changes_nothing(target, offset):
    problem = random_problem(30, [8, 3], 11)
    problem.logits = (problem.logits * 8).round() / 8
    shifted = replace(problem, logits=problem.logits + F32.type(offset))
    loss, grad = shifted.loss(target)
    problem.assert_sums("loss", loss, problem.expected_loss[0])
    assert_close("grad", grad, problem.expected_loss[1], 1e-5)
    problem.assert_sums("score", shifted.align(target)[1], problem.expected_alignment[1])


@pytest.mark.parametrize("hidden", [-np.inf, lowest(F32), -1e30, -1e9])
def test_masked_classes_are_avoided(target, hidden):
    problem = random_problem(60, [9, 12], 7)
    problem.logits[np.random.default_rng(1).random(problem.logits.shape) < 0.1] = hidden
    assert (problem.expected_loss[0] < 1000).all()
    problem.check(target)


@pytest.mark.parametrize(("kind", "hidden"), [(F32, -1e30), (F32, lowest(F32)), (F64, lowest(F64))], ids=str)
def test_a_wholly_masked_frame_counts_as_uniform(target, kind, hidden):
    if kind not in target.dtypes:
        pytest.skip(f"{target.name} has no {kind}")
    problem = random_problem(60, [9, 12], 7, kind)
    problem.logits[[1, 20, 41]] = 0
    expected_loss, expected_score = problem.expected_loss[0], problem.expected_alignment[1]
    problem.logits[[1, 20, 41]] = hidden
    problem.assert_sums("loss", problem.loss(target)[0], expected_loss)
    problem.assert_sums("score", problem.align(target)[1], expected_score)


@pytest.mark.parametrize("infeasible", ["error", "zero", "inf"])
def test_an_item_whose_paths_all_have_probability_zero_has_no_gradient(target, infeasible):
    problem = replace(random_problem(200, [0] * 3, 4), labels=[[0, 1] * 30, [1, 2], []], infeasible=infeasible)
    problem.logits[:, 0, 1] = problem.logits[7, 2, 3] = -np.inf
    loss, grad = problem.loss(target)
    assert loss[::2].tolist() == [0 if infeasible == "zero" else np.inf] * 2
    assert not grad[:, ::2].any()
    problem.check(target)


@pytest.mark.parametrize(("where", "value"), [(0, np.nan), (36, np.nan), (5, np.inf), (slice(None), -np.inf)], ids=str)
def test_a_frame_without_a_softmax_spoils_only_its_item(target, where, value):
    problem = random_problem(20, [4, 4, 4], 37, input_lengths=[20, 15, 20], infeasible="zero")
    clean = *problem.loss(target), *problem.align(target)
    problem.logits[9, 1, where] = value
    loss, grad, path, score = *problem.loss(target), *problem.align(target)
    assert np.isnan([loss[1], score[1]]).all()
    assert_all("NaN gradient", np.isnan(grad[:15, 1]))
    assert_all("unused frames", grad[15:, 1] == 0)
    assert_all("no path", path[1] == -1)
    for found, expected in zip((loss, grad, path, score), clean, strict=True):
        assert_same_bits("the other items", *(np.take(x, [0, 2], int(x.ndim == 3)) for x in (found, expected)))
    problem.check_decoding(target)


def test_scores_that_are_taken_as_they_are_need_no_softmax(target):
    problem = random_problem(20, [4, 4, 4], 37, normalize=False)
    problem.logits[9, 1] = -np.inf
    assert np.isinf(problem.expected_loss[0]).tolist() == [False, True, False]
    problem.check(target)
    problem.logits[9, 1, 3], problem.logits[0, 2, 5] = np.nan, np.inf
    for result in (*problem.loss(target), *problem.align(target, return_frame_scores=True)[1:]):
        assert np.isnan(result[:, 1:] if result.ndim == 3 else result[1:]).all()


def test_label_priors_can_make_the_loss_negative(target):
    scores = np.log(np.full((2, 1, 2), 0.5) / [0.8, 0.2]).astype(F32)
    loss, grad = target.ctc_loss(scores, [[1]], blank=0, normalize=False, return_grad=True)
    np.testing.assert_allclose(loss, -np.log(2.5 * 2.5 + 2 * 2.5 * 0.625), 1e-6)
    np.testing.assert_allclose(grad[:, 0], [[-1 / 6, -5 / 6]] * 2, 1e-5)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("blank", [0, -3, -1])
@pytest.mark.parametrize("classes", [3, 37, 5003])
def test_a_confident_loss_keeps_its_relative_accuracy(target, classes, blank):
    problem = random_problem(5, [0], classes, blank=blank)
    problem.logits[..., blank] = 20
    others = np.delete(problem.logits, blank, 2).astype(float) - 20
    np.testing.assert_allclose(problem.loss(target)[0], np.log1p(np.exp(others).sum(2)).sum(0), rtol=1e-5)


def test_a_confident_16_bit_gradient_is_rounded_only_once(target):
    path = [0, 0, 3, 1, 3, 3, 2, 2] * 3
    problem = CtcProblem((8 * np.eye(4)[path][:, None]).astype(BF16), [reference.emitted(path, 3)])
    assert abs(problem.expected_loss[1]).max() < 2e-3
    problem.check_loss(target)


def test_tied_paths_reach_each_state_as_early_as_they_can(target):
    problem = CtcProblem(np.full((7, 2, 3), 0.3, F32), [[0, 1], [1, 1]])
    assert problem.align(target)[0].tolist() == [[0, 1, 2, 2, 2, 2, 2], [1, 2, 1, 2, 2, 2, 2]]
    problem.check(target)


@pytest.mark.parametrize("classes", [3, 8, 33, 700])
def test_decoding_takes_the_first_of_equal_classes(target, dtype, classes):
    logits = np.random.default_rng(0).integers(-2, 1, (70, 2, classes)).astype(dtype)
    for frame in range(70):
        logits[frame, 1, : frame * classes // 70] = -np.inf
    CtcProblem(logits, [[], []], merge_repeated=False).check_decoding(target)


@pytest.mark.parametrize(
    ("labels", "label_lengths"),
    [
        ([[0, 1, -1], [2, 2, 0]], None),
        ([[0, 1], [2, 2, 0, 1]], [2, 3]),
        ([0, 1, 2, 2, 0], (2, 3)),
        ((range(2), np.array([2, 2, 0], np.uint8)), None),
    ],
    ids=["negative", "rows_with_lengths", "concatenated", "other_rows"],
)
def test_lists_serve_for_every_format(target, labels, label_lengths):
    problem = replace(random_problem(8, [0, 0], 4), labels=[[0, 1], [2, 2, 0]])
    loss = target.ctc_loss(problem.logits, labels, None, label_lengths)
    problem.assert_sums("loss", loss, problem.expected_loss[0])


def test_labels_lengths_and_logits_may_be_strided_or_broadcast(target):
    logits = np.broadcast_to(random_problem(9, [0], 5).logits, (9, 3, 5))
    problem = CtcProblem(logits, [[0, 2], [1, 3], [3, 3]], [9, 4, 6])
    labels, lengths = np.array(problem.labels, np.int8, order="F"), np.array([9, 0, 4, 0, 6], np.uint8)[::2]
    loss, grad = target.ctc_loss(logits, labels, lengths, np.broadcast_to(np.array(2), 3), return_grad=True)
    problem.assert_sums("loss", loss, problem.expected_loss[0])
    assert_close("grad", grad, problem.expected_loss[1], 1e-4)
