"""Time attention on pages in random order beside the same keys in order.

    python bench/paged.py --backend cpu --sizes 1 16

The method is that of `seqkern bench`. A ratio is the time of the keys in order over that of the pages: the median over
paired turns, and then its quartiles.
"""

import argparse
import statistics
from functools import partial
from itertools import product
from typing import Any

import torch
from packed import runner_on

import seqkern as sk
from seqkern.cli._accuracy import relative_error
from seqkern.cli._bench.measure import Bench
from seqkern.cli._bench.race import race
from seqkern.cli._problems import Call, Contender, Inputs

HEADS, KV_HEADS, CHANNELS = 32, 8, 128
SHAPES = ((1, 1, 2048), (1, 1, 32_768), (8, 1, 4096), (1, 16, 4096), (1, 256, 2048))  # Items, queries and keys.


def make_inputs(items: int, queries: int, keys: int, size: int, heads_first: bool, **kind: Any) -> Inputs:
    """Make keys and values in order, and the same in a pool. Both have their heads or their tokens first."""
    order = torch.randperm(items * keys // size, device=kind["device"])
    inputs = {
        "q": torch.randn(items, HEADS, queries, CHANNELS, **kind),
        "pages": order.argsort().view(items, -1).int(),
        "kv_lengths": torch.full((items,), keys, dtype=torch.int32, device=kind["device"]),
    }
    for name in "kv":
        tokens = torch.randn(items, keys, KV_HEADS, CHANNELS, **kind)
        for key, x in ((name, tokens), (f"{name}_pool", tokens.view(-1, size, KV_HEADS, CHANNELS)[order])):
            inputs[key] = x.transpose(1, 2).contiguous() if heads_first else x.transpose(1, 2)
    return inputs


def bind_in_order(inputs: Inputs) -> Call:
    """Give the yardstick no lengths, which is its fastest form."""
    return partial(sk.attention, inputs["q"], inputs["k"], inputs["v"], causal=True)


def bind_paged(inputs: Inputs, **options: Any) -> Call:
    """Read the pool."""
    table = {name: inputs[name] for name in ("pages", "kv_lengths")}
    return partial(sk.attention, inputs["q"], inputs["k_pool"], inputs["v_pool"], causal=True, **table, **options)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu", choices=("cpu", "cuda", "opencl"))
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[16], help="keys in a page, each a power of two")
    parser.add_argument("--invariant", action="store_true", help="read the pages under batch_invariant")
    parser.add_argument("--budget", type=float, default=1.5, help="seconds for a row")
    arguments = parser.parse_args()
    bench = Bench(arguments.backend, 0)
    kind = {"device": bench._peer_backend, "dtype": getattr(torch, arguments.dtype)}
    binds = partial(bind_paged, batch_invariant=arguments.invariant), bind_in_order
    print("| Items x queries : keys | Page size | In a page | Time | Ratio | Quartiles |\n" + "| --- " * 6 + "|")
    for (items, queries, keys), size, heads_first in product(SHAPES, arguments.sizes, (True, False)):
        input_sets = bench._meter.input_sets(partial(make_inputs, items, queries, keys, size, heads_first, **kind))
        paged, in_order = (runner_on(bench, Contender("seqkern", bind), input_sets) for bind in binds)
        assert relative_error(paged.result, in_order.result) < 1.6e-2
        race([paged, in_order], [], arguments.budget)
        turns = zip(in_order.timing.samples, paged.timing.samples, strict=True)
        low, ratio, high = statistics.quantiles(theirs / own for theirs, own in turns)
        problem = f"{items} x {queries} : {keys:,} | {size} | {'heads' if heads_first else 'tokens'} first"
        print(f"| {problem} | {1e3 * paged.timing.median:.3g} ms | {ratio:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
