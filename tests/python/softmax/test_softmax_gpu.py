"""What only the GPU kernels tell apart: problems that fill a device, and rounded exponents in 16 bits."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, RESULT_TOLERANCE, assert_all
from support.softmax_problem import IN_PLACE, Problem, random_values
from support.softmax_reference import softmax

pytestmark = pytest.mark.targets("cuda-hopper", "cuda-ampere", "opencl-full")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((9001, 120), BF16),
        ((100003, 10), F16),
        ((5003, 197), F32),
        ((350, 1000, 3), BF16),
        ((513, 2048), F32),
        ((301, 4099), BF16),
        ((2, 600007), F16),
        ((3, 1031, 328), BF16),
        ((1, 30011, 64), F32),
    ],
    ids=str,
)
def test_enough_work_for_every_thread_to_take_many_steps(target, shape, dtype):
    Problem(random_values(shape, dtype), 1, out=IN_PLACE).check(target)


@pytest.mark.targets("cuda-hopper", "cuda-ampere")
@pytest.mark.parametrize("options", [{}, {"log": True, "logit_scale": -0.7}], ids=["plain", "log"])
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("shape", [(5, 1032), (300, 9000), (3, 17_000), (17, 151_936)], ids=str)
def test_rows_in_the_registers_of_a_block_or_a_cluster(target, shape, dtype, options):
    Problem(random_values(shape, dtype), 1, out=IN_PLACE, **options).check_forward(target)


def test_dropout_of_many_steps(target):
    Problem(random_values((301, 4099), BF16), dropout=sk.Dropout(0.2, 3)).check(target)


def test_rows_that_start_elsewhere_in_a_vector_than_the_results(target):
    x = random_values((16, 9008), BF16)[:, 3:-2]
    error = np.abs(target.softmax(x).astype(F32) / softmax(x) - 1)
    assert_all("the relative error", error < RESULT_TOLERANCE[BF16])


@pytest.mark.parametrize(("shape", "axis"), [((3, 2048), 1), ((300, 16), 0)], ids=str)
@pytest.mark.parametrize("logit_scale", [1, 0.7, -1])
@pytest.mark.parametrize("offset", [0, 700, 720, 4000])
def test_f16_is_rounded_once_whatever_the_peak(target, shape, axis, logit_scale, offset):
    x = (random_values(shape) + offset).astype(F16)
    options = {"logit_scale": logit_scale, "src_scale": 1000}
    expected = softmax(x, axis, **options)
    error = np.abs(target.softmax(x, axis, **options) - expected)
    assert_all("the error", error <= 1.2 * 2**-11 * expected + 2**-24)


@pytest.mark.parametrize("options", [{}, {"log": True, "logit_scale": -0.7, "src_scale": 3}], ids=["plain", "log"])
@pytest.mark.parametrize(("length", "dtype"), [(1, F32), (15, BF16), (17, F16), (197, F32), (511, BF16)], ids=str)
def test_dense_rows_that_are_not_whole_vectors(target, length, dtype, options):
    Problem(random_values((259, length), dtype), 1, out=IN_PLACE, **options).check_forward(target)
