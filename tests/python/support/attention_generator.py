"""Seeded random attention problems, in families that each lead to other kernels."""

import functools
import math
import random

import numpy as np

import seqkern as sk
from support.accuracy import BF16, F16, F32, F64, lowest, normal
from support.attention_problem import ROUTES, Problem, unseen_keys
from support.attention_reference import Attention
from support.layouts import ALIGNED, ASCENDING, lay_out

TILE_EDGES = (16, 32, 48, 64, 96, 128, 176, 192, 256, 384, 512, 640)
FAST_CHANNELS = (64, 64, 80, 96, 128, 128, 256)
INTEGERS = (np.int16, np.int32, np.int64)

# Keeps the reference, which holds several float64 arrays of this many elements, to some tens of milliseconds.
MAX_ELEMENTS = 700_000


def token_count(draw, most):
    if draw.random() < 0.4:
        return draw.randint(1, most)
    return draw.choice([edge for edge in TILE_EDGES if edge <= most]) + draw.choice((-1, 0, 0, 1))


def _small(draw):
    return draw.randint(1, 40), draw.randint(1, 40), draw.randint(1, 40), draw.randint(1, 40)


def _tiles(draw):
    return token_count(draw, 400), token_count(draw, 700), draw.randint(1, 140), draw.randint(1, 140)


def _wide(draw):
    channels = [draw.choice((draw.randint(1, 600) | 1, draw.randint(100, 1023), 512, 1024)) for _ in range(2)]
    return token_count(draw, 100), token_count(draw, 200), *channels


def _fast(draw):
    queries = token_count(draw, 700)
    channels = draw.choice(FAST_CHANNELS if draw.random() < 0.85 else range(8, 257, 8))
    value_channels = channels if draw.random() < 0.8 else draw.choice(FAST_CHANNELS)
    return queries, draw.choice((queries, token_count(draw, 700))), channels, value_channels


def _decode(draw):
    channels = draw.choice((*FAST_CHANNELS, 40, 37))
    keys = draw.choice((draw.randint(300, 6000), 1024, 2049, 4096))
    return draw.choice((1, 1, 1, 2, 3, 5, 8)), keys, channels, draw.choice((channels, channels, 64))


# By family: what draws (Tq, Tk, D, Dv), the types, the layouts, and the numbers of query heads per key head.
FAMILIES = {
    "small": (_small, (F64, F32, F16, BF16), ASCENDING, (1, 1, 2, 3)),
    "tiles": (_tiles, (F64, F32, F32, F16, BF16), ASCENDING, (1, 1, 2, 3)),
    "wide": (_wide, (F64, F32, F16, BF16), ASCENDING, (1, 2)),
    "fast": (_fast, (BF16, BF16, BF16, F16, F16, F32), ALIGNED, (1, 1, 2, 4)),
    "decode": (_decode, (BF16, BF16, F16, F32, F64), ALIGNED, (1, 2, 4, 7, 8, 32)),
}


def random_mask(rng, shape, dtype, hidden=0.2):
    visible = rng.random(shape) >= hidden
    return (
        np.asarray(visible) if dtype == np.bool_ else np.where(visible, normal(rng, shape, F64), -np.inf).astype(dtype)
    )


def _mask(draw, rng, scores, dtype):
    shape = [draw.choice((size, size, 1)) for size in scores[:3]] + [scores[3]]
    mask = random_mask(rng, shape[draw.randrange(4) :], draw.choice((np.bool_, dtype, F32)), draw.choice((0, 0.2, 0.7)))
    return lay_out(mask, draw.choice(("dense", draw.choice(ASCENDING))))


