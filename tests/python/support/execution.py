"""The same work on other numbers of threads, and in a forked child."""

import multiprocessing
from contextlib import contextmanager

import seqkern as sk
from support.accuracy import assert_same_results


@contextmanager
def threads(count):
    sk.set_num_threads(count)
    try:
        assert sk.get_num_threads() == count
        yield
    finally:
        sk.set_num_threads(None)


def assert_same_on_any_threads(work, counts=(2, 7)):
    """`work` gives its results by name."""
    with threads(1):
        alone = work()
    for count in counts:
        with threads(count):
            assert_same_results(work(), alone)


def assert_passes_in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(timeout=60)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0
