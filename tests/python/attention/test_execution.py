"""Repeatable bits, threads, forks and memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, assert_same_results
from support.attention_generator import random_mask
from support.attention_problem import Problem, random_qkv
from support.execution import assert_passes_in_a_fork, assert_same_on_any_threads
from support.targets import BEST_CPU

# Each invites a different way of sharing a sum among threads.
SHAPES = {
    "one_head": {"batch": 1, "heads": 1, "queries": 700, "keys": 700},
    "grouped": {"batch": 3, "heads": 4, "kv_heads": 2, "queries": 130, "keys": 300},
    "decode": {"batch": 1, "heads": 4, "kv_heads": 1, "queries": 1, "keys": 5000},
}


def summing_problem(shape, dtype):
    q, k, v = random_qkv(dtype, **SHAPES[shape])
    mask = random_mask(np.random.default_rng(0), k.shape[2:3], dtype)
    return Problem(q, k[:1], v[:1], mask=mask, causal=True, deterministic=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_run_gives_the_same_bits(target, dtype, shape):
    problem = summing_problem(shape, dtype)
    first = problem.run(target)
    for _ in range(2):
        assert_same_results(problem.run(target), first)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("shape", SHAPES)
def test_any_number_of_threads_gives_the_same_bits(target, dtype, shape):
    problem = summing_problem(shape, dtype)
    assert_same_on_any_threads(lambda: problem.run(target), (2, 3, 7))


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("channels", [64, 80])
def test_keys_on_cache_lines_give_the_same_bits_as_others(target, dtype, channels):
    # The former may be multiplied in place.
    def starting_at(byte, array):
        memory = np.full(array.nbytes + 128, 255, np.uint8)
        copy = memory[-memory.ctypes.data % 64 + byte :][: array.nbytes].view(dtype).reshape(array.shape)
        copy[...] = array
        return copy

    qkv = random_qkv(dtype, batch=1, queries=100, keys=600, channels=channels)
    aligned, shifted = (Problem(*(starting_at(byte, array) for array in qkv), causal=True) for byte in (0, 16))
    assert_same_results(aligned.check(target), shifted.run(target))


@pytest.mark.targets(BEST_CPU)
@pytest.mark.usefixtures("restore_threads")
def test_more_threads_than_a_machine_can_start(target):
    problem = summing_problem("decode", F32)
    expected = problem.forward(target)
    sk.set_num_threads(2**31 - 1)
    assert_same_results(problem.forward(target), expected)


def test_python_threads_may_call_at_once(target):
    problems = [summing_problem(shape, dtype) for shape in SHAPES for dtype in (F32, BF16)]
    expected = [problem.run(target) for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        for found, alone in zip(pool.map(lambda problem: problem.run(target), problems * 2), expected * 2, strict=True):
            assert_same_results(found, alone)


@pytest.mark.targets(BEST_CPU)
@pytest.mark.usefixtures("restore_threads")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads(target):
    sk.set_num_threads(2)
    problem = summing_problem("grouped", F32)
    expected = problem.run(target)
    assert_passes_in_a_fork(lambda: assert_same_results(problem.run(target), expected))


@pytest.mark.targets("cuda", "opencl")
def test_host_arrays_travel_to_the_device_and_back(target):
    problem = Problem(*random_qkv(BF16), causal=True)
    out, lse = sk.attention(problem.q, problem.k, problem.v, causal=True, return_lse=True, backend=target.backend)
    assert_same_results({"out": out, "lse": lse}, problem.forward(target))
