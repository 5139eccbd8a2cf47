"""Agreement with what does not share our recursion: all paths one by one, PyTorch, and TensorFlow's results."""

import itertools

import numpy as np
import pytest

from support import ctc_reference as reference
from support.accuracy import F32, F64, GRADIENT_TOLERANCE, assert_close
from support.ctc_problem import CtcProblem, random_problem
from support.targets import one_of_each_backend
from support.vectors import read_vectors

pytestmark = one_of_each_backend


@pytest.mark.parametrize("collapse", [False, True])
@pytest.mark.parametrize("merge", [False, True])
def test_all_short_transcripts_match_an_enumeration_of_paths(target, collapse, merge):
    labels = [list(row) for count in range(5) for row in itertools.product((0, 2), repeat=count)]
    logits = np.random.default_rng(0).standard_normal((5, len(labels), 3)).astype(target.dtypes[0])
    problem = CtcProblem(logits, labels, blank=1, collapse_repeated=collapse, merge_repeated=merge)
    results = [
        reference.by_enumeration(own, reference.collapsed(row) if collapse else row, blank, merge)
        for own, row, blank in problem.items()
    ]
    losses, grads, scores = map(np.array, zip(*results, strict=True))
    loss, grad = problem.loss(target)
    problem.assert_sums("loss", loss, losses)
    assert_close("grad", grad, grads.swapaxes(0, 1), GRADIENT_TOLERANCE[logits.dtype])
    problem.check_loss(target)  # And so the reference agrees with the enumeration too.
    if merge and not collapse:
        problem.assert_sums("score", problem.align(target)[1], scores)


def test_matches_pytorch_in_float64(target, dtype):
    torch = pytest.importorskip("torch")
    counts, lengths = [20, 0, 33, 1], [80, 17, 60, 1]
    problem = random_problem(80, counts, 29, dtype, input_lengths=lengths, blank=0)
    logits = torch.tensor(problem.logits.astype(F64), requires_grad=True)
    labels = torch.tensor([label for row in problem.labels for label in row])
    expected = torch.nn.functional.ctc_loss(logits.log_softmax(2), labels, lengths, counts, reduction="none")
    expected.sum().backward()
    loss, grad = problem.loss(target)
    problem.assert_sums("loss", loss, expected.detach().numpy())
    assert_close("grad", grad, logits.grad.numpy(), GRADIENT_TOLERANCE[dtype])


def test_matches_the_basic_case_of_tensorflow(target):
    case = read_vectors("ctc_tensorflow_basic")
    logits = np.concatenate([np.log(case["probabilities"]), np.full((2, 2, 6), np.nan)]).astype(F32)
    loss, grad = CtcProblem(logits, case["labels"], case["sequence_length"], case["blank"], form="sparse").loss(target)
    np.testing.assert_allclose(loss, case["loss"], 0, case["suggested_atol"])
    np.testing.assert_allclose(grad, np.concatenate([case["gradient"], np.zeros((2, 2, 6))]), 0, case["suggested_atol"])


@pytest.mark.parametrize("index", range(4))
def test_matches_tensorflow_under_its_flags(target, index):
    data = read_vectors("ctc_tensorflow_flags")
    case, blank = data["cases"][index], data["blank"]
    labels = [[label for label in row if label != blank] for row in data["labels"]]  # Its end marker.
    flags = case["preprocess_collapse_repeated"], case["ctc_merge_repeated"]
    loss, grad = CtcProblem(np.array(data["logits"], F32), labels, data["sequence_length"], blank, *flags).loss(target)
    expected = np.array(case["loss"], float)
    np.testing.assert_allclose(loss, expected, 0, data["suggested_atol"])
    np.testing.assert_allclose(grad, case["gradient"] * np.isfinite(expected)[:, None], 0, data["suggested_atol"])
