"""Paged attention: its reference, which gathers each sequence's keys first, and seeded random problems."""

import functools
import random

import numpy as np

from support.accuracy import BF16, F16, F32, F64, normal
from support.attention_generator import random_dropout, random_mask, token_count, wild_value
from support.attention_problem import Problem
from support.attention_reference import Attention, by_element, dequantized
from support.layouts import ASCENDING, lay_out
from support.packed import starts_of
from support.targets import on_host

PAGE_SIZES = (1, 3, 8, 16, 48, 256)

# Of a key in every query head. Keeps the reference to some tens of milliseconds.
MAX_ELEMENTS = 3_000_000


def each_alone(q, k, v, *, pages, kv_lengths, q_starts=None, q_offset="last", mask=None, **options):
    """Yields each sequence's place in q, its keys' pages and rows, and the reference for those keys in order."""
    mask = by_element(mask, q.shape[2], np.shape(pages)[1] * k.shape[2])
    for item, (entries, length) in enumerate(zip(np.asarray(pages), kv_lengths, strict=True)):
        rows = np.s_[item : item + 1] if q_starts is None else np.s_[:, :, q_starts[item] : q_starts[item + 1]]
        columns, tokens = np.divmod(np.arange(length), k.shape[2])
        places = entries[columns].clip(0, len(k) - 1), slice(None), tokens
        own = {"q_offset": q_offset[item] if np.ndim(q_offset) else q_offset, "first_item": item}
        if mask is not None:
            own["mask"] = mask[item % len(mask), ..., :length]
        yield rows, places, Attention(q[rows], *(x[places].swapaxes(0, 1)[None] for x in (k, v)), **own, **options)


class PagedAttention:
    """Has `Attention`'s `out`, `lse` and `unseen`. A mask has rank 4."""

    def __init__(self, q, k, v, *, k_scale=None, v_scale=None, **options):
        self.out, self.lse = np.zeros((*q.shape[:3], v.shape[3])), np.full(q.shape[:3], -np.inf)
        self.unseen = np.ones(k.shape[:3], bool)
        for rows, places, alone in each_alone(q, dequantized(k, k_scale), dequantized(v, v_scale), **options):
            self.out[rows], self.lse[rows] = alone.out, alone.lse
            self.unseen[places] &= alone.unseen[0].T


class PagedProblem(Problem):
    reference = PagedAttention
    has_backward = False


