"""Time packed attention beside one dense call for each sequence, or beside a dense batch with as much work.

    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000 python bench/packed.py --backend cpu --shrink 8

Those settings make glibc keep freed memory, so that neither side is timed on page faults.
A ratio is the yardstick's time over the packed call's: the median over paired turns, and then its quartiles.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import seqkern as sk

Step = Callable[[], Any]


class Batch(NamedTuple):
    """Sequences, and the heads of their model. With `queries`, each has so many in place of one for every key."""

    name: str
    lengths: Sequence[int]
    heads: int
    kv_heads: int
    channels: int
    causal: bool
    queries: int | None = None
    against_even_batch: bool = False


def batches(shrink: int) -> Iterator[Batch]:
    """Yield the workloads, with their tokens divided by `shrink`."""
    rng = np.random.default_rng(0)
    documents = rng.lognormal(0, 0.9, 24)
    lengths = np.ceil(documents / documents.sum() * 18_796 / shrink).astype(int).tolist()
    yield Batch("24 causal documents", lengths, 32, 8, 128, causal=True)
    texts = rng.integers(8, 513, 256 // shrink).tolist()
    yield Batch(f"{len(texts)} texts of 8 to 512", texts, 12, 12, 64, causal=False)
    yield Batch(f"{2000 // shrink} texts of 16", [16] * (2000 // shrink), 12, 12, 64, causal=False)
    yield Batch("4 equal sequences", [4096 // shrink] * 4, 12, 12, 64, causal=True, against_even_batch=True)
    caches = [32_768 // shrink] + [1024 // shrink] * 31
    yield Batch("decoding 1 long among 31", caches, 32, 8, 128, causal=False, queries=1, against_even_batch=True)


def step_of(batch: Batch, shape: tuple[int, int, int], dtype: torch.dtype, trains: bool, **options: Any) -> Step:
    """Make inputs of (items, queries, keys), laid out as a projection leaves them, and return a call on them."""
    items, queries, keys = shape
    sizes = ((queries, batch.heads), (keys, batch.kv_heads), (keys, batch.kv_heads))
    qkv = [torch.randn(items, *size, batch.channels).to(dtype).transpose(1, 2).requires_grad_(trains) for size in sizes]
    dout = torch.randn_like(qkv[0])

    def step() -> Any:
        out = sk.attention(*qkv, causal=batch.causal, **options)
        return torch.autograd.grad(out, qkv, dout) if trains else out

    return step


def contenders(batch: Batch, dtype: torch.dtype, trains: bool, backend: str) -> tuple[str, Step, Step]:
    """Return the yardstick's name, its call and the packed one."""
    count, keys = len(batch.lengths), sum(batch.lengths)
    starts = {
        "q_starts": np.cumsum([0, *(batch.queries or length for length in batch.lengths)]),
        "kv_starts": np.cumsum([0, *batch.lengths]),
    }
    packed = step_of(batch, (1, int(starts["q_starts"][-1]), keys), dtype, trains, backend=backend, **starts)
    if batch.against_even_batch:
        shape = (count, batch.queries or keys // count, keys // count)
        return "an even batch", step_of(batch, shape, dtype, trains, backend=backend), packed
    each = [step_of(batch, (1, length, length), dtype, trains, backend=backend) for length in batch.lengths]
    return "a call for each", lambda: [step() for step in each], packed


def seconds_of(step: Step) -> float:
    """Time one call."""
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu", help="with any other, times include the copies from the host")
    parser.add_argument("--shrink", type=int, default=8)
    parser.add_argument("--turns", type=int, default=11)
    arguments = parser.parse_args()
    print("| Batch | Pass | Type | Time | Yardstick | Ratio | Quartiles |\n" + "| --- " * 7 + "|")
    for batch in batches(arguments.shrink):
        for trains in (False,) if batch.queries else (False, True):
            for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
                yardstick, *steps = contenders(batch, dtype, trains, arguments.backend)
                _warm_up, *turns = [list(map(seconds_of, steps)) for _ in range(arguments.turns + 1)]
                low, ratio, high = statistics.quantiles(theirs / ours for theirs, ours in turns)
                took = statistics.median(ours for _, ours in turns)
                cells = (batch.name, "training" if trains else "forward", name, f"{1e3 * took:.3g} ms", yardstick)
                print(f"| {' | '.join(cells)} | {ratio:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
