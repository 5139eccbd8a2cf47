"""The places where a kernel can run, each called with NumPy arrays and answering with them."""

import contextlib
import functools
import re
from pathlib import Path

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, FLOATS
from support.cuda import CupyArrays, TorchArrays
from support.layouts import byte_offset, memory_of, owner
from support.opencl import BufferStandIn, pyopencl_arrays


class HostArray(np.ndarray):
    """`array.view(HostArray)` is an argument that no target moves to its device."""


def on_host(values, dtype=None):
    return np.array(values, dtype).view(HostArray)


def map_arrays(function, value):
    """Applies a function to the NumPy arrays inside an argument."""
    if type(value) is np.ndarray:
        return function(value)
    if isinstance(value, sk.Dropout):
        return sk.Dropout(*map_arrays(function, (value.p, value.seed, value.offset, value.mask)))
    if isinstance(value, sk.SparseLabels):
        return sk.SparseLabels(*map_arrays(function, (value.indices, value.values)))
    if isinstance(value, sk.BlockMask):
        return sk.BlockMask(map_arrays(function, value.visible), value.size)
    if isinstance(value, sk.Binary):
        return sk.Binary(value.name, map_arrays(function, value.w))
    if isinstance(value, dict):
        return {name: map_arrays(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_arrays(function, item) for item in value)
    return value


def arrays_in(*values):
    arrays = []
    map_arrays(arrays.append, values)
    return arrays


class Target:
    def __getattr__(self, name):
        """`target.softmax(...)` is `target.call(sk.softmax, ...)`."""
        return functools.partial(self.call, getattr(sk, name))

    def call(self, operator, *args, **options):
        """Runs an operator, and checks that it writes to nothing but out and dropout's mask, or if it raises."""
        arrays = arrays_in(args, options)
        before = {id(owner(array)): memory_of(array).copy() for array in arrays}
        try:
            result = self.run(operator, *args, **options)
            for out in arrays_in(options.get("out"), getattr(options.get("dropout"), "mask", None)):
                if out.size:
                    np.ndarray(out.shape, out.dtype, before[id(owner(out))], byte_offset(out), out.strides)[...] = out
            return result
        finally:
            for array in arrays:
                changed = np.flatnonzero(memory_of(array) != before[id(owner(array))]) - byte_offset(array)
                assert not changed.size, f"stray writes at bytes {changed} of {array.dtype}{array.shape}"


class CpuTarget(Target):
    backend = "cpu"
    dtypes = FLOATS

    def __init__(self, isa):
        self.isa = isa
        self.name = f"cpu-{isa}"

    @contextlib.contextmanager
    def selected(self):
        sk.set_cpu_isa(self.isa)
        yield
        sk.set_cpu_isa(None)

    def run(self, operator, *args, **options):
        # Results are likely to get these blocks, in which an element that nobody writes shows as NaN.
        [np.full(min(array.nbytes, 2**24), 0xFF, np.uint8) for array in arrays_in(args, options)]
        return operator(*args, **options)

    def zeros(self, shape, dtype):
        return np.zeros(shape, dtype)

    def put(self, array):
        return array

    def peak_memory(self, work):
        """The result of work(), and by how many bytes it raised the memory in use."""

        def peak():
            return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            pytest.skip("this system cannot reset the peak of resident memory")
        start = peak()
        return work(), peak() - start


class DeviceTarget(Target):
    dtypes = (F32, F16, BF16)

    def run(self, operator, *args, **options):
        """Copies each owner's memory to the device and back, so that strides, gaps and aliases are all kept."""
        arrays = arrays_in(args, options)
        library = self.library(arrays)
        hosts = {id(owner(array)): memory_of(array) for array in arrays}
        devices = {key: library.upload(memory) for key, memory in hosts.items()}
        moved_args, moved = map_arrays(lambda array: library.view(devices[id(owner(array))], array), (args, options))
        # Results are likely to get these blocks, in which an element that nobody writes shows as NaN.
        self.soil([memory.size for memory in hosts.values()])

        def fetch(result):
            if result is None:
                return None
            if result is moved.get("out"):
                return options["out"]
            if hasattr(result, "dtype"):
                return library.download(result)
            return getattr(result, "_make", tuple)(map(fetch, result))

        try:
            return fetch(operator(*moved_args, **moved))
        finally:
            for key, host in hosts.items():
                if not np.array_equal(after := library.download(devices[key]), host):
                    host[:] = after


class CudaTarget(DeviceTarget):
    backend = "cuda"

    def __init__(self, path):
        self.path = path
        self.name = f"cuda-{path}"

    @contextlib.contextmanager
    def selected(self):
        if "cuda" not in sk.backends():
            pytest.skip("no CUDA device, or a build without CUDA")
        if self.path not in sk.cuda_paths():
            pytest.skip(f"this GPU has no {self.path} path")
        self.torch = pytest.importorskip("torch")
        sk.set_cuda_path(self.path)
        yield
        sk.set_cuda_path(None)

    def library(self, arrays):
        return CupyArrays() if any(stride < 0 for array in arrays for stride in array.strides) else TorchArrays()

    def soil(self, sizes):
        [self.torch.full((size,), 0xFF, dtype=self.torch.uint8, device="cuda") for size in sizes]

    def zeros(self, shape, dtype):
        return self.torch.zeros(shape, dtype=getattr(self.torch, np.dtype(dtype).name), device="cuda")

    def put(self, array):
        library = TorchArrays()
        return library.view(library.upload(memory_of(array)), array)

    def peak_memory(self, work):
        self.torch.cuda.reset_peak_memory_stats()
        start = self.torch.cuda.memory_allocated()
        return work(), self.torch.cuda.max_memory_allocated() - start


class OpenClTarget(DeviceTarget):
    """pyopencl arrays on the first OpenCL device."""

    backend = "opencl"

    def __init__(self, name, **limits):
        self.name = name
        self.limits = limits

    @contextlib.contextmanager
    def selected(self):
        if "opencl" not in sk.backends():
            pytest.skip("no OpenCL device, or a build without OpenCL")
        sk.set_opencl_limits(**self.limits)
        yield
        sk.set_opencl_limits()

    def library(self, arrays):
        return pyopencl_arrays()

    def soil(self, sizes):
        """The allocator fills every new buffer."""

    def run(self, operator, *args, **options):
        def resolve(value):
            return pyopencl_arrays().view(value.memory, value) if isinstance(value, BufferStandIn) else value

        return super().run(operator, *map(resolve, args), **{name: resolve(value) for name, value in options.items()})

    def zeros(self, shape, dtype):
        return pyopencl_arrays().zeros(shape, dtype)

    def put(self, array):
        return array


TARGETS = [
    *map(CpuTarget, sk.cpu_isas()),
    *map(CudaTarget, ("hopper", "ampere", "plain")),
    OpenClTarget("opencl-full"),
    OpenClTarget("opencl-small", max_group_size=256, max_local_memory=16384),
]
BEST_CPU = f"cpu-{sk.get_cpu_isa()}"

one_of_each_backend = pytest.mark.targets(BEST_CPU, "cuda-plain", "opencl-full")
