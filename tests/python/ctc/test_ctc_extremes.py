"""Logits far from unit-normal: large means, saturated frames, huge values, and masks that no path can avoid."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import pytest

from support.accuracy import BF16, F16, F32, F64, GRADIENT_TOLERANCE, lowest
from support.ctc_problem import CtcProblem, every_kernel, random_labels, random_problem
from support.execution import assert_same_on_any_threads
from support.targets import one_of_each_backend

pytestmark = every_kernel
either_way = pytest.mark.parametrize("normalize", [True, False])


def check(problem, target):
    """The reference's own sums round at these sizes, so that it cannot judge float64 to its usual bound."""
    if problem.logits.dtype not in target.dtypes:
        pytest.skip(f"{target.name} has no {problem.logits.dtype}")
    problem.check(target, max(GRADIENT_TOLERANCE[problem.logits.dtype], 1e-7))


def masked(problem, where, mask):
    problem.logits[where] = mask
    return replace(problem, mask=float(problem.logits.dtype.type(mask)))


@either_way
@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        *((F32, mask) for mask in (-3e4, -1e6, -1e8, -1e9, -1e30, lowest(F32))),
        *((F64, mask) for mask in (-1e9, -1e17, -1e30, lowest(F64))),
        *((BF16, mask) for mask in (-1e9, lowest(BF16))),
        (F16, lowest(F16)),
    ],
    ids=str,
)
def test_a_needed_class_may_be_masked(target, kind, mask, normalize):
    # The masked class is needed once, never, three times and twice in a row.
    labels = [[0, 1, 2, 2, 3], [0, 2], [1, 0, 1, 3, 1, 2], [3, 1, 1]]
    problem = random_problem(37, [0] * 4, 6, kind, input_lengths=[37, 20, 32, 31], infeasible="zero")
    problem = masked(replace(problem, labels=labels, normalize=normalize), np.s_[..., 1], mask)
    assert problem.expected_loss[0][0] > -0.99 * problem.mask
    check(problem, target)


@pytest.mark.parametrize("mask", [-1e9, -1e30], ids=str)
def test_a_mask_may_cover_all_classes_that_an_item_uses(target, mask):
    problem = replace(random_problem(12, [0, 0], 5), labels=[[0, 1], [0, 2]], infeasible="zero")
    check(masked(problem, np.s_[1:3, :, [0, 1, 4]], mask), target)


def test_masks_of_very_different_sizes_each_count(target):
    """The higher mask lies on the frame where the lower one would best be met."""
    logits = np.zeros((3, 1, 3), F32)
    logits[:, 0, 0], logits[1, 0, 1], logits[2, 0, 1:] = lowest(F32), -1e9, [0, np.log(3)]
    loss, grad = target.ctc_loss(logits, [[1, 0]], normalize=False, return_grad=True)
    assert loss == -lowest(F32)
    np.testing.assert_allclose(-grad[:, 0], [[0, 1, 0], [0.75, 0, 0.25], [0.25, 0, 0.75]], atol=1e-6)
    assert target.ctc_align(logits, [[1, 0]])[0].tolist() == [[1, 0, 2]]


@lru_cache(maxsize=1)
def many_labels():
    return masked(random_problem(330, [270], 40), np.s_[..., :3], -1e30)


@one_of_each_backend
def test_a_masked_item_may_have_more_labels_than_a_group_has_threads(target):
    check(many_labels(), target)


@pytest.mark.targets("cpu")
def test_masked_items_give_the_same_bits_on_any_threads(target):
    problem = masked(random_problem(90, [30, 20], 4), np.s_[..., 0], -1e9)
    assert_same_on_any_threads(lambda: dict(enumerate((*problem.loss(target), *problem.align(target)))))


@lru_cache(maxsize=1)
def very_long():
    rng = np.random.default_rng(0)
    logits = rng.choice(F32.type([-1e4, -9999]), (30_000, 1, 8))
    logits[:, 0, :2] = rng.choice(F32.type([[-1e4, 1e4], [1e4, 1e4]]), 30_000, p=[0.99, 0.01])
    return CtcProblem(logits, [[2, 0, 3, 3, 0, 4]], infeasible="zero")


@one_of_each_backend
def test_30000_frames_of_logits_up_to_1e4(target):
    assert very_long().expected_loss[0] > 5.6e8
    check(very_long(), target)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("harshness", ["mean", "saturated", "huge", "masks"])
def test_harsh_logits_match_the_reference(target, harshness, seed):
    rng = np.random.default_rng([seed, len(harshness)])
    kind = (F32, BF16, F32, F64)[seed % 4] if F64 in target.dtypes else (F32, BF16)[seed % 2]
    frames, classes = int(rng.integers(1, 70)), int(rng.choice([2, 5, 30, 300]))
    lengths = [frames, *rng.integers(0, frames + 1, 2).tolist()]
    logits = rng.standard_normal((frames, 3, classes))
    if harshness == "mean":
        logits += rng.choice([-1e6, -300, 50, 1e4, 1e6], (frames, 3, 1)) / (100 if kind == BF16 else 1)
    elif harshness == "saturated":
        logits += rng.choice([30, 100, 1000]) * np.eye(classes)[rng.integers(classes, size=(frames, 3))]
    elif harshness == "huge":
        logits *= rng.choice([1e3, 1e5, 1e6, 1e8])
    for item, length in enumerate(lengths):
        logits[length:, item] = np.nan
    labels = [random_labels(rng, rng.integers(0, length // 2 + 2), classes) for length in lengths]
    options = {"merge_repeated": seed % 5 != 0, "normalize": seed % 3 != 0}
    problem = CtcProblem(logits.astype(kind), labels, lengths, **options)
    if harshness == "masks":
        problem = masked(problem, rng.random(logits.shape) < 0.4, rng.choice([-1e6, -1e9, -1e30, lowest(kind)]))
    check(problem, target)