def scattered(rng, lengths, size, spare_columns=0):
    """A table that gives the sequences their own pages in random order, with -1 behind them, and the pool's size."""
    counts = -(-np.array(lengths) // size)
    is_used = np.arange(counts.max() + spare_columns) < counts[:, None]
    table = np.full(is_used.shape, -1, np.int32)
    table[is_used] = rng.permutation(counts.sum() + 3)[3:]
    return table, counts.sum() + 3


def in_pages(rng, keys, values, size, spare_columns=0):
    """Puts sequences, each (1, H, T, D), into a pool of NaN, and returns attention's arguments for them."""
    lengths = np.array([x.shape[2] for x in keys], np.int32)
    pages, count = scattered(rng, lengths, size, spare_columns)
    arguments = {"pages": pages, "kv_lengths": lengths}
    for name, parts in (("k", keys), ("v", values)):
        arguments[name] = np.full((count, parts[0].shape[1], size, parts[0].shape[3]), np.nan, parts[0].dtype)
        for entries, part in zip(pages, parts, strict=True):
            columns, tokens = np.divmod(np.arange(part.shape[2]), size)
            arguments[name][entries[columns], :, tokens] = part[0].swapaxes(0, 1)
    return arguments


def _cache(draw):
    return draw.choice((0, draw.randint(1, 40), token_count(draw, 700), draw.randint(1000, 4000)))


def _decoding(draw):
    count = draw.randint(1, 4)
    return draw.choice((1, 1, 1, 2, 5)), [_cache(draw) for _ in range(count - 1)] + [draw.randint(200, 4000)]


def _prefill(draw):
    queries = token_count(draw, 300)
    return queries, [draw.choice((queries, queries + token_count(draw, 700))) for _ in range(draw.randint(1, 3))]


def _mixed(draw):
    queries = [draw.choice((0, 1, 1, 1, 3, 40)) for _ in range(draw.randint(1, 5))] + [token_count(draw, 200)]
    draw.shuffle(queries)
    return queries, [count + (_cache(draw) if count < 50 else draw.randint(0, 700)) for count in queries]


# Each draws the queries of all sequences, or of each for a packed call, and the keys of each.
FAMILIES = {"decoding": _decoding, "prefill": _prefill, "mixed": _mixed}


def _spoil_what_is_unused(q, k, v, table, options, wild):
    """Rows that no query sees become `wild`, and entries that no band reaches leave the pool."""
    shapes = q[..., :0], k[..., :0], v[..., :0]
    bands = {name: value for name, value in options.items() if name not in ("scale", "softcap", "dropout")}
    unseen = PagedAttention(*shapes, pages=table, **bands).unseen
    k[unseen] = v[unseen] = wild
    unmasked = list(each_alone(*shapes, pages=table, **bands | {"mask": None}))
    for item, (entries, (*_, alone)) in enumerate(zip(table, unmasked, strict=True)):
        needed = np.flatnonzero(~alone.unseen[0, 0]) // k.shape[2]
        entries[~np.isin(np.arange(len(entries)), needed)] = (-1, -1, len(k), 2**31 - 1)[item % 4]


@functools.lru_cache(maxsize=2)
def random_paged_problem(family, seed, dtypes):
    """f32 stands in for a type that is not among `dtypes`."""
    draw, rng = random.Random(f"{family} {seed}"), np.random.default_rng(seed)
    dtype = draw.choice((F64, F32, F16, BF16, BF16, BF16))
    dtype = dtype if dtype in dtypes else F32
    size = PAGE_SIZES[seed % len(PAGE_SIZES)]
    channels = (64, 128, 256, draw.randint(1, 140))[seed // len(PAGE_SIZES) % 4]
    while True:
        (queries, lengths), kv_heads = FAMILIES[family](draw), draw.randint(1, 3)
        heads = kv_heads * draw.choice((1, 2, 4, 7))
        if heads * (np.maximum(4 * np.array(queries), channels) * np.array(lengths)).sum() <= MAX_ELEMENTS:
            break

    def small(values):
        array = np.array(values, draw.choice((np.int32, np.int64)))
        return draw.choice((array, array, lay_out(array, draw.choice(ASCENDING)), on_host(array), array.tolist()))

    table, pool = scattered(rng, lengths, size, draw.choice((0, 1, 5)))
    if draw.random() < 0.4:
        table[:, : min(lengths) // size] = table[0, : min(lengths) // size]
    is_packed = isinstance(queries, list)
    q_shape = (1, heads, sum(queries) + draw.choice((0, 0, 9))) if is_packed else (len(lengths), heads, queries)
    q, k = normal(rng, (*q_shape, channels), dtype), normal(rng, (pool, kv_heads, size, channels), dtype)
    v = normal(rng, (*k.shape[:3], draw.choice((channels, channels, channels, 40))), dtype)

    unit = channels**-0.5
    mask_shape = (*(draw.choice((count, 1)) for count in q_shape), table.shape[1] * size)
    makers = {
        "scale": lambda: draw.choice((unit / 2, -unit, rng.uniform(-unit, unit, channels).astype(F32))),
        "softcap": lambda: draw.choice((2, 30)),
        "window": lambda: draw.choice((draw.randint(1, 40), (draw.randint(0, 600), None))),
        "q_offset": lambda: draw.choice((0, 50, "last", small([draw.randint(-3, keys) for keys in lengths]))),
        "dropout": lambda: random_dropout(draw),
        "mask": lambda: None if is_packed else random_mask(rng, mask_shape, draw.choice((np.bool_, dtype, F32))),
    }
    options = {name: make() for name, make in makers.items() if draw.random() < (0.1 if name == "dropout" else 0.25)}
    options |= {"causal": draw.random() < 0.7, "kv_lengths": small(lengths)}
    if is_packed:
        options["q_starts"] = small(starts_of(queries))
    _spoil_what_is_unused(q, k, v, table, options, wild_value(seed, dtype))
    pool_layout = draw.choice(("dense", "dense", "tokens_first", "tokens_first", draw.choice(ASCENDING)))
    return PagedProblem(
        lay_out(q, draw.choice(("dense", "tokens_first"))),
        lay_out(k, pool_layout),
        lay_out(v, pool_layout),
        pages=small(table),
        layout=draw.choice(("dense", "tokens_first")),
        route=draw.choice(("rounded", "rounded", "f32")),
        **options,
    )
