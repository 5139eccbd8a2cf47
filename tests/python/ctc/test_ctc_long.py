"""Accuracy, repeatable bits and memory where items are long."""

from functools import lru_cache

import numpy as np
import pytest

import seqkern as sk
from support import ctc_reference as reference
from support.accuracy import BF16, F32, F64, assert_all, assert_same_results
from support.ctc_problem import CtcProblem, every_kernel, random_labels, random_problem
from support.execution import assert_same_on_any_threads
from support.targets import BEST_CPU, one_of_each_backend


def spoken(frames, count, classes, seed=0):
    """Labels, and a path that emits them at uneven times. The blank is 0."""
    rng = np.random.default_rng(seed)
    labels, path = random_labels(rng, count, classes, 0), np.zeros(frames, np.int32)
    path[2 * np.sort(rng.choice(frames // 2, count, replace=False))] = labels
    return labels, path


@lru_cache(maxsize=1)
def long_problem(kind, size):
    rng = np.random.default_rng(size)
    labels, path = spoken(3000, 900, 32)
    logits = {
        "normal": lambda: size * rng.standard_normal((3000, 32)),
        "uniform": lambda: rng.uniform(-size, size, (3000, 32)),
        "confident": lambda: size * np.eye(32)[path],
    }[kind]()
    return CtcProblem(logits[:, None].astype(F32), [labels], blank=0)


@every_kernel
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("normal", 1),
        ("normal", 10),
        ("uniform", 100),
        ("uniform", 10**4),
        ("uniform", 10**5),
        ("normal", 10**6),
        ("confident", 18),
    ],
)
def test_accuracy_holds_for_3000_frames(target, kind, size):
    problem = long_problem(kind, size)
    (loss, grad), (expected_loss, expected_grad) = problem.loss(target), problem.expected_loss
    assert abs(loss - expected_loss) <= max(1e-5 * expected_loss, 1e-4)
    assert abs(grad - expected_grad).max() <= 1e-4


@lru_cache(maxsize=1)
def wide_problem(frames, counts):
    return random_problem(frames, counts, 300, input_lengths=[frames - 9 * item for item in range(len(counts))])


@every_kernel
@pytest.mark.parametrize(
    ("frames", "counts"), [(300, (255, 256, 257, 31, 32, 33)), (1100, (1023, 1024)), (2200, (2100,))], ids=str
)
def test_labels_may_fill_a_tile_or_pass_it(target, frames, counts):
    wide_problem(frames, counts).check(target)


def all_results(problem, target):
    return dict(zip(("loss", "grad", "path", "score"), (*problem.loss(target), *problem.align(target)), strict=True))


@every_kernel
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_run_gives_the_same_bits_whatever_the_workspace_held(target, dtype):
    problem, poison = (random_problem(400, [150, 300, 20], 6, dtype) for _ in range(2))
    poison.logits[:] = np.nan
    first = all_results(problem, target)
    all_results(poison, target)
    assert_same_results(all_results(problem, target), first)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("counts", [[600], [700, 0, 1000, 270]], ids=str)
def test_any_number_of_threads_gives_the_same_bits(target, counts):
    problem = random_problem(900, counts, 40, input_lengths=[890 - 50 * item for item in range(len(counts))])
    assert_same_on_any_threads(lambda: all_results(problem, target))


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("counts", [[30], [30, 0, 11, 20]], ids=str)
def test_a_gradient_too_large_for_the_cache(target, counts):
    problem = random_problem(880 // len(counts), counts, 5003)
    problem.check_loss(target)
    assert_same_on_any_threads(lambda: dict(zip(("loss", "grad"), problem.loss(target), strict=True)), counts=[3])


@one_of_each_backend
def test_sparse_labels_are_sorted_for_more_items_than_a_group_has_threads(target):
    problem = random_problem(4, [1, 3, 0], 9)
    tiled = CtcProblem(np.tile(problem.logits, (1, 400, 1)), problem.labels * 400, form="shuffled")
    problem.assert_sums("loss", target.ctc_loss(**tiled.arguments()), np.tile(problem.expected_loss[0], 400))


@one_of_each_backend
def test_a_large_batch_has_each_item_in_its_place(target):
    problem = random_problem(3, [1, 2, 0], 4)
    tiled = CtcProblem(np.tile(problem.logits, (1, 23_000, 1)), problem.labels * 23_000, form="concatenated")
    arguments = tiled.arguments()
    problem.assert_sums("loss", target.ctc_loss(**arguments), np.tile(problem.expected_loss[0], 23_000))
    assert_all("path", target.ctc_align(**arguments)[0] == np.tile(problem.expected_alignment[0], (23_000, 1)))


@one_of_each_backend
def test_aligns_more_than_2_to_the_31_cells_in_little_memory(target):
    frames, count = 66_000, 16_400
    labels, path = spoken(frames, count, 8)
    logits = (np.random.default_rng(1).random((frames, 8)) + 2 * np.eye(8)[path]).astype(F32)

    def work():
        return target.ctc_align(logits[:, None], [labels], blank=0)

    (found, score), peak = target.peak_memory(work) if hasattr(target, "peak_memory") else (work(), 0)
    assert_all("path", found[0] == path)
    np.testing.assert_allclose(score, reference.score_of(logits.astype(F64), path), 1e-5)
    assert peak < 2**28


@pytest.mark.targets(BEST_CPU, "cuda-hopper", "opencl-full")
def test_frames_may_lie_more_than_2_to_the_31_elements_apart(target):
    problem = random_problem(3, [2], 5, BF16)
    spread = target.zeros((3, 1, 2**30 + 8), BF16)[..., :5]  # Its other pages are never touched.
    spread[...] = target.put(problem.logits)
    problem.assert_sums("loss", target.run(sk.ctc_loss, spread, problem.labels), problem.expected_loss[0])
    assert_all("path", target.run(sk.ctc_align, spread, problem.labels)[0] == problem.expected_alignment[0])
