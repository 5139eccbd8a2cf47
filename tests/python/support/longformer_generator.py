"""Seeded random Longformer problems, in families that each lead to other kernels."""

import functools
import math
import random

import numpy as np

from support.accuracy import BF16, F16, F32, F64, lowest
from support.attention_generator import INTEGERS, random_dropout, token_count, wild_value
from support.attention_problem import ROUTES
from support.layouts import ALIGNED, ASCENDING, lay_out
from support.longformer_problem import LongformerProblem, random_inputs
from support.longformer_reference import TWINS
from support.targets import HostArray

# A problem has several items or heads only while its score matrices together stay below this.
MAX_SCORES = 300_000

# By family: what draws (S, D), the types, and the layouts.
FAMILIES = {
    "small": (lambda draw: (draw.randint(1, 40), draw.randint(2, 40)), (F64, F32, F16, BF16), ASCENDING),
    "tiles": (lambda draw: (token_count(draw, 300), draw.randint(2, 140)), (F64, F32, F32, F16, BF16), ASCENDING),
    "fast": (lambda draw: (token_count(draw, 400), 64), (BF16, F16), ALIGNED),
    "wide": (lambda draw: (token_count(draw, 300), draw.choice((80, 96, 128, 128, 256))), (BF16, F16, F32), ALIGNED),
    "long": (lambda draw: (draw.randint(513, 900), draw.choice((64, 64, 64, 128))), (BF16, BF16, F16, F32), ALIGNED),
}


def _some_tokens(draw, tokens, count):
    """Marks `count` tokens: at the front, at the end, in one run, or scattered."""
    count = min(count, tokens)
    start = draw.choice((0, tokens - count, draw.randint(0, tokens - count), None, None))
    chosen = draw.sample(range(tokens), count) if start is None else range(start, start + count)
    return np.isin(np.arange(tokens), chosen)


def _globals(draw, tokens):
    few, edge, many = draw.randint(1, 20), draw.choice((16, 17, 32, 64, 65, 128)), draw.randint(129, 300)
    return _some_tokens(draw, tokens, draw.choice((0, 1, few, few, few, few % tokens, edge, edge, many, tokens)))


def _padding(draw, tokens):
    most = draw.choice((tokens // 8, tokens // 2, tokens // 2, tokens))
    return _some_tokens(draw, tokens, tokens if draw.random() < 0.08 else draw.randint(0, most))


def _as_numbers(draw, flags):
    """In a boolean or integer type. Any value but 0 is true, even one whose low byte is 0."""
    dtype = draw.choice((np.bool_, np.bool_, np.bool_, np.uint8, np.int8, *INTEGERS))
    return flags if dtype == np.bool_ else flags * dtype(draw.choice((1, 1, 2 ** (np.iinfo(dtype).bits - 2))))


def _mask(draw, padding, dtype):
    if draw.random() < 0.6:
        return _as_numbers(draw, ~padding)
    dtype = draw.choice((dtype, F32))
    return np.where(padding, draw.choice((-1, -10000, lowest(dtype), -np.inf)), draw.choice((0.0, -0.0))).astype(dtype)


def _placed(draw, table):
    """As lists, as an array on the host, or as one on the target's device."""
    place = draw.choice(("lists", "host", "device", "device", "device"))
    if place == "lists":
        return table.tolist()
    table = lay_out(table, draw.choice(("dense", draw.choice(ASCENDING))))
    return table.view(HostArray) if place == "host" else table


def _window(draw, tokens):
    usual = draw.choice((16, 32, 64, 128, 256))
    return draw.choice(
        (0, 1, draw.randint(2, 20), draw.randint(0, tokens), tokens // 3, usual, usual, usual - 1, tokens, 2**63 - 1)
    )


@functools.lru_cache(maxsize=2)
def random_problem(family, seed, dtypes):
    """f32 stands in for a type that is not among `dtypes`."""
    draw = random.Random(f"longformer {family} {seed}")
    draw_sizes, types, layouts = FAMILIES[family]
    dtype, (tokens, channels) = draw.choice(types), draw_sizes(draw)
    dtype = dtype if dtype in dtypes else F32
    batch = min(draw.randint(1, 3), max(MAX_SCORES // tokens**2, 1))
    heads = min(draw.randint(1, 3), max(MAX_SCORES // tokens**2 // batch, 1))

    options = {"window": _window(draw, tokens)}
    is_global = padding = np.zeros((batch, tokens), bool)
    if draw.random() < 0.9:
        is_global = np.array([_globals(draw, tokens) for _ in range(batch)])
        options["is_global"] = _placed(draw, _as_numbers(draw, is_global))
    if draw.random() < 0.6:
        padding = np.array([_padding(draw, tokens) for _ in range(batch)])
        options["mask"] = _placed(draw, _mask(draw, padding, dtype))
    if draw.random() < 0.25:
        options["scale"] = draw.choice((-1, draw.uniform(0.2, 1.5))) / math.sqrt(channels)
    if draw.random() < 0.25:
        options["dropout"] = random_dropout(draw)

    twins = draw.choice((TWINS, [name for name in TWINS if draw.random() < 0.5]))
    rows = (is_global & ~padding).sum(1).max() + draw.choice((0, 0, 1, 9, tokens))
    rows = rows if "global_q" in twins and draw.random() < 0.5 else None
    sizes = {"batch": batch, "heads": heads, "tokens": tokens, "channels": channels}
    options |= random_inputs(dtype, **sizes, twins=twins, compact_rows=rows)
    names = ["q", "k", "v", *twins]
    for name in names:
        if name != "global_q" or rows is None:
            options[name].swapaxes(1, 2)[padding] = wild_value(seed, dtype)
    return LongformerProblem(
        **options | {name: lay_out(options[name], draw.choice(layouts)) for name in names},
        with_dlse=draw.random() < 0.3,
        wanted=tuple(names if draw.random() < 0.75 else draw.sample(names, draw.randint(1, 3))),
        deterministic=draw.random() < 0.3,
        layout=draw.choice(layouts),
        route=ROUTES[seed % len(ROUTES)],
    )
