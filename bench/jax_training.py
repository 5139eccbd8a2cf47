"""Time attention's forward and backward under `jax.jit`, beside `jax.nn.dot_product_attention` on JAX's first device.

    MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000 python bench/jax_training.py

Those settings make glibc keep freed memory, so that neither side is timed on page faults.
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


def jitted_step(attention: Any) -> Any:
    """Make a function of (q, k, v, dout) that gives the result and three gradients."""

    def step(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, *pull_back(dout)

    return jax.jit(step)


@jax.jit
def largest_difference(found: list[jax.Array], expected: list[jax.Array]) -> jax.Array:
    """Compare each pair as a share of its largest value."""
    return jnp.stack([abs(a - b).max() / abs(b).max() for a, b in zip(found, expected, strict=True)]).max()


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
    sizes = [(batch, tokens, count, channels) for count in (heads, kv_heads, kv_heads, heads)]
    arrays = [jax.random.normal(jax.random.key(seed), size).astype(dtype) for seed, size in enumerate(sizes)]
    peer = partial(jax.nn.dot_product_attention, implementation="cudnn" if on_gpu else "xla")
    steps = [jitted_step(partial(function, is_causal=bool(causal))) for function in (dot_product_attention, peer)]
    memories = [step.lower(*arrays).compile().memory_analysis().temp_size_in_bytes for step in steps]
    assert largest_difference(*(step(*arrays) for step in steps)) < (1e-4 if dtype == "float32" else 4e-2)
    _warm_up, *times = [[seconds_of(step, arrays, 10 if on_gpu else 1) for step in steps] for _ in range(turns + 1)]
    low, ratio, high = statistics.quantiles(theirs / ours for ours, theirs in times)
    return (
        f"{batch} x {tokens:,}, {heads}/{kv_heads} heads of {channels}{', causal' * causal}",
        dtype,
        f"{1e3 * statistics.median(ours for ours, _ in times):.3g} ms",
        f"{ratio:.2f} ({low:.2f} to {high:.2f})",
        ", ".join(f"{memory / 2**20:.0f}" for memory in memories),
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
