"""Infinities, NaN, and finite values at the ends of a type's range."""

import ml_dtypes
import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, F64, GRADIENT_TOLERANCE, I8, RESULT_TOLERANCE, U8, assert_all, assert_close
from support.softmax_problem import Problem, random_values
from support.softmax_reference import softmax, softmax_backward
from support.targets import BEST_CPU

# (rows, length), whether the rows run across memory, and blocks: one of each way to add a row up.
ARRANGEMENTS = {
    "short": ((9, 5), False, ()),
    "medium": ((9, 300), False, ()),
    "long": ((9, 20001), False, ()),
    "whole_vectors": ((9, 9000), False, ()),
    "split": ((7, 150001), False, ()),
    "columns": ((19, 50), True, ()),
    "long_columns": ((9, 9001), True, ()),
    "blocked": ((9, 37), False, [(1, 8), (0, 2)]),
}


@pytest.fixture(params=ARRANGEMENTS)
def rows(request):
    """Makes a problem from random rows that `change` has altered."""
    shape, across, blocks = ARRANGEMENTS[request.param]

    def make(change, dtype=F32, **options):
        x = random_values(shape, dtype)
        change(x)
        return Problem(x.T if across else x, 0 if across else 1, blocks=blocks, **options)

    return make


def poison(x):
    x[0] = -np.inf
    x[1, -1] = np.inf
    x[2, 0] = np.nan
    x[3] = -np.inf
    x[3, x.shape[1] // 2] = np.nan
    x[4, :-1] = -np.inf
    x[5, 1:] = -np.inf


@pytest.mark.parametrize("inf_as_zero", [False, True], ids=["nan", "inf_as_zero"])
@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
def test_infinities_and_nan_stay_in_their_rows(target, rows, log, inf_as_zero):
    rows(poison, log=log, inf_as_zero=inf_as_zero).check_forward(target)


def test_a_row_of_only_minus_infinity_gives_exact_zeros(target):
    x = np.full((3, 50), -np.inf, BF16)
    out = target.softmax(x, inf_as_zero=True)
    assert_all("zero out", out == 0)
    assert_all("zero dx", target.softmax_backward(random_values(x.shape, BF16), out) == 0)
    assert_all("NaN without inf_as_zero", np.isnan(target.softmax(x)))


@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
def test_the_largest_finite_values_are_ordinary(target, rows, dtype):
    largest = ml_dtypes.finfo(dtype).max

    def change(x):
        x[0] = -largest
        x[1] = largest
        x[2, 1::2] = -largest
        x[3, :2] = -largest, largest
        x[4] *= dtype.type(1e30)

    rows(change, dtype).check_forward(target)


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize("logit_scale", [1.0, -0.25])
def test_a_large_common_offset_costs_no_accuracy(target, rows, logit_scale, log):
    def change(x):
        x[::2] += 1e5
        x[1::2] -= 3e6

    rows(change, logit_scale=logit_scale, log=log).check_forward(target)


def test_a_logit_scale_of_zero_gives_equal_shares(target, rows):
    def change(x):
        x[0, 0] = -np.inf  # Times 0 that is NaN.

    rows(change, logit_scale=0.0).check_forward(target)


def test_a_negative_logit_scale_turns_the_infinities_round(target, rows):
    def change(x):
        poison(x)
        x *= -1

    rows(change, logit_scale=-2.0, inf_as_zero=True).check_forward(target)


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("scales", "unit"),
    [
        ({"logit_scale": 3e38}, 1e-30),
        ({"logit_scale": 1e-50}, 1e30),
        ({"logit_scale": 1e60, "src_scale": 1e-60}, 1e-30),
        ({"src_scale": 1e50, "dst_scale": 4e50}, 1),
        ({"logit_scale": np.float32(3e38)}, 1.2e-38),
        ({"logit_scale": np.float32(1e-39), "src_scale": np.float32(1e30)}, 1e38),
        ({"src_scale": np.float32(1e-40), "dst_scale": np.float32(3e-40)}, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [float, np.array], ids=["numbers", "arrays"])
def test_scales_beyond_the_range_of_f32(target, kind, scales, unit, dtype, log):
    scales = {name: kind(scale) for name, scale in scales.items()}
    problem = Problem((np.array([[1, 2, -np.inf, 0]] * 3) * unit).astype(dtype), log=log, **scales)
    problem.check_forward(target) if log else problem.check(target)


@pytest.mark.parametrize(
    ("logit_scale", "dtype"),
    [(np.array(3e38, F32), BF16), (np.array(-1e300), F32), (np.array(1e-300), F32), (1.7e308, F64), (-1e300, F32)],
    ids=str,
)
def test_an_extreme_logit_scale_picks_the_peak_or_shares_equally(target, rows, logit_scale, dtype):
    def change(x):
        x[...] = np.tanh(x)
        x[0, 2] = -np.inf * np.sign(logit_scale)

    problem = rows(change, dtype, logit_scale=logit_scale)
    problem.check_forward(target)
    y = np.eye(4, dtype=dtype)
    assert_all(
        "zero dx", target.call(sk.softmax_backward, random_values((4, 4), dtype), y, logit_scale=logit_scale) == 0
    )


@pytest.mark.parametrize(("logit_scale", "unit"), [(1.7e308, 0.01), (-1e-310, 1e307)], ids=str)
def test_the_logarithm_under_a_scale_at_an_end_of_f64(target, logit_scale, unit):
    Problem(random_values((3, 9), F64) * unit, logit_scale=logit_scale, log=True).check_forward(target)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("logit_scale", [0.4, -0.4, 1e-25])
def test_a_small_scale_keeps_the_logarithms_of_distant_logits_finite(target, rows, logit_scale, dtype):
    def change(x):
        x[:, 0], x[:, -1] = ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).min

    rows(change, dtype, logit_scale=logit_scale, log=True).check_forward(target)


@pytest.mark.parametrize(("dtype", "log"), [(F32, False), (BF16, True)], ids=str)
def test_masks_of_the_lowest_value_beside_saturated_rows(target, rows, dtype, log):
    def change(x):
        x[0] = x[1, 1:] = x[2, ::2] = x[3, :-2] = ml_dtypes.finfo(dtype).min
        x[4] *= dtype.type(300)
        x[5, 2] = 60

    rows(change, dtype, log=log, logit_scale=0.9).check(target)


@pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")
@pytest.mark.parametrize(
    ("shape", "options"),
    [((2_000_003, 1), {}), ((2_000_003, 1), {"log": True}), ((130_000, 32), {"logit_scale": np.array(1, F32)})],
    ids=str,
)
def test_very_long_rows_of_equal_values(target, shape, options):
    """Peaks in every thread's share keep the other terms from being 1, which would add up exactly."""
    x = np.linspace(-0.35, -0.02, shape[1], dtype=F32) + np.zeros(shape, F32)
    x[np.arange(shape[0]) % 4096 < 16] = 0
    y = softmax(x, 0, **options)
    assert_close("y", target.softmax(x, 0, **options), y, RESULT_TOLERANCE[F32])
    dy, y = x + np.float32(1), y.astype(F32)
    dy[0] = 5
    expected = softmax_backward(dy, y, 0, **options)
    assert_close("dx", target.softmax_backward(dy, y, 0, **options), expected, GRADIENT_TOLERANCE[F32])


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("length", [5, 50, 300, 20001])
@pytest.mark.parametrize("order", "CF")
def test_the_logarithm_of_a_peak_keeps_its_relative_accuracy(target, length, order):
    x = random_values((19, length))
    x[0, 0] = x[1, -1] = x[2, -3] = 35
    x[3, [1, -1]] = 35
    others = np.sort(x.astype(F64) - x.max(1, keepdims=True))[:, :-1]
    found = target.log_softmax(np.array(x, order=order)).max(1)
    np.testing.assert_allclose(found, -np.log1p(np.exp(others).sum(1)), rtol=1e-5)


def test_the_logarithm_is_finite_where_the_softmax_underflows(target):
    x = np.array([[0, -200, -1e4, -6e4]], F16)
    assert target.log_softmax(x, dtype=F32).tolist() == [[0, -200, -1e4, -6e4]]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(I8, [0, 2, 2, 0, -2, 127, 127, -128, 127, -128, 0]), (U8, [0, 2, 2, 0, 0, 128, 255, 0, 255, 0, 0])],
    ids=str,
)
@pytest.mark.parametrize("source", [F32, F64], ids=str)
def test_integers_round_to_even_and_saturate(target, source, dtype, expected):
    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 1e10, -1e10, np.inf, -np.inf, np.nan] * 3, F32)
    replace = [sk.Binary("mul", 0), sk.Binary("add", values)]
    assert target.softmax(np.zeros(33, source), post_ops=replace, dtype=dtype).tolist() == expected * 3


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_backward_passes_nan_on_in_its_row_alone(target, dtype, log):
    dy, y = random_values((4, 64), dtype), softmax(random_values((4, 64), seed=1), log=log).astype(dtype)
    dy[0, 5] = np.nan
    dy[1, 6:7].view(np.uint8)[...] = 0xFF  # The NaN that rounding could carry into a number.
    dx = target.softmax_backward(dy, y, log=log)
    assert_close("dx", dx, softmax_backward(dy, y, log=log), GRADIENT_TOLERANCE[dtype])


def test_a_bf16_gradient_rounds_to_even(target):
    # Each row's terms cancel exactly, so the gradient is dy * y, which f32 holds whole.
    dy, y = np.random.default_rng(0).integers(128, 256, (2, 200, 32)).astype(F32)
    dy, y = np.hstack([dy, -dy]), np.hstack([y, y]) / 2**14
    assert ((dy * y).view(np.uint32) & 0xFFFF == 0x8000).sum() > 100, "too few ties"
    found = target.softmax_backward(dy.astype(BF16), y.astype(BF16))
    np.testing.assert_array_equal(found.astype(F32), (dy * y).astype(BF16).astype(F32))
