"""Time attention on pages in random order beside the same keys in order, or on 8-bit keys beside wider ones.

    python bench/paged.py --backend cpu --sizes 1 16
    python bench/paged.py --backend cuda --cache float8_e4m3fn int8 --scales tensor token --sizes 16

The method is that of `seqkern bench`. A ratio is the yardstick's time over that of the row: the median over paired
turns, and then its quartiles. With --cache, the yardstick has keys of the queries' type that lie in the same way.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from yardstick import Comparison, parser_for

import seqkern as sk
from seqkern.cli._problems import Call, Inputs

HEADS, KV_HEADS, CHANNELS = 32, 8, 128
SHAPES = ((1, 1, 2048), (1, 1, 32_768), (8, 1, 4096), (1, 16, 4096), (1, 256, 2048))  # Items, queries and keys.
CACHE_SHAPES = ((1, 1, 16_384), (1, 1, 32_768), (32, 1, 4096), (1, 256, 2048))
LARGEST = {"int8": 127, "float8_e4m3fn": 448}
SCALED_AXES = {"tensor": (0, 1, 2, 3), "head": (0, 2, 3), "token": (3,)}  # Those that share a scale.


def make_inputs(shape: Sequence[int], size: int, heads_first: bool, **kind: Any) -> Inputs:
    """Make keys and values in order, and with a `size` the same in a pool, with their heads or their tokens first."""
    items, queries, keys = shape
    inputs = {"q": torch.randn(items, HEADS, queries, CHANNELS, **kind)}
    if size:
        order = torch.randperm(items * keys // size, device=kind["device"])
        inputs["pages"] = order.argsort().view(items, -1).int()
        inputs["kv_lengths"] = torch.full((items,), keys, dtype=torch.int32, device=kind["device"])
    for name in "kv":
        forms = {name: torch.randn(items, keys, KV_HEADS, CHANNELS, **kind)}
        forms |= {f"{name}_pool": forms[name].view(-1, size, KV_HEADS, CHANNELS)[order]} if size else {}
        for key, x in forms.items():
            inputs[key] = x.transpose(1, 2).contiguous() if heads_first else x.transpose(1, 2)
    return inputs


def make_8_bit_inputs(cache: str, scales: str, *layout: Any, **kind: Any) -> Inputs:
    """Add rounded keys and values with their scales, and give the wide ones the same numbers."""
    inputs = make_inputs(*layout, **kind)
    for name in "kv":
        wide = inputs[name] = inputs.pop(f"{name}_pool", inputs[name])
        scale = wide.abs().amax(SCALED_AXES[scales], keepdim=True).float() / LARGEST[cache]
        narrow = ((wide / scale).round() if cache == "int8" else wide / scale).to(getattr(torch, cache))
        wide.copy_(narrow.float() * scale)
        inputs |= {f"{name}_8": narrow, f"{name}_scale": scale.squeeze(3)}
    return inputs


def bind(suffix: str, names: tuple[str, ...], inputs: Inputs, **options: Any) -> Call:
    """Read the keys and values whose names end in `suffix`, with those of the named options that the inputs have."""
    options |= {name: inputs[name] for name in names if name in inputs}
    return partial(sk.attention, inputs["q"], inputs[f"k{suffix}"], inputs[f"v{suffix}"], causal=True, **options)


def compare_pages(arguments: argparse.Namespace) -> None:
    """Give the yardstick no lengths, which is its fastest form."""
    table = Comparison(arguments, "Items x queries : keys", "Page size", "In a page")
    paged = partial(bind, "_pool", ("pages", "kv_lengths"), batch_invariant=arguments.invariant)
    for shape, size, heads_first in product(arguments.shape or SHAPES, arguments.sizes, (True, False)):
        cells = "{} x {} : {:,} | ".format(*shape) + f"{size} | {'heads' if heads_first else 'tokens'} first"
        make = partial(make_inputs, shape, size, heads_first, **table.kind)
        table.add(cells, make, paged, partial(bind, "", ()), agree=True)


def compare_caches(arguments: argparse.Namespace) -> None:
    """Put the tokens first in a page, and the heads first in keys that lie in order."""
    table = Comparison(arguments, "Items x queries : keys", "Page size", "Cache", "A scale for each")
    narrow = partial(bind, "_8", ("pages", "kv_lengths", "k_scale", "v_scale"), batch_invariant=arguments.invariant)
    rows = product(arguments.shape or CACHE_SHAPES, arguments.sizes, arguments.cache, arguments.scales)
    for shape, size, cache, scales in rows:
        cells = "{} x {} : {:,} | ".format(*shape) + f"{size or 'in order'} | {cache} | {scales}"
        make = partial(make_8_bit_inputs, cache, scales, shape, size, not size, **table.kind)
        table.add(cells, make, narrow, partial(bind, "", ("pages", "kv_lengths")), agree=True)


def main() -> None:
    """Print a Markdown table."""
    parser = parser_for(__doc__)
    sizes = "keys in a page, each a power of two; with --cache, 0 for keys in order"
    parser.add_argument("--sizes", type=int, nargs="+", default=[16], help=sizes)
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("ITEMS", "QUERIES", "KEYS"))
    parser.add_argument("--invariant", action="store_true", help="read the pages under batch_invariant")
    parser.add_argument("--cache", nargs="+", choices=LARGEST, help="the types of 8-bit keys")
    parser.add_argument("--scales", nargs="+", default=["token"], choices=SCALED_AXES, help="what has a scale")
    arguments = parser.parse_args()
    if not arguments.cache and 0 in arguments.sizes:
        parser.error("a size of 0 needs --cache")
    (compare_caches if arguments.cache else compare_pages)(arguments)


if __name__ == "__main__":
    main()
