"""Every operator in a forked worker, in a process that is out of memory, and in one that runs for long."""

import contextlib
import multiprocessing
import subprocess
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


def output_of(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True).stdout


LATE_IMPORT = """
import os, signal, numpy, torch
torch.set_num_threads(2)
torch.ones(1 << 22).exp()
if os.fork() == 0:
    signal.alarm(30)
    import seqkern as sk
    sk.set_num_threads(2)
    print(sk.softmax(numpy.ones((512, 1024), "f4")).sum(), flush=True)
    os._exit(0)
os.wait()
"""


def test_a_child_may_import_seqkern_after_a_fork_from_a_parent_with_threads():
    assert output_of(LATE_IMPORT) == "512.0\n"


BUSY_DAEMONS = """
import sys, threading, numpy, seqkern as sk
def work(tokens, started):
    x = numpy.ones((1, 1, tokens, 16), "f4")
    while True:
        eval(sys.argv[1])
        started.set()
for tokens in (2, 2, 300):
    started = threading.Event()
    threading.Thread(target=work, args=(tokens, started), daemon=True).start()
    started.wait()
print("done")
"""


@pytest.mark.parametrize(
    "call", [*(f"sk.attention(x, x, x, backend={name!r})" for name in sk.backends()), "sk.ctc_beam_search(x[0])"]
)
def test_a_process_exits_cleanly_while_daemon_threads_are_in_calls(call):
    assert output_of(BUSY_DAEMONS, call) == "done\n"


@each_workload
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_exhausted_memory_is_an_error_that_leaves_the_process_usable(workload, kind):
    # A spawned process has yet to start its threads, for whose stacks there is no room either.
    context, wrap = (
        (CONTEXT, torch.as_tensor) if kind == "torch" else (multiprocessing.get_context("spawn"), np.asarray)
    )
    with ProcessPoolExecutor(1, context) as child:
        assert child.submit(count_refusals, workload, wrap).result(PATIENCE) > 0


THREAD_LOCAL_DATA = """
import ctypes, glob, seqkern
RTLD_DI_TLS_DATA, address = 10, ctypes.c_void_p()
for name in (seqkern._native.__file__, "libstdc++.so.6", *glob.glob(seqkern.__path__[0] + "/lib/libseqkern.so.*")):
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(ctypes.CDLL(name)._handle), RTLD_DI_TLS_DATA, ctypes.byref(address))
    print(bool(address))
"""


def test_the_first_error_need_not_allocate_thread_local_data():
    assert set(output_of(THREAD_LOCAL_DATA).split()) == {"True"}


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
