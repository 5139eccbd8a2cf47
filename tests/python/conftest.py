"""One suite for all back ends: a test that takes `target` runs on each CPU instruction set, each CUDA path, and
OpenCL with the device's own limits and with those of a small one.

`-k cpu-avx2`, `-k cuda` or `-k opencl-small` selects among them.
"""

import gc
import os

# The references are small products, on which BLAS threads would only spin against the kernels and other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# OpenMP's idle threads would spin on the cores that other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# JAX would take three quarters of a GPU from the tests that follow.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# ONNX Runtime would report its use over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest

import seqkern as sk
from support.accuracy import FLOATS
from support.targets import TARGETS


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    # Being the last parameter, the target varies fastest, so that neighbouring tests can share a reference.
    has_own = any(
        "target" in marker.args[0]
        for marker in metafunc.definition.iter_markers("parametrize")
        if isinstance(marker.args[0], tuple)
    )
    if "target" in metafunc.fixturenames and not has_own:
        marker = metafunc.definition.get_closest_marker("targets")
        chosen = [target for target in TARGETS if not marker or target.name.startswith(marker.args)]
        metafunc.parametrize("target", chosen, ids=[target.name for target in chosen], indirect=True)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would go through all tests, and all of PyTorch and transformers.


def pytest_sessionfinish():
    gc.unfreeze()  # Or native modules would report their objects as leaked.


def pytest_configure(config):
    config.addinivalue_line("markers", "targets(*prefixes): run only on the targets whose names start so")


@pytest.fixture
def target(request):
    with request.param.selected():
        yield request.param


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request, target):
    if request.param not in target.dtypes:
        pytest.skip(f"{target.name} has no {request.param}")
    return request.param


@pytest.fixture
def cuda():
    if "cuda" not in sk.backends():
        pytest.skip("the CUDA back end is not usable here")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def opencl_only_on_gpus(target):
    if target.name.startswith("opencl") and not sk.opencl_devices()[0].is_gpu:
        pytest.skip("too slow for OpenCL on a processor")


@pytest.fixture
def restore_threads():
    count = sk.get_num_threads()
    yield
    sk.set_num_threads(count)
