import jax
import pytest


@pytest.fixture(autouse=True)
def jax_device(device):
    """Runs each test on the CPU and on CUDA."""
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        yield
