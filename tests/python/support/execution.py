"""The same work on other numbers of threads, and in a forked child."""

import multiprocessing

import seqkern as sk
from support.accuracy import assert_same_results


def assert_same_on_any_threads(work, counts=(2, 7)):
    """`work` gives its results by name."""
    try:
        sk.set_num_threads(1)
        alone = work()
        for count in counts:
            sk.set_num_threads(count)
            assert sk.get_num_threads() == count
            assert_same_results(work(), alone)
    finally:
        sk.set_num_threads(None)


def assert_passes_in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(timeout=60)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0
