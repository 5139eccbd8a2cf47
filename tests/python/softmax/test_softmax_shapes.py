"""Each way that rows can lie in memory, at the sizes where kernels change their method."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, F64, FLOATS, RESULT_TOLERANCE, assert_close, assert_same_bits
from support.layouts import LAYOUTS
from support.softmax_problem import IN_PLACE, INTEGERS, TYPES, Problem, random_values
from support.softmax_reference import softmax
from support.targets import BEST_CPU

both_forms = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
common_types = pytest.mark.parametrize("dtype", [F32, BF16], ids=str)


@both_forms
@common_types
@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 16, 31, 32, 33, 64, 100, 128, 255, 256, 1000, 1024, 4096, 4099])
def test_rows(target, dtype, length, log):
    Problem(random_values((37 if length < 300 else 5, length), dtype), log=log).check(target)


@both_forms
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64], ids=str)
@pytest.mark.parametrize("length", [9, 17, 50, 130, 197, 4100])
@pytest.mark.parametrize("axis", [0, 1])
def test_lines_that_end_inside_a_vector_may_be_overwritten(target, dtype, length, axis, log):
    Problem(random_values((11, length), dtype), axis, log=log, out=IN_PLACE).check(target)


@pytest.mark.parametrize(
    ("shape", "dtype", "log"),
    [
        ((3, 16384), F16, False),
        ((3, 50257), BF16, False),
        ((3, 50257), F32, True),
        ((2, 40001), F64, False),
        ((2, 131072), BF16, True),
        ((2, 131072), F32, False),
        ((1, 1200007), F32, False),
    ],
    ids=str,
)
def test_long_rows(target, shape, dtype, log):
    Problem(random_values(shape, dtype), log=log).check(target)


@pytest.mark.parametrize(
    ("shape", "axis", "blocks"),
    [((2, 300007), 1, ()), ((40003, 5), 0, ()), ((2, 70001), 1, [(1, 16), (0, 4)])],
    ids=str,
)
def test_long_rows_with_every_feature(target, shape, axis, blocks):
    bias = sk.Binary("add", random_values(shape, seed=3))
    options = {"logit_scale": -0.5, "src_scale": 1e4, "post_ops": [bias, sk.Sum()], "dropout": sk.Dropout(0.3, 5)}
    Problem(random_values(shape), axis, blocks=blocks, out=IN_PLACE, mask="dense", **options).check(target)


@both_forms
@common_types
@pytest.mark.parametrize(
    "shape", [(3, 1, 9), (2, 3, 1000), (5, 40, 2), (2, 21, 67), (2, 256, 128), (1, 1024, 72), (1, 20011, 3)], ids=str
)
def test_inner_axes(target, dtype, shape, log):
    Problem(random_values(shape, dtype), 1, log=log).check(target)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize(
    ("shape", "blocks"),
    [
        ((2, 32, 5, 7), [(1, 16)]),
        ((2, 19, 5, 7), [(1, 16)]),
        ((2, 3, 9, 4), [(1, 8)]),
        ((5, 19, 3, 2), [(0, 4), (1, 8)]),
        ((18, 21, 2, 3), [(1, 4), (0, 16), (1, 4)]),
        ((2, 3, 4, 37), [(-1, 8)]),
    ],
    ids=["nChw16c", "padded", "one_block", "two_axes_padded", "OIhw4i16o4i", "last_axis"],
)
def test_blocked_is_as_plain_with_zero_padding(target, shape, blocks, axis):
    x = random_values(shape)
    Problem(x, axis, blocks=blocks).check(target)
    options = {"log": True, "post_ops": [sk.Binary("add", x[0])], "dropout": sk.Dropout(0.4, 1)}
    Problem(x, axis, blocks=blocks, mask="dense", out=IN_PLACE, **options).check(target)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout, axis):
    x = random_values((5, 19, 70))
    Problem(x, axis, layout=layout).check(target)
    Problem(x, axis, out=layout).check(target)
    Problem(x, axis, layout=layout, out=IN_PLACE).check(target)


@pytest.mark.parametrize("axis", range(3))
def test_broadcast_inputs(target, axis):
    x = np.broadcast_to(random_values((4, 1, 33)), (4, 20, 33))
    assert_close("out", target.softmax(x, axis), softmax(x, axis), RESULT_TOLERANCE[F32])


@pytest.mark.parametrize("result", TYPES, ids=str)
@pytest.mark.parametrize("source", TYPES, ids=str)
def test_types_are_independent(target, source, result):
    scales = {"logit_scale": 0.03 if source in INTEGERS else 1.1, "dst_scale": 1 / 500 if result in INTEGERS else 1}
    Problem(random_values((9, 70), source), dtype=result, **scales).check_forward(target)


@pytest.mark.parametrize("y_dtype", FLOATS, ids=str)
def test_the_backwards_types_are_independent(target, y_dtype):
    Problem(random_values((9, 70), F32), dtype=BF16).check(target, y_dtype)


@pytest.mark.parametrize(("source", "result"), [(F16, F16), (F64, F64), *((dtype, F32) for dtype in INTEGERS)], ids=str)
def test_the_default_type(target, source, result):
    assert target.softmax(random_values((2, 3), source)).dtype == result


def test_in_place_under_another_type_of_the_same_size(target):
    x = random_values((7, 100), F16)
    expected = target.softmax(x, dtype=BF16)
    assert_same_bits("out", target.softmax(x, out=x.view(BF16)), expected)


def test_the_backward_may_overwrite_y(target):
    dy, y = random_values((7, 100)), softmax(random_values((7, 100), seed=1)).astype(F32)
    expected = target.softmax_backward(dy, y)
    assert_same_bits("dx", target.softmax_backward(dy, y, out=y), expected)


@pytest.mark.targets(BEST_CPU, "cuda-plain")
def test_a_new_result_keeps_the_order_in_memory(target):
    x = random_values((3, 4, 5)).transpose(2, 0, 1)
    assert target.softmax(x, 1).strides == x.strides


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0,), (2, 0, 3)], ids=str)
def test_empty_arrays(target, shape):
    Problem(random_values(shape), dropout=sk.Dropout(0.5, 1), mask="dense").check(target)
    Problem(random_values(shape), blocks=[(0, 4)]).check(target)


def test_rank_0_is_a_row_of_one(target):
    assert target.softmax(np.array(3, F32)) == 1


def test_log_softmax_is_softmax_with_log(target):
    x = random_values((6, 9))
    assert_same_bits("out", target.log_softmax(x, 0), target.softmax(x, 0, log=True))
