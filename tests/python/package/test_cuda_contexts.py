"""The caller's CUDA context stays current, whatever its kind. Each case has a process of its own to spoil."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from ctypes import byref, c_int, c_uint, c_void_p

import numpy as np
import pytest

import seqkern as sk

pytestmark = pytest.mark.usefixtures("cuda")
X = np.random.default_rng(0).standard_normal((2, 2, 512, 64)).astype(np.float16)


def driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def made_by(name, *arguments):
    handle = c_void_p()
    driver(name, byref(handle), *arguments)
    return handle


def current_context():
    return made_by("cuCtxGetCurrent").value


def green_context():
    """On 16 of the first device's multiprocessors."""
    whole, part = ctypes.create_string_buffer(4096), ctypes.create_string_buffer(4096)
    multiprocessors, with_default_stream = 1, 1
    driver("cuDeviceGetDevResource", 0, whole, multiprocessors)
    driver("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, 16)
    description = made_by("cuDevResourceGenerateDesc", part, 1)
    return made_by("cuCtxFromGreenCtx", made_by("cuGreenCtxCreate", description, 0, with_default_stream))


def results_of(x, **options):
    out, lse = sk.attention(x, x, x, causal=True, return_lse=True, **options)
    dv = sk.attention_backward(x, x, x, x, out, lse, causal=True, deterministic=True, **options).v
    return [out, dv, sk.softmax(x, **options), sk.matmul(x, x, trans_y=True, **options)]


def assert_right(found):
    for result, expected in zip(found, results_of(X), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-2 * np.abs(expected).max())


def under_a_green_context():
    import torch

    source = torch.tensor(X, device="cuda")
    x = torch.zeros_like(source)
    results_of(x)  # Loads the kernels, which would wait for the device.
    torch.cuda.synchronize()
    context = green_context()
    driver("cuCtxSetCurrent", context)
    torch.cuda._sleep(200_000_000)
    found = results_of(x.copy_(source))
    assert current_context() == context.value
    assert_right([result.cpu().numpy() for result in found])


def under_created_contexts():
    driver("cuInit", 0)
    for _ in range(2):  # The second must use nothing that went with the first.
        context = made_by("cuCtxCreate_v2", 0, 0)
        assert_right(results_of(X, backend="cuda"))
        assert current_context() == context.value
        driver("cuCtxDestroy_v2", context)


def with_cupy_under_a_green_context():
    import cupy

    x = cupy.asarray(X)
    cupy.cuda.runtime.deviceSynchronize()
    context = green_context()
    driver("cuCtxSetCurrent", context)
    found = results_of(x)
    assert current_context() == context.value
    assert_right([result.get() for result in found])


def without_a_context():
    def work():
        assert_right(results_of(X, backend="cuda"))
        assert current_context() is None

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()


def on_the_second_gpu():
    import torch

    assert_right([result.cpu().numpy() for result in results_of(torch.tensor(X, device="cuda:1"))])
    flags, is_active = c_uint(), c_int()
    driver("cuDevicePrimaryCtxGetState", 0, byref(flags), byref(is_active))
    assert not is_active.value


@pytest.mark.parametrize(
    "case",
    [
        under_a_green_context,
        under_created_contexts,
        with_cupy_under_a_green_context,
        without_a_context,
        on_the_second_gpu,
    ],
)
def test_a_call_leaves_contexts_as_they_were(case):
    if case is on_the_second_gpu and len(sk.cuda_devices()) < 2:
        pytest.skip("there is only one GPU")
    if case is with_cupy_under_a_green_context:
        pytest.importorskip("cupy")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(case).result(120)
