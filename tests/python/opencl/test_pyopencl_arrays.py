"""pyopencl arrays, their queues, and the choice of a device."""

import os
import subprocess
import sys

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F32, RESULT_TOLERANCE, assert_close
from support.attention_problem import random_qkv
from support.attention_reference import Attention
from support.execution import assert_passes_in_a_fork
from support.layouts import blank
from support.opencl import pyopencl_arrays

pytestmark = pytest.mark.skipif("opencl" not in sk.backends(), reason="no OpenCL device, or a build without OpenCL")
cl = pytest.importorskip("pyopencl")
cl_array = pytest.importorskip("pyopencl.array")

QKV = random_qkv(F32)


@pytest.fixture
def queue():
    return pyopencl_arrays().queue


@pytest.fixture
def qkv(queue):
    return [cl_array.to_device(queue, array) for array in QKV]


def assert_attention(found, **options):
    assert_close("out", found, Attention(*QKV, **options).out, RESULT_TOLERANCE[F32])


def test_a_result_has_the_queue_and_the_allocator_of_the_first_array(queue, qkv):
    tools = pytest.importorskip("pyopencl.tools")
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    out = sk.attention(cl_array.to_device(queue, QKV[0], allocator=pool), *qkv[1:])
    assert (type(out), out.queue, out.allocator) == (cl_array.Array, queue, pool)
    assert_attention(out.get())


def test_another_queue_sees_the_result(queue, qkv):
    assert_attention(sk.attention(*qkv).get(cl.CommandQueue(queue.context)))


def test_the_work_of_another_queue_comes_first(queue, qkv):
    other = cl.CommandQueue(queue.context)
    v = cl_array.to_device(other, np.zeros_like(QKV[2]))
    cl.enqueue_copy(other, v.data, QKV[2], is_blocking=False)
    assert_attention(sk.attention(*qkv[:2], v).get())


def test_small_arguments_may_be_on_either_side(queue, qkv):
    lengths = np.array([100, 7])
    assert_attention(sk.attention(*qkv, kv_lengths=lengths).get(), kv_lengths=lengths)
    assert_attention(sk.attention(*QKV, kv_lengths=cl_array.to_device(queue, lengths)), kv_lengths=lengths)
    strided = cl_array.to_device(queue, lengths.repeat(2))[1::2]
    assert_attention(sk.attention(*QKV, kv_lengths=strided), kv_lengths=lengths)


def test_an_overlap_through_a_sub_buffer_is_found(queue, qkv):
    q, k, v = qkv
    out = cl_array.Array(queue, q.shape, F32, data=k.data.get_sub_region(4096, q.nbytes))
    with pytest.raises(ValueError, match="out overlaps k"):
        sk.attention(q, k, v, out=out)


def test_bad_arrays_are_named(queue, qkv):
    q, k, v = qkv
    foreign = cl_array.to_device(cl.CommandQueue(cl.Context([queue.device])), QKV[1])
    too_long = cl_array.Array(queue, k.shape, F32, data=k.data, offset=4)
    past_its_part = cl_array.Array(queue, q.shape, F32, data=cl_array.empty_like(q).data.get_sub_region(0, 128))
    read_only = cl_array.Array(queue, q.shape, F32, data=cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, q.nbytes))
    for arguments, options, error, message in (
        (qkv, {"out": past_its_part}, ValueError, "out is not inside a buffer"),
        (qkv, {"out": read_only}, ValueError, "out is read-only"),
        (QKV, {"kv_lengths": q.with_queue(None)}, ValueError, "kv_lengths has no queue"),
        ((q.with_queue(None), k, v), {}, ValueError, "q has no queue"),
        ((q, QKV[1], v), {}, ValueError, "k is on cpu, expected opencl:0"),
        ((QKV[0], k, v), {}, ValueError, "k is a pyopencl array"),
        ((q, foreign, v), {}, ValueError, "k is not inside a buffer of the queue's context"),
        ((q, too_long, v), {}, ValueError, "k is not inside a buffer"),
        ((q, cl_array.empty(queue, k.shape, np.complex64), v), {}, TypeError, "k has type complex64"),
        (qkv, {"backend": "cpu"}, ValueError, "the first array is on opencl:0"),
    ):
        with pytest.raises(error, match=f"^attention: {message}"):
            sk.attention(*arguments, **options)
    assert_attention(sk.attention(*qkv).get())


def test_a_scalar_of_another_context_is_refused(queue, qkv):
    p = cl_array.to_device(cl.CommandQueue(cl.Context([queue.device])), np.float32([0.5]))
    with pytest.raises(ValueError, match="a buffer of the queue's context"):
        sk.attention(*qkv, dropout=sk.Dropout(p, seed=1))


def on_host_memory(queue, array):
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=array)
    return cl_array.Array(queue, array.shape, F32, data=buffer)


def test_a_buffers_host_memory_is_free_once_the_call_returns(queue, qkv):
    memory = QKV[0].copy()
    out = sk.attention(on_host_memory(queue, memory), *qkv[1:])
    memory[...] = np.nan
    assert_attention(out.get())


def test_host_memory_in_a_buffer_must_be_aligned(queue, qkv):
    with pytest.raises(ValueError, match=r"CL_MEM_USE_HOST_PTR\), expected a multiple of 16"):
        sk.attention(on_host_memory(queue, blank(QKV[0].shape, F32, "misaligned")), *qkv[1:])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_does_not_hang():
    def in_child():
        with pytest.raises(RuntimeError, match="this process was forked"):
            sk.attention(*QKV, backend="opencl")
        assert_attention(sk.attention(*QKV))

    assert_attention(sk.attention(*QKV, backend="opencl"))
    assert_passes_in_a_fork(in_child)


def test_a_result_larger_than_the_device_allows_is_named(queue, qkv):
    limit = sk.opencl_devices()[0].max_buffer
    q = cl_array.Array(queue, (2, 2, limit, 64), F32, strides=(0, 0, 0, 4), data=qkv[0].data)
    with pytest.raises(MemoryError, match=f"allows {limit} bytes in one buffer"):
        sk.attention(q, *qkv[1:])


def test_the_choice_of_a_device():
    last = sk.opencl_devices()[-1].ordinal
    sk.set_opencl_device(last)
    try:
        assert sk.get_opencl_device() == last
        assert_attention(sk.attention(*QKV, backend="opencl"))
        with pytest.raises(RuntimeError, match=f"ordinal is {last + 1}"):
            sk.set_opencl_device(last + 1)
    finally:
        sk.set_opencl_device(None)
    assert sk.get_opencl_device() == 0


def test_limits_below_the_least_are_refused():
    with pytest.raises(ValueError, match="max_local_memory is 1024, expected at least 16384"):
        sk.set_opencl_limits(max_local_memory=1024)


def test_without_a_driver_the_back_end_is_missing(tmp_path):
    code = "import numpy, seqkern as sk; print(sk.backends()); sk.softmax(numpy.ones(3), backend='opencl')"
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert "cpu" in done.stdout
    assert "opencl" not in done.stdout
    assert "RuntimeError: softmax: the opencl back end is missing" in done.stderr
