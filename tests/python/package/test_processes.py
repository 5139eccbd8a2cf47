"""Every operator in a forked worker, in a process that is out of memory, and in one that runs for long."""

import contextlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import seqkern as sk
from support.memory import count_refusals, usage
from support.ranks import CONTEXT, PATIENCE
from support.workloads import WORKLOADS, assert_all_equal, make_input

each_workload = pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_worker_does_not_wait_for_its_parents_threads(restore_threads):
    sk.set_num_threads(3)  # The worker keeps this count, and divides its work for threads that it does not have.
    x = torch.from_numpy(make_input(6000))
    expected = [workload(x) for workload in WORKLOADS]
    loader = DataLoader(
        WORKLOADS,
        batch_size=None,
        collate_fn=lambda workload: [result.numpy() for result in workload(x)],
        num_workers=1,
        multiprocessing_context="fork",
        timeout=PATIENCE,
    )
    for found, wanted in zip(loader, expected, strict=True):
        assert_all_equal(found, wanted)


@each_workload
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_exhausted_memory_is_an_error_that_leaves_the_process_usable(workload, kind):
    # A spawned process has yet to start its threads, for whose stacks there is no room either.
    context, wrap = (
        (CONTEXT, torch.as_tensor) if kind == "torch" else (multiprocessing.get_context("spawn"), np.asarray)
    )
    with ProcessPoolExecutor(1, context) as child:
        assert child.submit(count_refusals, workload, wrap).result(PATIENCE) > 0


def all_calls(x):
    for workload in WORKLOADS:
        workload(x)


def refused_calls(x):
    for workload in WORKLOADS:
        with contextlib.suppress(TypeError):
            workload(x)
            pytest.fail("booleans were accepted")


def training_step(x):
    hidden = sk.longformer_attention(x, x, sk.attention(x, x, x, dropout=sk.Dropout(0.1, 1)), window=1)
    sk.ctc_loss(sk.softmax(sk.matmul(hidden, x, trans_y=True))[0], [[0]] * 4).sum().backward()


# 13, 13, 5 and 9 calls a round make over 100,000.
@pytest.mark.parametrize(
    ("calls", "make", "rounds"),
    [
        pytest.param(all_calls, np.asarray, 5000, id="numpy"),
        pytest.param(all_calls, torch.as_tensor, 1500, id="torch"),
        pytest.param(refused_calls, lambda x: x > 0, 1500, id="refused"),
        pytest.param(training_step, lambda x: torch.tensor(x, requires_grad=True), 1000, id="autograd"),
    ],
)
def test_memory_does_not_grow_with_the_calls(calls, make, rounds):
    x = make(make_input(4))

    def after(count):
        for _ in range(count):
            calls(x)
        return np.array([*usage(), sys.getrefcount(x)])

    before = after(200)
    resident, allocated, blocks, references = after(rounds) - before
    assert resident < 1 << 20
    # One leak in a round would be at least 32 bytes of malloc's, or a block.
    assert allocated < 16 * rounds
    assert blocks < rounds / 2
    assert references == 0
