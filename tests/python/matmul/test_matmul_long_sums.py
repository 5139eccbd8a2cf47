"""Sums that would wrap around in int32 or drift in f32. Equal terms are the worst, as their roundings agree."""

import numpy as np
import pytest

from support.accuracy import (
    BF16,
    F16,
    F32,
    F64,
    GRADIENT_TOLERANCE,
    I8,
    I32,
    RESULT_TOLERANCE,
    U8,
    assert_all,
    assert_close,
    normal,
)
from support.matmul_problem import QUANTISED_RESULTS, Problem
from support.targets import BEST_CPU

heavy = pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")


def repeated(value, shape, dtype):
    """Equal rows, so that only one takes memory."""
    return np.broadcast_to(np.full(shape[-1], value, dtype), shape)


@pytest.mark.parametrize("trans_y", [False, True])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("left", "depth"), [(np.uint8(255), 70_000), (np.int8(-128), 140_000)], ids=str)
def test_integer_sums_pass_the_range_of_int32(target, left, depth, rows, trans_y):
    x, y = np.full((rows, depth), left), np.full((32, depth) if trans_y else (depth, 32), -128, I8)
    assert_all("exact", target.matmul(x, y, trans_y=trans_y) == np.float32(int(left) * -128 * depth))


@pytest.mark.parametrize("result", QUANTISED_RESULTS, ids=str)
@pytest.mark.parametrize("y_shape", [(200_001,), (2, 200_001, 5)], ids=str)
def test_long_integer_sums_take_scales_and_every_type(target, result, y_shape):
    rng = np.random.default_rng(0)
    x, y = rng.integers(150, 256, (2, 5, 200_001), U8), rng.integers(60, 128, y_shape, I8)
    if result == I32:
        wrapped = (x.astype(F64) @ y).astype(np.int64).astype(I32)
        assert_all("wrapped", target.matmul(x, y, dtype=I32) == wrapped)
    else:
        Problem(x, y, scale=np.array([1, -2, 3, 5, 9], F32) * 1e-8, dtype=result, out_layout="padded").check(target)


@pytest.mark.parametrize("result", [F32, I32], ids=str)
def test_integer_sums_that_cancel_stay_exact(target, result):
    x, y = np.full((5, 400_001), 255, U8), np.repeat(np.array([127, 1, -127], I8), [200_000, 1, 200_000])
    assert_all("exact", target.matmul(x, y, dtype=result) == 255)


@heavy
def test_a_million_equal_terms_in_a_tile(target):
    x = repeated(0.1, (32, 10**6), F32)
    expected = np.full((32, 32), 10**6 * float(x[0, 0]) ** 2)
    assert_close("out", target.matmul(x, x, trans_y=True), expected, RESULT_TOLERANCE[F32])


@pytest.mark.parametrize(
    ("operands", "result"), [(F64, F64), (F32, F32), (F16, F16), (F16, F32), (BF16, BF16), (BF16, F32)], ids=str
)
@pytest.mark.parametrize("sizes", [(1, 3_000_001, 1), (1, 1_000_003, 32), (8, 600_000, 16)], ids=str)
def test_equal_terms(target, sizes, operands, result):
    if operands not in target.dtypes:
        pytest.skip("a type of the CPU")
    rows, depth, columns = sizes
    x, y = repeated(0.7, (rows, depth), operands), repeated(0.3, (depth, columns), operands)
    expected = np.full((rows, columns), float(x[0, 0]) * float(y[0, 0]) * depth / 64)
    assert_close("out", target.matmul(x, y, scale=1 / 64, dtype=result), expected, RESULT_TOLERANCE[result])


def test_equal_terms_in_too_many_results_to_split_the_sum(target):
    x, y = repeated(0.7, (40, 1, 60_000), F32), repeated(0.3, (40, 60_000, 32), F32)
    x = x * np.arange(1, 41, dtype=F32)[:, None, None]
    expected = x[..., :32].astype(F64) * float(y[0, 0, 0]) * 60_000
    assert_close("out", target.matmul(x, y) / expected.astype(F32), np.ones(expected.shape), RESULT_TOLERANCE[F32])


@pytest.mark.targets(BEST_CPU, "opencl")
@pytest.mark.parametrize(
    "sizes", [(256, 16_384, 256), (256, 513, 256), (1, 16_384, 20_000), (3, 16_000, 20_000)], ids=str
)
def test_equal_terms_of_a_sum_that_is_not_cut(target, sizes):
    rows, depth, columns = sizes
    x, y = repeated(0.7, (rows, depth), F32), repeated(0.9, (depth, columns), F32)
    expected = np.full((rows, columns), float(x[0, 0]) * float(y[0, 0]) * depth)
    assert_close("out", target.matmul(x, y), expected, RESULT_TOLERANCE[F32])


@pytest.mark.targets("cuda")
@pytest.mark.parametrize("depth", [8192, 16_384])
@pytest.mark.parametrize("operands", [F32, F16, BF16], ids=str)
def test_the_longest_sums_that_cuda_takes_in_one_run_or_two(target, operands, depth):
    """There are too many results to split them further."""
    rng = np.random.default_rng(0)
    x, y = (normal(rng, (8, depth), operands) for _ in range(2))
    found = target.matmul(np.tile(x, (256, 1)), np.tile(y, (256, 1)), trans_y=True, dtype=F32)
    assert_close("out", found[:8, :8], x.astype(F64) @ y.astype(F64).T, RESULT_TOLERANCE[F32])


@pytest.mark.parametrize("rows", [1, 3])
def test_equal_terms_in_the_gradient_of_a_broadcast_operand(target, rows):
    items = 300_001
    x, dout = np.full((items, 2, rows, 4), 0.7, F32), np.full((items, 2, rows, 5), 0.3, F32)
    dy = target.matmul_backward(dout, x, np.ones((2, 4, 5), F32), wanted=["y"]).y
    expected = np.full((2, 4, 5), items * rows * float(x.flat[0]) * float(dout.flat[0]))
    assert_close("dy", dy, expected, GRADIENT_TOLERANCE[F32])


# The long sum is that of the result, of dx with its scales, and of dy over axes that do not merge.
LONG = {
    "forward": ((2, 1, 3, 70_001), (3, 70_001, 5)),
    "dx": ((2, 3), (3, 530_001)),
    "dx_over_batches": ((2, 3), (9, 3, 60_001)),
    "dy": ((301, 2, 601, 3, 2), (2, 1, 2, 3)),
    "six_batch_axes": ((2, 1, 2, 1, 2, 1, 1, 70_001), (1, 2, 1, 2, 1, 2, 70_001, 2)),
}


@heavy
@pytest.mark.parametrize("operands", [F32, F16], ids=str)
@pytest.mark.parametrize("name", LONG)
def test_long_sums_of_random_terms(target, name, operands):
    x, y = LONG[name]
    Problem.of(x, y, operands, scale=np.linspace(-2, 2, y[-1]), out_layout="reversed").check(target)


@pytest.mark.parametrize("depth", [30, 70_000])
def test_nan_and_infinity_survive_the_adding_of_parts(target, depth):
    x = np.ones((4, depth), F32)
    x[0, 0], x[1, -1], x[2, [0, -1]] = np.inf, np.nan, (np.inf, -np.inf)
    np.testing.assert_array_equal(target.matmul(x, np.ones(depth, F32)), [np.inf, np.nan, np.nan, depth])
