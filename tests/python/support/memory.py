"""The memory of this process: how much it has, and calls under a cap on it. Needs no PyTorch."""

import ctypes
import gc
import resource
import sys
from pathlib import Path

import seqkern as sk
from support.workloads import assert_all_equal, make_input


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def mapped_and_resident_bytes():
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


def usage():
    """Gives the resident bytes, the bytes that malloc has handed out, and the number of Python's blocks."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    gc.collect()
    return mapped_and_resident_bytes()[1], mallinfo().in_use, sys.getallocatedblocks()


def count_refusals(workload, wrap=lambda x: x):
    """Raises a cap on the address space until the workload fits, so that its allocations fail one after another."""
    sk.set_num_threads(3)
    x = wrap(make_input(4096))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = mapped_and_resident_bytes()[0]
    for refusals in range(256):
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (refusals + 1) * 2**18, limits[1]))
        try:
            found = workload(x)
        except MemoryError:
            continue
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert_all_equal(found, workload(x))
        return refusals
    raise AssertionError("the workload does not fit in 64 MiB")
