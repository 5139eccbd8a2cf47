"""Time attention's forward and backward under `jax.jit`, beside `jax.nn.dot_product_attention` on JAX's first device.

The peer is XLA's own code on a CPU, and cuDNN on a GPU. A ratio is its time over ours: the median over paired turns,
and then its quartiles. Memory is what XLA sets aside beyond the inputs and the results, ours and then the peer's.
"""

import argparse
import statistics
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqkern.jax import dot_product_attention

# Batch, tokens, query heads, key heads, channels, and whether it is causal.
CPU_SHAPES = [
    (1, 2048, 12, 12, 64, True),
    (1, 1024, 16, 4, 128, True),
    (4, 512, 12, 12, 64, False),
    (8, 197, 12, 12, 64, False),
]
GPU_SHAPES = [
    (2, 8192, 32, 8, 128, True),
    (4, 4096, 16, 16, 128, False),
    (8, 2048, 16, 16, 64, True),
    (32, 512, 12, 12, 64, False),
]


def compiled_step(attention: Any, arrays: list[jax.Array]) -> Any:
    """Compile a function of (q, k, v, dout) that gives the result and three gradients."""

    def step(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, *pull_back(dout)

    return jax.jit(step).lower(*arrays).compile()


def seconds_of(step: Any, arrays: list[jax.Array], calls: int) -> float:
    """Time one call among several that are queued together, as in a training loop."""
    start = time.perf_counter()
    for _ in range(calls):
        results = step(*arrays)
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / calls


def race(shape: tuple[int, ...], dtype: str, turns: int, on_gpu: bool) -> tuple[str, ...]:
    """Return the cells of a row."""
    batch, tokens, heads, kv_heads, channels, causal = shape
    rng = np.random.default_rng(0)
    sizes = [(batch, tokens, count, channels) for count in (heads, kv_heads, kv_heads, heads)]
    arrays = [jnp.asarray(rng.standard_normal(size, np.float32), dtype) for size in sizes]
    peer = partial(jax.nn.dot_product_attention, implementation="cudnn" if on_gpu else "xla")
    steps = [
        compiled_step(partial(function, is_causal=bool(causal)), arrays) for function in (dot_product_attention, peer)
    ]
    for found, expected in zip(*(jax.device_get(step(*arrays)) for step in steps), strict=True):
        found, expected = (x[0].astype(np.float32) for x in (found, expected))
        assert abs(found - expected).max() < (1e-4 if dtype == "float32" else 4e-2) * abs(expected).max()
    _warm_up, *times = [[seconds_of(step, arrays, 10 if on_gpu else 1) for step in steps] for _ in range(turns + 1)]
    low, ratio, high = statistics.quantiles(theirs / ours for ours, theirs in times)
    return (
        f"{batch} x {tokens:,}, {heads}/{kv_heads} heads of {channels}{', causal' * causal}",
        dtype,
        f"{1e3 * statistics.median(ours for ours, _ in times):.3g} ms",
        f"{ratio:.2f} ({low:.2f} to {high:.2f})",
        ", ".join(f"{step.memory_analysis().temp_size_in_bytes / 2**20:.0f}" for step in steps),
    )


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16"], help="cuDNN has no float32")
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    on_gpu = jax.default_backend() == "gpu"
    print("| Shape | Type | Time | Ratio | MiB |\n" + "| --- " * 5 + "|")
    for shape in GPU_SHAPES if on_gpu else CPU_SHAPES:
        print(f"| {' | '.join(race(shape, arguments.dtype, arguments.turns, on_gpu))} |", flush=True)


if __name__ == "__main__":
    main()
