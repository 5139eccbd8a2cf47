"""Few rows times weights as a linear layer keeps them, for which the CPU has a kernel of its own."""

import numpy as np
import pytest

from support.accuracy import F32, FLOATS, normal
from support.execution import assert_same_on_any_threads
from support.layouts import LAYOUTS, lay_out
from support.matmul_problem import Problem

pytestmark = pytest.mark.targets("cpu")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_count_of_rows_in_a_group(target, dtype):
    for rows in [*range(1, 19), 33, 47]:
        Problem.of((rows, 104), (259, 104), dtype, trans_y=True).check(target)


@pytest.mark.parametrize("seed", range(12))
def test_depths_layouts_and_batches(target, seed):
    rng = np.random.default_rng(seed)
    dtype = FLOATS[seed % len(FLOATS)]
    rows, depth, columns = int(rng.integers(2, 24)), int(rng.integers(96, 2500)), int(rng.integers(256, 900))
    x_batch, y_batch = [((), ()), ((2,), (2,)), ((2, 1), (2,))][seed % 3]
    scale, bias = rng.uniform(0.5, 2, columns).astype(F32), normal(rng, (columns,), F32)
    problem = Problem.of(
        (*x_batch, rows, depth), (*y_batch, columns, depth), dtype, trans_y=True, scale=scale, bias=bias
    )
    problem.x = lay_out(problem.x, rng.choice(list(LAYOUTS)))
    problem.check(target)


def test_the_most_rows(target):
    Problem.of((190, 1100), (600, 1100), F32, trans_y=True).check(target)


def test_any_number_of_threads_gives_the_same_bits(target):
    problem = Problem.of((21, 2100), (1000, 2100), F32, trans_y=True)
    assert_same_on_any_threads(lambda: {"out": problem.forward(target)}, (2, 7))


def test_a_nan_reaches_only_its_row_or_column(target):
    x, y = np.ones((7, 70), F32), np.ones((301, 70), F32)
    x[6, 69] = y[300, 0] = np.nan
    np.testing.assert_array_equal(target.matmul(x, y.T), x @ y.T)
