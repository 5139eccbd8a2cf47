"""Repeatable bits, threads and memory."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, F64, I8, I32, RESULT_TOLERANCE, assert_close, assert_same_results, normal
from support.execution import assert_same_on_any_threads
from support.matmul_problem import Problem

MIB = 2**20

# Each invites a different way of sharing a sum among threads.
SHAPES = {
    "square": ((200, 700), (700, 300)),
    "sliced_rows": ((9, 301, 200), (200, 333)),
    "sliced_columns": ((701, 600), (600, 901)),
    "deep": ((9, 30000), (30000, 20)),
    "vector": ((1, 3000), (3000, 500)),
    "batch_sum": ((40, 2, 30, 50), (2, 50, 60)),
}


def results(target, problem):
    out = problem.forward(target)
    return {"out": out, **problem.backward(target, out.shape)[1]._asdict()}


@pytest.mark.parametrize("operands", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_run_gives_the_same_bits(target, operands, shape):
    problem = Problem.of(*SHAPES[shape], operands)
    assert_same_results(results(target, problem), results(target, problem))


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("operands", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_any_number_of_threads_gives_the_same_bits(target, operands, shape):
    problem = Problem.of(*SHAPES[shape], operands, scale=0.3)
    assert_same_on_any_threads(lambda: results(target, problem), (2, 7, 40))


def test_heads_are_split_and_merged_in_place(target, dtype):
    batch, tokens, heads, channels = 2, 48, 3, 16
    rng = np.random.default_rng(0)
    weights = normal(rng, (batch, heads, tokens, tokens), dtype)
    values, merged = normal(rng, (batch, tokens, heads * channels), dtype), np.zeros((batch, tokens, 48), dtype)

    def split(array):
        return array.reshape(batch, tokens, heads, channels).swapaxes(1, 2)

    target.matmul(weights, split(values), out=split(merged))
    expected = np.einsum("bhqk,bhkc->bqhc", weights.astype(F64), split(values).astype(F64)).reshape(merged.shape)
    assert_close("merged", merged, expected, RESULT_TOLERANCE[dtype])


@pytest.mark.targets("cpu", "cuda")
def test_split_heads_take_no_copy(target):
    x, y, out = target.zeros((128, 256, 8, 64), F32), target.zeros((8, 64, 64), F32), target.zeros((128, 256, 512), F32)
    out += 1
    heads = out.reshape(128, 256, 8, 64).swapaxes(1, 2)
    _, peak = target.peak_memory(lambda: sk.matmul(x.swapaxes(1, 2), y, out=heads))
    assert peak < 48 * MIB < x.nbytes
    assert not out.any()


@pytest.mark.targets("cpu", "cuda")
def test_a_broadcast_operand_and_its_gradient_are_not_expanded(target):
    x, y = target.zeros((128, 2, 2, 512), F32), target.zeros((1, 2, 512, 512), F32)
    _, peak = target.peak_memory(lambda: sk.matmul_backward(sk.matmul(x, y), x, y))
    assert peak < 72 * MIB < 128 * y.nbytes / 2


@pytest.mark.targets("cpu", "cuda", "opencl-full")
@pytest.mark.parametrize("columns", [1, 16, 400])
def test_offsets_past_32_bits(target, columns):
    """The host's pages are never touched, but for those of the views."""
    x, out = target.zeros((6, 2**30), I8)[:, :64], target.zeros((6, 2**28), I32)[:, :columns]
    x[5] = 3
    target.run(sk.matmul, x, np.ones((64, columns), I8), out=out)
    assert out.tolist() == [[0] * columns] * 5 + [[192] * columns]


@pytest.mark.targets("cuda")
def test_host_arrays_travel_to_the_device_and_back(target):
    problem = Problem.of((3, 40, 50), (50, 60), BF16, scale=np.arange(60.0))
    found = sk.matmul(problem.x, problem.y, scale=problem.scale, backend="cuda")
    assert_close("out", found, problem.reference(), RESULT_TOLERANCE[BF16])
