"""Operands, scales and gradients far from 1. Nothing overflows or vanishes unless the true result does."""

import numpy as np
import pytest

from support.accuracy import BF16, F16, F32, F64, GRADIENT_TOLERANCE, I8, RESULT_TOLERANCE, U8, assert_close, normal
from support.matmul_problem import Problem

SHAPES = {
    "small": ((3, 5, 7), (7, 6)),
    "vector": ((2, 70, 50), (50,)),
    "tiles": ((2, 1, 136, 72), (3, 72, 200)),
}


def check_gradients(target, problem, dout):
    gradients = target.matmul_backward(dout, problem.x, problem.y, **problem.options)
    for name, found, expected in zip(("dx", "dy"), gradients, problem.reference_gradients(dout), strict=True):
        assert found.dtype == problem.x.dtype
        assert_close(name, found, expected, GRADIENT_TOLERANCE[found.dtype])


def random_dout(problem, dtype):
    return normal(np.random.default_rng(1), problem.reference().shape, dtype)


@pytest.mark.parametrize(
    ("dout_size", "scale", "operand_size"),
    [(1e5, 1e-4, 1), (1e-9, 1e6, 1), (1e5, 1, 1e-3), (1e-8, 1, 1e4), (1e30, 1e-30, 1)],
)
@pytest.mark.parametrize("operands", [F16, BF16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_float32_dout_keeps_its_range(target, shape, operands, dout_size, scale, operand_size):
    problem = Problem.of(*SHAPES[shape], operands, scale=scale)
    problem.x, problem.y = ((array.astype(F32) * operand_size).astype(operands) for array in (problem.x, problem.y))
    check_gradients(target, problem, random_dout(problem, F32) * dout_size)


@pytest.mark.parametrize(
    ("operands", "dout_type", "outlier"),
    [(F16, F16, 1e7), (F16, F32, 1e30), (BF16, BF16, 1e35), (F32, F32, 1e35)],
    ids=str,
)
@pytest.mark.parametrize("shape", SHAPES)
def test_one_huge_scale_leaves_the_others_their_bits(target, shape, operands, dout_type, outlier):
    problem = Problem.of(*SHAPES[shape], operands)
    rest = 1 if operands == F16 else 1e-9
    dout = random_dout(problem, F32)
    problem.scale = np.full(dout.shape[-1], rest, F32)
    problem.scale[3] = outlier
    dout[..., 3] = 0
    check_gradients(target, problem, dout.astype(dout_type))


@pytest.mark.parametrize("shape", SHAPES)
def test_scales_of_any_spread(target, shape):
    problem = Problem.of(*SHAPES[shape], F16)
    dout = random_dout(problem, F32)
    problem.scale = np.logspace(-25, 25, dout.shape[-1], dtype=F32)
    check_gradients(target, problem, dout / problem.scale)


@pytest.mark.parametrize(("operands", "size"), [(F32, 1e15), (BF16, 1e15), (I8, 1), (U8, 1)], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_scale_below_the_range_of_float32(target, shape, operands, size):
    problem = Problem.of(*SHAPES[shape], operands, scale=-3e-60 if size > 1 else 3e-42, dtype=F32)
    problem.x, problem.y = (
        ((array.astype(F32) % 20 + 100) * size).astype(array.dtype) for array in (problem.x, problem.y)
    )
    expected = problem.reference()
    largest = abs(expected).max()
    assert_close("out", problem.forward(target).astype(F64) / largest, expected / largest, RESULT_TOLERANCE[F32])


@pytest.mark.parametrize("shape", SHAPES)
def test_operands_with_a_large_mean(target, shape, dtype):
    problem = Problem.of(*SHAPES[shape], dtype, scale=0.01)
    problem.x, problem.y = problem.x + dtype.type(100), problem.y - dtype.type(50)
    problem.check(target)


# Each has more results, or more to copy, than a piece takes.
LARGE = {
    "results": ((2100, 1100), (1100, 8)),
    "items": ((3, 1100, 700), (3, 700, 8)),
    "copies": ((2, 2100), (2100, 4100)),
}


@pytest.mark.targets("cuda", "opencl-full")
@pytest.mark.parametrize("dout_type", [F16, F32], ids=str)
@pytest.mark.parametrize("shapes", LARGE.values(), ids=LARGE)
def test_large_float16_gradients_with_scales(target, shapes, dout_type):
    problem = Problem.of(*shapes, F16, scale=np.linspace(-2, 2, shapes[1][-1]))
    check_gradients(target, problem, random_dout(problem, dout_type))


def test_padded_copies_of_both_operands_fit_their_workspace(target):
    problem = Problem.of((130, 22), (136, 22), F16, trans_y=True, scale=np.linspace(-2, 2, 136))
    check_gradients(target, problem, random_dout(problem, F16))
