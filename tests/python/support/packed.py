"""Packed attention: its reference, which takes each sequence alone, and seeded random problems."""

import functools
import random

import numpy as np

from support.accuracy import BF16, F16, F32, F64, normal
from support.attention_generator import INTEGERS, random_dropout, token_count, wild_value
from support.attention_problem import ROUTES, Problem, unseen_keys
from support.attention_reference import Attention, dequantized
from support.layouts import ASCENDING, lay_out
from support.targets import on_host


class PackedAttention:
    """Has what `Attention` has. Rows that belong to no sequence stay as they start: zero, and an lse of -inf."""

    def __init__(self, q, k, v, *, q_starts, kv_starts=None, q_offset="last", kv_lengths=None, **options):
        kv_starts = q_starts if kv_starts is None else kv_starts
        k, v = dequantized(k, options.pop("k_scale", None)), dequantized(v, options.pop("v_scale", None))
        self.shapes = {"q": q.shape, "k": k.shape, "v": v.shape}
        self.shapes |= {name: np.shape(options[name]) for name in ("distance_bias", "sinks") if name in options}
        self.out, self.lse = np.zeros((*q.shape[:3], v.shape[3])), np.full(q.shape[:3], -np.inf)
        self.unseen = np.ones(k.shape[:3], bool)
        self.parts = []
        for item in range(len(q_starts) - 1):
            rows, keys = (np.s_[:, :, starts[item] : starts[item + 1]] for starts in (q_starts, kv_starts))
            own = {
                "q_offset": q_offset[item] if np.ndim(q_offset) else q_offset,
                "kv_lengths": None if kv_lengths is None else [kv_lengths[item]],
            }
            alone = Attention(q[rows], k[keys], v[keys], first_item=item, **own, **options)
            self.out[rows], self.lse[rows], self.unseen[keys] = alone.out, alone.lse, alone.unseen
            self.parts.append((alone, {"q": rows, "k": keys, "v": keys}))

    def gradients(self, dout, dlse=None):
        gradients = {name: np.zeros(shape) for name, shape in self.shapes.items()}
        for alone, places in self.parts:
            rows = places["q"]
            for name, gradient in alone.gradients(dout[rows], None if dlse is None else dlse[rows]).items():
                gradients[name][places.get(name, ...)] += gradient
        return gradients


class PackedProblem(Problem):
    reference = PackedAttention


def starts_of(lengths, first=0):
    return np.cumsum([first, *lengths])


def _documents(draw):
    lengths = [draw.choice((0, draw.randint(1, 20), token_count(draw, 300))) for _ in range(draw.randint(1, 5))]
    return lengths, None


def _crumbs(draw):
    return [draw.randint(0, 18) for _ in range(draw.randint(10, 60))], None


def _crossed(draw):
    count = draw.randint(1, 5)
    return (
        [draw.choice((0, 1, *(token_count(draw, most) for _ in range(3)))) for _ in range(count)] for most in (140, 300)
    )


def _served(draw):
    """Decoding steps beside a prefill, of which a few have enough keys to be split."""
    count = draw.randint(2, 6)
    queries = [draw.choice((0, 1, 1, 1, 3, 40)) for _ in range(count)]
    return queries, [draw.choice((draw.randint(0, 200), draw.randint(1000, 3000))) for _ in range(count)]


FAMILIES = {"documents": _documents, "crumbs": _crumbs, "crossed": _crossed, "served": _served}


@functools.lru_cache(maxsize=2)
def random_packed_problem(family, seed, dtypes):
    """f32 stands in for a type that is not among `dtypes`."""
    draw, rng = random.Random(f"{family} {seed}"), np.random.default_rng(seed)
    dtype = draw.choice((F64, F32, F16, BF16, BF16))
    dtype = dtype if dtype in dtypes else F32
    q_lengths, own_key_lengths = FAMILIES[family](draw)
    key_lengths = own_key_lengths or q_lengths

    def vector(values):
        array = np.array(values, draw.choice(INTEGERS))
        return draw.choice((array, array, on_host(array), array.tolist()))

    def margin():
        return draw.choice((0, 0, draw.randint(1, 70), draw.randint(200, 700)))

    q_starts = starts_of(q_lengths, margin())
    kv_starts = starts_of(key_lengths, margin()) if own_key_lengths else q_starts
    kv_heads, channels = draw.randint(1, 3), draw.choice((64, 64, 128, draw.randint(1, 80)))
    q = normal(rng, (1, kv_heads * draw.choice((1, 1, 2, 4)), q_starts[-1] + margin(), channels), dtype)
    k = normal(rng, (1, kv_heads, kv_starts[-1] + margin(), channels), dtype)
    v = normal(rng, (*k.shape[:3], draw.choice((channels, channels, 40))), dtype)

    makers = {
        "scale": lambda: draw.choice((0.2, rng.uniform(-0.2, 0.2, channels).astype(F32))),
        "softcap": lambda: draw.choice((2, 30)),
        "window": lambda: draw.choice((draw.randint(1, 40), (draw.randint(0, 200), None))),
        "q_offset": lambda: draw.choice((0, 5, "last", vector([draw.randint(-3, keys) for keys in key_lengths]))),
        "kv_lengths": lambda: vector([draw.choice((keys, draw.randint(0, keys))) for keys in key_lengths]),
        "dropout": lambda: random_dropout(draw),
    }
    options = {name: make() for name, make in makers.items() if draw.random() < 0.25}
    options |= {"causal": draw.random() < 0.6, "q_starts": vector(q_starts)}
    if own_key_lengths:
        options["kv_starts"] = vector(kv_starts)

    unseen = unseen_keys(PackedAttention, q[..., :0], k[..., :0], v[..., :0], options)
    k[unseen] = v[unseen] = q[:, :, : q_starts[0]] = q[:, :, q_starts[-1] :] = wild_value(seed, dtype)
    return PackedProblem(
        *(lay_out(array, draw.choice(ASCENDING)) for array in (q, k, v)),
        with_dlse=draw.random() < 0.3,
        wanted=tuple("qkv" if draw.random() < 0.75 else draw.sample("qkv", draw.randint(1, 2))),
        layout=draw.choice(ASCENDING),
        deterministic=seed % 4 == 1,
        route=ROUTES[seed % len(ROUTES)],
        **options,
    )
