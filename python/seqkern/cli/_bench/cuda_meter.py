"""Time and memory of calls on a CUDA device."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from seqkern.cli._problems import Call, Inputs

_MOST_INPUT_SETS = 16
_MOST_CALLS_IN_A_GRAPH = 32
_LONG_ENOUGH_GRAPH = 0.002  # Seconds, beside which the start of a replay counts for nothing.


class CudaMeter:
    """Measures kernel time by replaying a CUDA graph, and the whole call by the wall clock."""

    def __init__(self) -> None:
        self._cuda: Any = torch.cuda
        self._stream = self._cuda.Stream()

    def input_sets(self, make_inputs: Callable[[], Inputs]) -> list[Inputs]:
        """Return enough sets of inputs that each has left the L2 cache before its next turn."""
        self._cuda.empty_cache()  # The last row's graphs hold their memory until then.
        first = make_inputs()
        size = sum(tensor.nbytes for tensor in first.values())
        cache = self._cuda.get_device_properties(self._cuda.current_device()).L2_cache_size
        return [first, *(make_inputs() for _ in range(1, min(math.ceil(3 * cache / size), _MOST_INPUT_SETS)))]

    def first_call(self, call: Call) -> tuple[Any, int | None]:
        """Return the result, and the peak of extra memory in a call that has nothing left to compile."""
        call()
        self._cuda.reset_peak_memory_stats()
        start = self._cuda.memory_allocated()
        return call(), self._cuda.max_memory_allocated() - start

    def sampler(self, calls: Sequence[Call], seconds: float) -> Callable[[], tuple[float, float | None]]:
        """Return a function that runs for about `seconds`, and gives the kernel time and the whole time of a call."""
        whole_time = partial(self._whole_time, calls)
        with self._cuda.stream(self._stream):
            whole_time(1)  # Libraries set up each stream at its first use, which a capture does not allow.
            lap = whole_time(1) * len(calls)
            laps = min(math.ceil(_LONG_ENOUGH_GRAPH / lap), math.ceil(_MOST_CALLS_IN_A_GRAPH / len(calls)))
            graph = self._capture([*calls] * laps)
        whole_time(1)
        replays = max(math.ceil(seconds / 2 / (lap * laps)), 1)
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))

        def sample() -> tuple[float, float]:
            graph.replay()  # Keeps the device busy while the timed replays are queued.
            start.record()
            for _ in range(replays):
                graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / (replays * laps * len(calls)), whole_time(replays * laps)

        return sample

    def _whole_time(self, calls: Sequence[Call], laps: int) -> float:
        self._cuda.synchronize()
        start = time.perf_counter()
        for call in [*calls] * laps:
            call()
        self._cuda.synchronize()
        return (time.perf_counter() - start) / (laps * len(calls))

    def _capture(self, calls: Sequence[Call]) -> Any:
        graph = self._cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        return graph


class CudaWallMeter(CudaMeter):
    """Measures by the wall clock alone, for long calls that wait for the device."""

    def input_sets(self, make_inputs: Callable[[], Inputs]) -> list[Inputs]:
        """Return one set of inputs, as such a call clears the L2 cache by itself."""
        self._cuda.empty_cache()
        return [make_inputs()]

    def sampler(self, calls: Sequence[Call], seconds: float) -> Callable[[], tuple[float, float | None]]:
        """Return a function that gives the whole time of a call."""
        return lambda: (self._whole_time(calls, 1), None)


class CudaProfilingMeter(CudaMeter):
    """Measures kernel time by the profiler, for short calls that wait for the device."""

    def sampler(self, calls: Sequence[Call], seconds: float) -> Callable[[], tuple[float, float | None]]:
        """Return a function that gives the kernel time, without the gaps between kernels, and the whole time."""

        def sample() -> tuple[float, float]:
            whole = self._whole_time(calls, 1)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
                self._whole_time(calls, 1)
            return sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / len(calls), whole

        sample()  # The profiler takes long to start.
        return sample
