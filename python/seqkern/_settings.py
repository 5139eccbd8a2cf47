"""What the machine offers, and the settings that hold for the whole process."""

from typing import NamedTuple

from seqkern import _native


class CudaDevice(NamedTuple):
    """A GPU that the CUDA back end can use. `memory` is in bytes."""

    ordinal: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory: int


class OpenClDevice(NamedTuple):
    """A device that the OpenCL back end can use. `local_memory`, `max_buffer` and `memory` are in bytes."""

    ordinal: int
    name: str
    platform: str
    is_gpu: bool
    has_f64: bool
    compute_units: int
    max_group_size: int
    local_memory: int
    max_buffer: int
    memory: int


def backends() -> list[str]:
    """Return the names that `backend=` can take on this machine."""
    return _native.backends()


def set_num_threads(n: int | None) -> None:
    """Limit the CPU back end to `n` threads. Results do not depend on the number.

    None, the default, follows OpenMP's setting, and so `OMP_NUM_THREADS` and `torch.set_num_threads`. Unless
    that variable is set, it stays within a container's CPU quota.
    """
    _native.set_num_threads(n)


def get_num_threads() -> int:
    """Return the most threads that a call on the CPU uses."""
    return _native.get_num_threads()


def cpu_isas() -> list[str]:
    """Return the instruction sets that both this build and this machine have, slowest first."""
    return _native.cpu_isas()


def set_cpu_isa(name: str | None) -> None:
    """Make the CPU back end use one of `cpu_isas()`.

    None, the default, takes the fastest that `SEQKERN_CPU_ISA` allows.
    """
    _native.set_cpu_isa(name)


def get_cpu_isa() -> str:
    """Return the instruction set that the CPU back end uses."""
    return _native.get_cpu_isa()


def cuda_devices() -> list[CudaDevice]:
    """Return the usable GPUs: none without a driver, or in a build without CUDA."""
    return [CudaDevice(*fields) for fields in _native.cuda_devices()]


def cuda_paths() -> list[str]:
    """Return the families of CUDA kernels that this machine can run, slowest first."""
    return _native.cuda_paths()


def set_cuda_path(name: str | None) -> None:
    """Keep the CUDA back end from kernels faster than one of `cuda_paths()`.

    None, the default, takes the fastest that `SEQKERN_CUDA_PATH` allows.
    """
    _native.set_cuda_path(name)


def opencl_devices() -> list[OpenClDevice]:
    """Return the devices of all OpenCL platforms, GPUs first: none without a driver, or in a build without OpenCL."""
    return [OpenClDevice(*fields) for fields in _native.opencl_devices()]


def set_opencl_device(ordinal: int | None) -> None:
    """Choose the one of `opencl_devices()` that `backend="opencl"` copies host arrays to. The default is the first.

    pyopencl arrays stay on the device of their queue.
    """
    _native.set_opencl_device(ordinal)


def get_opencl_device() -> int:
    """Return the ordinal of the device that `backend="opencl"` copies host arrays to."""
    return _native.get_opencl_device()


def set_opencl_limits(*, max_group_size: int | None = None, max_local_memory: int | None = None) -> None:
    """Run the OpenCL kernels as a smaller device would, with nothing that is particular to a vendor.

    The least are 64 work-items and 16384 bytes. Without arguments, the device's own limits hold again.
    """
    _native.set_opencl_limits(max_group_size, max_local_memory)