def _block_mask(draw, rng, scores):
    size = [draw.choice((1, 5, 16, 64, 100, 128)) for _ in range(2)]
    shape = [draw.choice((count, 1)) for count in scores[:2]] + [-(-scores[2 + n] // size[n]) for n in range(2)]
    return sk.BlockMask(lay_out(rng.random(shape) < 0.7, draw.choice(ASCENDING)), tuple(size))


def _distance_bias(draw, rng, heads, dtype):
    shape = draw.choice((heads, 1)), 2 * draw.choice((3, 32, 200)) + 1
    return random_mask(rng, shape, draw.choice((dtype, F32)), draw.choice((0, 0, 0.3)))


def _per_item(draw, values):
    return draw.choice((values, np.array(values, draw.choice(INTEGERS))))


def random_dropout(draw):
    return sk.Dropout(draw.choice((0.1, 0.3, 0.5)), draw.getrandbits(63), draw.getrandbits(40))


def wild_value(seed, dtype):
    """For what no score uses."""
    return (np.nan, np.nan, np.inf, lowest(dtype))[seed % 4]


def _options(draw, rng, scores, channels, dtype):
    batch, heads, queries, keys = scores
    unit = 1 / math.sqrt(channels)

    def side():
        return draw.choice((None, draw.randint(1, 20), draw.randint(0, keys), 64, 128))

    def offset():
        return draw.choice((0, draw.randint(-queries // 2, keys)))

    def scale():
        vector = (unit * rng.uniform(-1.5, 1.5, channels)).astype(draw.choice((F32, dtype)))
        return draw.choice((unit * draw.uniform(0.2, 1.5), -unit, lay_out(vector, draw.choice(ASCENDING))))

    makers = {
        "mask": lambda: _mask(draw, rng, scores, dtype),
        "scale": scale,
        "softcap": lambda: draw.choice((0.75, 2, 5.5, 30, 50)),
        "causal": lambda: True,
        "window": lambda: draw.choice((side(), (side(), side()))),
        "q_offset": lambda: draw.choice((offset(), _per_item(draw, [offset() for _ in range(batch)]))),
        "kv_lengths": lambda: _per_item(
            draw, [draw.choice((keys, *rng.integers(0, keys, 3).tolist())) for _ in range(batch)]
        ),
        "dropout": lambda: random_dropout(draw),
    }
    chance = draw.choice((0.1, 0.3, 0.3, 0.6))
    options = {name: make() for name, make in makers.items() if draw.random() < chance}
    # These lead to general kernels, and so are rarer.
    makers = {
        "mask": lambda: _block_mask(draw, rng, scores),
        "distance_bias": lambda: _distance_bias(draw, rng, heads, dtype),
        "sinks": lambda: (math.log(keys) + rng.standard_normal(heads)).astype(draw.choice((dtype, F32))),
    }
    return options | {name: make() for name, make in makers.items() if draw.random() < chance / 2}


@functools.lru_cache(maxsize=2)
def random_problem(family, seed, dtypes):
    """f32 stands in for a type that is not among `dtypes`."""
    draw, rng = random.Random(f"{family} {seed}"), np.random.default_rng(seed)
    draw_sizes, types, layouts, groups = FAMILIES[family]
    dtype = draw.choice(types)
    dtype = dtype if dtype in dtypes else F32
    while True:
        queries, keys, channels, value_channels = draw_sizes(draw)
        batch, kv_heads = draw.randint(1, 3), draw.randint(1, 3)
        heads = kv_heads * draw.choice(groups)
        if batch * heads * keys * max(queries, channels // 8) <= MAX_ELEMENTS:
            break
    kv_shape = (1 if draw.random() < 0.2 else batch, kv_heads, keys)
    q = normal(rng, (batch, heads, queries, channels), dtype)
    k, v = normal(rng, (*kv_shape, channels), dtype), normal(rng, (*kv_shape, value_channels), dtype)

    options = _options(draw, rng, (batch, heads, queries, keys), channels, dtype)
    if "kv_lengths" in options and options.keys() & {"causal", "window", "distance_bias"}:
        options.setdefault("q_offset", ("last", keys - queries)[seed % 2])
    unseen = unseen_keys(Attention, q[..., :0], k[..., :0], v[..., :0], options)
    k[unseen] = v[unseen] = wild_value(seed, dtype)

    names = list(Problem(q, k, v, **options).differentiable)
    return Problem(
        *(lay_out(array, draw.choice(layouts)) for array in (q, k, v)),
        with_dlse=draw.random() < 0.3,
        wanted=tuple(names if draw.random() < 0.75 else draw.sample(names, draw.randint(1, 2))),
        deterministic=draw.random() < 0.3,
        layout=draw.choice(layouts),
        route=ROUTES[seed % len(ROUTES)],
        **options,
    )
