"""Time of calls on an OpenCL device, whose inputs are copies of those that the CUDA peers get."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import ImmediateAllocator, MemoryPool

import seqkern as sk
from seqkern._libraries import is_pyopencl
from seqkern._opencl import to_host
from seqkern.cli._problems import Call, Contender, Inputs

_MOST_CALLS_IN_A_SAMPLE = 64
_CALIBRATION_STEPS = 100_000
_SPIN = """
kernel void spin(global uint* state, long steps) {
  uint value = *state;
  for (long step = 0; step < steps; ++step) value = value * value + 1;
  *state = value;
}
"""


def _host_memory(array: Any) -> tuple[Any, Any, tuple[int, ...]]:
    """Return the bytes that a NumPy array or a tensor spans, its type, and its strides in bytes."""
    is_numpy = isinstance(array, np.ndarray)
    strides = array.strides if is_numpy else tuple(step * array.itemsize for step in array.stride())
    span = 1 + sum((size - 1) * step for size, step in zip(array.shape, strides, strict=True)) // array.itemsize
    if is_numpy:
        return np.lib.stride_tricks.as_strided(array, (span,), (array.itemsize,)).view(np.uint8), array.dtype, strides
    import torch

    memory = array.detach().as_strided((span,), (1,)).view(torch.uint8).cpu().numpy()
    return memory, np.dtype(str(array.dtype).removeprefix("torch.")), strides


def _to_host(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_to_host, result))
    return to_host(result) if is_pyopencl(result) else result


class OpenClMeter:
    """Measures kernel time by the queue's own clock, and the whole call by the wall clock."""

    def __init__(self) -> None:
        name = sk.opencl_devices()[sk.get_opencl_device()].name
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        device = next((device for device in devices if device.name == name), None)
        if device is None:
            raise RuntimeError(f"pyopencl does not list {name}: it may be using another OpenCL loader than seqkern")
        context = cl.Context([device])
        self._queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._pool = MemoryPool(ImmediateAllocator(self._queue))
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            self._spin_kernel = cl.Program(context, _SPIN).build().spin
        self._spin_state = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
        self._spin(0)
        calibration = self._spin(_CALIBRATION_STEPS)
        calibration.wait()
        self._steps_per_second = _CALIBRATION_STEPS * 1e9 / (calibration.profile.end - calibration.profile.start)

    def on_device(self, ours: Contender) -> Contender:
        """Give a contender pyopencl copies of its inputs, with the same strides. Host tensors stay as they are."""

        def move(array: Any) -> Any:
            if not isinstance(array, np.ndarray) and not getattr(array, "is_cuda", False):
                return array
            memory, dtype, strides = _host_memory(array)
            buffer: Any = self._pool(memory.nbytes)
            cl.enqueue_copy(self._queue, buffer, memory)
            return Array(self._queue, tuple(array.shape), dtype, strides=strides, data=buffer, allocator=self._pool)

        self._pool.free_held()
        return replace(ours, bind=lambda inputs: ours.bind({name: move(array) for name, array in inputs.items()}))

    def input_sets(self, make_inputs: Callable[[], Inputs]) -> list[Inputs]:
        """Return one set of inputs. Where there are CUDA peers, their meter chooses the sets for all."""
        return [make_inputs()]

    def first_call(self, call: Call) -> tuple[Any, int | None]:
        """Return the result on the host. OpenCL cannot tell the memory in use."""
        return _to_host(call()), None

    def sampler(self, calls: Sequence[Call], seconds: float) -> Callable[[], tuple[float, float | None]]:
        """Return a function that runs for about `seconds`, and gives the kernel time and the whole time of a call."""
        self._times(calls)
        laps = min(seconds / 2 / self._times(calls)[1], _MOST_CALLS_IN_A_SAMPLE / len(calls))
        batch = [*calls] * max(math.ceil(laps), 1)

        def sample() -> tuple[float, float]:
            to_queue, whole = self._times(batch)
            # The device is kept busy while the calls are queued, so that it then runs them without gaps.
            start = self._spin(int(1.5 * to_queue * self._steps_per_second))
            for call in batch:
                call()
            end = self._spin(0)
            end.wait()
            return (end.profile.start - start.profile.end) / 1e9 / len(batch), whole / len(batch)

        return sample

    def _spin(self, steps: int) -> Any:
        event = self._spin_kernel(self._queue, (1,), (1,), self._spin_state, np.int64(steps))
        self._queue.flush()
        return event

    def _times(self, calls: Sequence[Call]) -> tuple[float, float]:
        """Return the seconds until the calls are queued, and until they are done."""
        self._queue.finish()
        start = time.perf_counter()
        for call in calls:
            call()
        queued = time.perf_counter()
        self._queue.finish()
        return queued - start, time.perf_counter() - start
