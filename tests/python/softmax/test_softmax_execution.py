"""Repeatable bits, threads, staged host arrays, and sizes past 32 bits."""

import math

import numpy as np
import pytest

import seqkern as sk
from support import softmax_reference as reference
from support.accuracy import BF16, F32, I8, RESULT_TOLERANCE, U8, assert_all, assert_close, assert_same_bits
from support.execution import assert_same_on_any_threads, threads
from support.layouts import blank
from support.softmax_problem import Problem, random_values
from support.targets import BEST_CPU

SHAPES = [((3001, 40), 1), ((70, 2000), 1), ((5, 70001), 1), ((1, 500009), 1), ((3, 200, 300), 1), ((30011, 9), 0)]
shapes = pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)


def results(problem, target):
    return problem.forward(target)[0], problem.backward(target)[0]


@shapes
def test_every_run_gives_the_same_bits(target, shape, axis):
    problem = Problem(random_values(shape), axis)
    for found, first in zip(results(problem, target), results(problem, target), strict=True):
        assert_same_bits("a result", found, first)


@pytest.mark.targets("cpu")
@shapes
def test_any_number_of_threads_gives_the_same_bits(target, shape, axis):
    x, dy = random_values(shape), random_values(shape, seed=1)

    def run():
        y = sk.softmax(x, axis)
        return {"y": y, "log": sk.log_softmax(x, axis), "dx": sk.softmax_backward(dy, y, axis)}

    assert_same_on_any_threads(run)


@pytest.mark.targets("cuda-plain", "opencl")
def test_host_arrays_travel_to_the_device_and_back(target):
    x, w = random_values((6, 50)), random_values(50, seed=1)
    out, mask = blank(x.shape, F32, "every_second"), blank(x.shape, U8, "transposed")
    out[...] = old = random_values(x.shape, seed=2)
    options = {"post_ops": [sk.Sum(), sk.Binary("mul", w)], "src_scale": np.array(2, F32)}
    dropout = sk.Dropout(0.5, 1, mask=mask)
    assert sk.softmax(x, out=out, dropout=dropout, backend=target.backend, **options) is out
    assert_close("out", out, reference.softmax(x, old=old, dropout=dropout, **options), RESULT_TOLERANCE[F32])
    assert_all("the mask", mask == reference.kept_elements(dropout, x.shape))

    expected = reference.softmax(x, old=x, **options)
    assert_close("x", sk.softmax(x, out=x, backend=target.backend, **options), expected, RESULT_TOLERANCE[F32])


@pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")
@pytest.mark.parametrize("axis", [0, 1])
def test_elements_more_than_2_to_the_32_apart(target, axis):
    values = random_values((3, 100), BF16)
    x = target.zeros((3, 2**31 + 64), BF16)[:, :100]
    x[...] = target.put(values)
    out = target.run(sk.softmax, x, axis)
    assert_close("out", out, reference.softmax(values, axis), RESULT_TOLERANCE[BF16])


@pytest.mark.targets(BEST_CPU, "cuda-hopper", "opencl-full")
@pytest.mark.usefixtures("opencl_only_on_gpus")
def test_more_than_2_to_the_32_elements(target):
    rows, length, tail = 2**22 + 3, 1024, 5
    values = random_values((tail, length), I8)
    x = target.zeros((rows, length), I8)
    x[-tail:] = target.put(values)
    target.run(sk.softmax, x, logit_scale=0.5, dst_scale=1 / 100, out=x)
    first, last = (np.array(part.tolist()) for part in (x[:tail], x[-tail:]))
    assert_all("the first rows", first == 0)
    assert_all("the last rows", abs(last - 100 * reference.softmax(values, logit_scale=0.5)) < 0.51)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("layout", ["new", "dense", "misaligned", "odd_rows"])
@pytest.mark.parametrize(("shape", "axis"), [((40, 64), 1), ((2, 20004), 1), ((2, 9, 600), 1)], ids=str)
def test_results_too_large_for_the_cache(target, shape, axis, layout):
    few, copies = random_values(shape), 5_000_000 // math.prod(shape)
    x = np.concatenate([few] * copies)
    out = None if layout == "new" else blank(x.shape, F32, layout)
    with threads(3):  # On fewer, some results stay in the caches.
        expected = sk.softmax(few, axis)
        assert_all("out", sk.softmax(x, axis, out=out).reshape(copies, *shape) == expected)
        expected = sk.softmax_backward(few, few, axis)
        assert_all("dx", sk.softmax_backward(x, x, axis, out=out).reshape(copies, *shape) == expected)
