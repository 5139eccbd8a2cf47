"""Shapes and values that are known to go wrong, and problems that are larger than any block."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    RESULT_TOLERANCE,
    U8,
    assert_all,
    assert_close,
    normal,
    random_operand,
)
from support.layouts import blank
from support.matmul_problem import QUANTISED_RESULTS, Problem

BROADCASTS = [
    ((2, 1, 3, 4), (5, 4, 6)),
    ((2, 1, 2, 1, 3, 4), (4, 5)),
    ((2, 1, 2, 1, 2, 1, 3, 4), (1, 3, 1, 3, 1, 3, 4, 5)),
    ((7,), (7,)),
    ((7,), (2, 3, 7, 5)),
    ((2, 3, 5, 7), (7,)),
    ((0, 2, 3), (1, 3, 4)),
    ((16, 0), (0, 16)),
]

# Each is past the block sizes, the splits or the shortcuts of some kernel.
LARGE = {
    "square": ((530, 1100), (1100, 590)),
    "tall": ((5000, 40), (40, 24)),
    "wide": ((20, 40), (40, 5000)),
    "deep": ((20, 33000), (33000, 30)),
    "dot": ((70001,), (70001,)),
    "vector_matrix": ((1, 2100), (2100, 1300)),
    "few_rows": ((3, 2100), (2100, 300)),
    "matrix_vector": ((1300, 2100), (2100,)),
    "outer": ((700, 1), (1, 900)),
    "shared_y": ((5, 3, 64, 256), (1, 3, 256, 128)),
    "shared_both": ((5, 1, 128, 64), (1, 6, 64, 128)),
    "many_tiny": ((3000, 16, 16), (3000, 16, 16)),
    "short_rows": ((2000, 3, 5), (2000, 5, 3)),
    "tiny_shared": ((700, 3, 5, 6), (3, 6, 7)),
}


@pytest.mark.parametrize(("x", "y"), BROADCASTS, ids=str)
def test_broadcasts_as_numpy(target, dtype, x, y):
    Problem.of(x, y, dtype).check(target)


@pytest.mark.parametrize("operands", [F32, BF16, I8, U8], ids=str)
@pytest.mark.parametrize("name", LARGE)
def test_large(target, name, operands):
    Problem.of(*LARGE[name], operands, dtype=I32 if operands in (I8, U8) else None).check(target)


@pytest.mark.parametrize("name", ["vector_matrix", "few_rows", "shared_y"])
def test_large_int8_weights_stored_by_output(target, name):
    x, (*batch, depth, columns) = LARGE[name]
    Problem.of(x, (*batch, columns, depth), I8, trans_y=True, dtype=I32).check(target)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("operands", [F32, BF16, I8, U8], ids=str)
def test_a_few_rows_times_large_weights_stored_by_output(target, operands):
    """Large enough that x and y may change places. The gradients are other kinds of product."""
    scales = np.linspace(-2, 2, 8200, dtype=F32)
    problem = Problem.of((19, 1030), (8200, 1030), operands, trans_y=True, scale=scales, dtype=F32)
    assert_close("out", problem.forward(target), problem.reference(), RESULT_TOLERANCE[F32])


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("operands", [F32, BF16], ids=str)
@pytest.mark.parametrize("rows", range(1, 12))
def test_each_small_number_of_rows_times_weights_stored_by_output(target, operands, rows):
    for depth, columns in ((128, 301), (75, 263), (4200, 265)):
        problem = Problem.of((rows, depth), (columns, depth), operands, trans_y=True, dtype=F32)
        assert_close("out", problem.forward(target), problem.reference(), RESULT_TOLERANCE[F32])


def test_short_rows_stay_inside_the_result(target, dtype):
    Problem.of(*LARGE["short_rows"], dtype, out_layout="dense").check(target)


@pytest.mark.parametrize("name", ["square", "deep", "vector_matrix", "matrix_vector", "shared_y"])
def test_large_with_scales(target, name):
    x, y = LARGE[name]
    scales = np.linspace(-2, 2, y[-1] if len(y) > 1 else x[-2], dtype=F32)
    Problem.of(x, y, BF16, scale=scales).check(target)


@pytest.mark.parametrize("result", QUANTISED_RESULTS, ids=str)
def test_an_empty_sum_writes_zeros(target, result):
    out = blank((2, 3, 2, 16, 5), result, "padded")
    target.matmul(np.ones((2, 3, 2, 16, 0), I8), np.ones((0, 5), I8), out=out)
    assert_all("zero", out == 0)


@pytest.mark.parametrize("trans_y", [False, True])
@pytest.mark.parametrize("rows", [1, 48])
@pytest.mark.parametrize(("left", "right"), [(np.uint8(255), 127), (np.uint8(255), -128), (np.int8(-128), -128)])
def test_extreme_integers_do_not_saturate(target, left, right, rows, trans_y):
    x, y = np.full((rows, 4096), left), np.full((64, 4096) if trans_y else (4096, 64), right, I8)
    assert_all("exact", target.matmul(x, y, trans_y=trans_y, dtype=I32) == 4096 * int(left) * right)


def test_integer_sums_past_the_precision_of_float32_are_exact(target):
    rng = np.random.default_rng(0)
    x, y = rng.integers(200, 256, (9, 6000), U8), rng.integers(100, 128, (6000, 33), I8)
    assert_all("exact", target.matmul(x, y, dtype=I32) == x.astype(np.int64) @ y.astype(np.int64))


@pytest.mark.parametrize(("result", "expected"), [(I8, [0, 2, 2, -2, 127, -128, 0]), (U8, [0, 2, 2, 0, 255, 0, 0])])
def test_integer_results_round_to_even_and_saturate(target, result, expected):
    y, scale = np.array([[1, 3, 5, -3, 100, -100, 1]], I8), np.array([0.5, 0.5, 0.5, 0.5, 1e30, 1e30, np.nan], F32)
    assert target.matmul(np.ones((2, 1), I8), y, scale=scale, dtype=result).tolist() == [expected] * 2


def test_paddles_quantised_form(target):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 1, (2, 24, 96)), rng.uniform(-1, 1, (96, 40))
    scale_x, scale_y, scale_out = 255, 127, 10
    quantised = np.rint(x * scale_x).astype(U8), np.rint(y * scale_y).astype(I8)
    assert_close("f32", target.matmul(*quantised, scale=1 / (scale_x * scale_y)), x @ y, 1e-2)
    found = target.matmul(*quantised, scale=scale_out / (scale_x * scale_y), dtype=I8)
    assert_all("int8", abs(found - (x @ y * scale_out).clip(-128, 127)) <= 1.5)


@pytest.mark.parametrize("operands", [F16, BF16], ids=str)
@pytest.mark.parametrize("size", [1, 40])
def test_halves_are_summed_in_float32(target, operands, size):
    ones = np.ones((size, 5001), operands)
    assert_all("exact", target.matmul(ones, ones, trans_y=True, dtype=F32) == 5001)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("size", [3, 16, 200])
def test_scales_at_the_ends_of_the_range_of_f32(target, size, dtype):
    x = (np.eye(size) / 2).astype(dtype)
    assert_all("huge", target.call(sk.matmul, x, x, scale=-(2.0**127)).astype(F32) == np.eye(size) * -(2.0**125))
    assert_all("tiny", target.call(sk.matmul, x, x, scale=1e-60) == 0)


def test_the_scale_comes_before_the_rounding_to_float16(target):
    x = np.full((40, 64), 256, F16)
    assert_all("exact", target.matmul(x, x, trans_y=True, scale=2**-10) == 4096)


@pytest.mark.parametrize("sizes", [(3, 5, 7), (1, 70, 50), (37, 70, 1), (37, 71, 50)], ids=str)
def test_nan_and_infinity_reach_only_their_row_and_column(target, dtype, sizes):
    rows, depth, columns = sizes
    rng = np.random.default_rng(0)
    x, y = normal(rng, (2, rows, depth), dtype), normal(rng, (2, depth, columns), dtype)
    x[1, -1, 0], y[0, -1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("bmk,bkn->bmn", x.astype(F64), y.astype(F64))
    assert_close("out", target.matmul(x, y), expected, RESULT_TOLERANCE[dtype])


def test_only_wanted_gradients_are_computed(target):
    problem = Problem.of((3, 4, 5), (5, 6), F32)
    dout, both = problem.backward(target, (3, 4, 6))
    for name, other in ("xy", "yx"):
        found = target.matmul_backward(dout, problem.x, problem.y, wanted=[name])
        assert getattr(found, other) is None
        assert_all(name, getattr(found, name) == getattr(both, name))


@pytest.mark.parametrize("dtype_argument", ["float32", np.float32, F32, "f4"], ids=repr)
def test_dtype_takes_types_and_names(dtype_argument):
    x = random_operand(np.random.default_rng(0), (2, 2), BF16)
    assert sk.matmul(x, x, dtype=dtype_argument).dtype == F32
