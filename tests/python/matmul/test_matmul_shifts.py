"""The bias, zero points and uint8 operands, where they meet rounding, long sums and pieces."""

import numpy as np
import pytest

from support.accuracy import BF16, F32, I8, I32, U8, normal, random_operand
from support.matmul_problem import Problem
from support.targets import one_of_each_backend

PAIRS = [(I8, I8), (I8, U8), (U8, I8), (U8, U8)]


def test_the_bias_is_added_before_rounding(target):
    x, y = np.array([[256, 1]] * 3, BF16), np.ones((2, 40), BF16)  # 257 is no bf16.
    assert (target.matmul(x, y, bias=np.full(40, -256, BF16)) == 1).all()


@pytest.mark.parametrize(("dtype", "zero_point"), [(U8, 3), (I8, -5)])
def test_the_results_zero_point_comes_after_rounding_and_before_saturation(target, dtype, zero_point):
    y, limits = np.arange(-128, 128).astype(I8)[None], np.iinfo(dtype)
    for scale in (0.5, 1.5, 1e30):
        found = target.matmul(np.ones((1, 1), I8), y, scale=scale, out_zero_point=zero_point, dtype=dtype)
        assert np.array_equal(found, (np.rint(y * scale) + zero_point).clip(limits.min, limits.max))


@pytest.mark.parametrize("types", PAIRS, ids=str)
@pytest.mark.parametrize("shape", [(1, 300, 70), (9, 130, 1100), (70, 130, 90)], ids=str)
def test_every_pair_of_bytes_is_exact(target, types, shape):
    rows, depth, columns = shape
    for trans_y in (False, True):
        y_shape = (columns, depth) if trans_y else (depth, columns)
        problem = Problem.of((rows, depth), y_shape, *types, trans_y=trans_y, dtype=I32)
        problem.check(target)
        problem.x_zero_point, problem.y_zero_point = 77, random_operand(np.random.default_rng(0), columns, types[1])
        problem.check(target)


@one_of_each_backend
@pytest.mark.parametrize("types", PAIRS, ids=str)
@pytest.mark.parametrize("depth", [2**15, 2**15 + 1, 100_000])
def test_the_largest_differences_do_not_wrap(target, types, depth):
    x_limits, y_limits = map(np.iinfo, types)
    x, y = np.full((2, depth), x_limits.max, types[0]), np.full((depth, 3), y_limits.max, types[1])
    found = target.matmul(x, y, x_zero_point=x_limits.min, y_zero_point=y_limits.min)
    assert (found == np.float32(255 * 255 * depth)).all()


@one_of_each_backend
@pytest.mark.parametrize(("x_shape", "y_shape"), [((700, 3), (3, 3100)), ((2, 3, 70_001), (2, 70_001, 5))], ids=str)
def test_vectors_follow_the_pieces(target, x_shape, y_shape):
    if target.backend == "opencl" and y_shape[-1] > 1000:
        pytest.skip("too slow where a CPU stands in for the device")
    rng, columns = np.random.default_rng(0), y_shape[-1]
    bias, zero_points = normal(rng, (columns,), F32), random_operand(rng, columns, U8)
    Problem.of(x_shape, y_shape, U8, U8, scale=1e-4, bias=bias, x_zero_point=9, y_zero_point=zero_points).check(target)
    Problem.of(x_shape, y_shape, F32, bias=bias).check(target)


@one_of_each_backend
def test_a_tiny_scale_with_zero_points(target):
    x, y = np.full((2, 1000), 255, U8), np.full((1000, 3), 128, U8)
    found = target.matmul(x, y, scale=1e-44, x_zero_point=128, y_zero_point=1)
    np.testing.assert_allclose(found, 127 * 127 * 1000 * 1e-44, rtol=1e-6)
