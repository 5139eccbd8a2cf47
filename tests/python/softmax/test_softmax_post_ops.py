"""Each post-op on values that the test chooses, and their order among the scales."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F32, F64, RESULT_TOLERANCE, U8, assert_all
from support.softmax_problem import IN_PLACE, TYPES, Problem, random_values
from support.softmax_reference import BINARY, ELTWISE, apply_post_op

SPECIAL = [0, 0.5, 1, 1.5, 2.5, 3, 1e-20, 1e-6, 1e-3, 17, 40, 80, 200, 1e4, 1e12, np.inf, np.nan]
VALUES = np.concatenate([np.linspace(-9, 9, 401), SPECIAL, np.negative(SPECIAL)]).astype(F32)
WITH_PARAMETERS = [
    ("relu", 0.25),
    ("elu", 0.5),
    ("linear", -2, 0.5),
    ("clip", -1, 2.5),
    *(("pow", 1.5, power) for power in (0, 1, 2, 3, -1, -2, 0.5, 1.75, -0.25)),
    ("swish", -1.75),
    ("soft_relu", 2),
    ("soft_relu", -1),
    ("hardsigmoid", 0.25, 0.375),
    ("hardswish", 0.25, 0.375),
]
FUNCTIONS = [*((name,) for name in ELTWISE if name not in ("clip", "pow")), *WITH_PARAMETERS]

arithmetic = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def check_on_values(target, dtype, post_op):
    """Holds each element to the tolerance: as a share of itself, or of 1 where it is less."""
    replace = [sk.Binary("mul", 0), sk.Binary("add", VALUES)]
    found = target.softmax(np.zeros(VALUES.size, dtype), post_ops=[*replace, post_op])
    with np.errstate(all="ignore"):
        expected = apply_post_op(post_op, 0 + VALUES.astype(F64), None).astype(dtype)
    tolerance = RESULT_TOLERANCE[dtype]
    wrong = ~np.isclose(found, expected, tolerance, tolerance, equal_nan=True)
    assert not wrong.any(), f"at {VALUES[wrong]}: found {found[wrong]}, expected {expected[wrong]}"


@arithmetic
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: "-".join(map(str, function)))
def test_eltwise(target, dtype, function):
    check_on_values(target, dtype, sk.Eltwise(*function))


@arithmetic
@pytest.mark.parametrize("name", BINARY)
def test_binary(target, dtype, name):
    w = np.where(np.arange(VALUES.size) % 3 == 0, VALUES, np.random.default_rng(0).permutation(VALUES))
    check_on_values(target, dtype, sk.Binary(name, w))
    check_on_values(target, dtype, sk.Binary(name, 1.5))


@pytest.mark.parametrize("name", ["tanh", "elu", "sqrt", "mish", "gelu_erf", "log"])
def test_small_probabilities_keep_their_relative_accuracy(target, name):
    sign = -1 if name == "elu" else 1
    Problem(random_values((2, 20000)), src_scale=sign, post_ops=[sk.Eltwise(name)]).check_forward(target)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("shape", [(), (1,), (37,), (6, 1), (4, 1, 1), (4, 1, 37), (4, 6, 37)], ids=str)
def test_operands_broadcast(target, shape, axis):
    Problem(random_values((4, 6, 37)), axis, post_ops=[sk.Binary("mul", random_values(shape))]).check_forward(target)


@pytest.mark.parametrize("operand", [*TYPES, np.dtype(bool)], ids=str)
def test_operands_have_any_type(target, operand):
    w = random_values((5, 37), U8) > 99 if operand.kind == "b" else random_values((5, 37), operand)
    Problem(random_values((5, 37)), post_ops=[sk.Binary("mul", w)]).check_forward(target)


@pytest.mark.parametrize("out", ["dense", "every_second", IN_PLACE])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_sum_adds_what_out_held(target, dtype, out):
    post_ops = [sk.Sum(0.5), sk.Eltwise("abs"), sk.Sum(-0.25)]
    Problem(random_values((5, 37), dtype), dtype=dtype, out=out, src_scale=9, post_ops=post_ops).check_forward(target)


def test_the_order_is_src_scale_post_ops_dst_scale_dropout(target):
    post_ops = [sk.Binary("add", 1), sk.Eltwise("square")]
    options = {"src_scale": 8, "post_ops": post_ops, "dst_scale": 3, "dropout": sk.Dropout(0.5, 42, 7)}
    out = target.softmax(np.zeros((8, 4), F32), **options)
    assert_all("((8 / 4 + 1)^2 / 3) * 2 or 0", np.isclose(out, 6) | (out == 0))
    assert out.any()


def test_32_post_ops(target):
    post_ops = [sk.Binary("add", random_values((3, 20), seed=seed)) for seed in range(32)]
    Problem(random_values((3, 20)), post_ops=post_ops).check_forward(target)
