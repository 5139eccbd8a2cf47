"""Time and memory of calls on the CPU."""

import ctypes
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

from seqkern.cli._problems import Call, Inputs

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_LONGEST_SPIN = 0.3  # Seconds. OpenBLAS's workers, the most patient, spin for about 0.1.
_WAKING_MATTERS_BELOW = 0.02  # Seconds for one call.


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _of_each_thread(file: str) -> dict[int, str]:
    texts = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread has ended, or this kernel has no such file.
            texts[int(task.name)] = (task / file).read_text()
    return texts


def _other_threads_run() -> bool:
    running = {thread for thread, text in _of_each_thread("stat").items() if text.rpartition(") ")[2][:1] == "R"}
    return bool(running - {threading.get_native_id()})


def _waits_for_a_core() -> dict[int, float]:
    return {thread: int(text.split()[1]) / 1e9 for thread, text in _of_each_thread("schedstat").items()}


def starvation_during(work: Callable[[], None]) -> float:
    """Do the work, and return the largest share of its time in which one thread was ready to run but had no core."""
    start, before = time.perf_counter(), _waits_for_a_core()
    work()
    waits = [seconds - before.get(thread, 0) for thread, seconds in _waits_for_a_core().items()]
    return max(waits, default=0) / (time.perf_counter() - start)


def _await_quiet() -> None:
    """Wait until the last library's idle workers stop spinning. To forbid spinning would slow that library down."""
    deadline = time.perf_counter() + _LONGEST_SPIN
    while _other_threads_run() and time.perf_counter() < deadline:
        time.sleep(0.001)


class CpuMeter:
    """Measures by the wall clock and by resident memory."""

    def __init__(self) -> None:
        # glibc hands large blocks back to the system, and a peer with large temporaries would be timed on page faults.
        self._libc = ctypes.CDLL(None)
        self._libc.mallopt(_M_MMAP_MAX, 0)
        self._libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    def input_sets(self, make_inputs: Callable[[], Inputs]) -> list[Inputs]:
        """Return the one set of inputs that all calls read."""
        return [make_inputs()]

    def first_call(self, call: Call) -> tuple[Any, int | None]:
        """Return the result and the peak of extra memory. Later calls would hide what a library keeps in an arena."""
        self._libc.malloc_trim(0)
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:  # Some sandboxes cannot reset the peak.
            return call(), None
        start, code = _status_bytes("VmHWM"), _status_bytes("RssFile")
        result = call()
        return result, max(_status_bytes("VmHWM") - start - (_status_bytes("RssFile") - code), 0)

    def sampler(self, calls: Sequence[Call], seconds: float) -> Callable[[], tuple[float, float | None]]:
        """Return a function that runs for about `seconds`, and gives the time of one call."""
        (call,) = calls

        def timed(count: int) -> float:
            start = time.perf_counter()
            for _ in repeat(None, count):
                call()
            return (time.perf_counter() - start) / count

        estimate = timed(1)  # A warm-up: the memory that `first_call` gave back has to be touched again.

        def sample() -> tuple[float, None]:
            nonlocal estimate
            _await_quiet()
            first = timed(1)
            estimate = min(estimate, first)
            if estimate > _WAKING_MATTERS_BELOW:
                return first, None
            # The first call only woke the threads and filled the caches.
            each = timed(max(round(seconds / estimate), 1))
            estimate = min(estimate, each)
            return each, None

        return sample
