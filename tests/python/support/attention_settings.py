"""Where an option of attention has to work: at sizes that reach each kernel, and beside each other option."""

from typing import NamedTuple

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F8, F16, F32, F64, I8, normal
from support.attention_generator import random_mask
from support.attention_problem import ROUTES, Problem, random_qkv
from support.packed import PackedProblem, starts_of
from support.paged import PagedProblem, scattered
from support.targets import BEST_CPU, TARGETS


class Sizes(NamedTuple):
    dtype: np.dtype
    queries: int
    keys: int
    channels: int
    group: int = 2

    def __str__(self):
        return f"{self.dtype}-{self.queries}x{self.keys}x{self.channels}"


PREFILL = (
    Sizes(BF16, 300, 530, 64),
    Sizes(BF16, 270, 400, 128, group=1),
    Sizes(F16, 200, 390, 128),
    Sizes(BF16, 150, 300, 256, group=1),
    Sizes(F32, 140, 270, 40),
)
DECODING = (
    Sizes(BF16, 1, 2600, 128, group=4),
    Sizes(F16, 3, 1100, 64, group=7),
    Sizes(F32, 2, 1500, 37, group=1),
    Sizes(BF16, 2, 1300, 256),
)
SIZES = (*PREFILL, *DECODING, Sizes(F64, 70, 150, 24), Sizes(F16, 9, 21, 8, group=3))
KV_HEADS = 2


def _dense(make_options, kv_batch=2):
    def make(sizes, rng):
        dtype, queries, keys, channels, group = sizes
        q, k, v = random_qkv(
            dtype, heads=KV_HEADS * group, kv_heads=KV_HEADS, queries=queries, keys=keys, channels=channels
        )
        return Problem, {"q": q, "k": k[:kv_batch], "v": v[:kv_batch]} | make_options(sizes, rng)

    return make


def _sequences(sizes):
    """The counts of queries and of keys. One sequence has no keys, and one no queries."""
    return [sizes.queries, 1, 0, 2, sizes.queries // 2 + 1], [sizes.keys, sizes.keys // 2, 5, 0, sizes.keys // 3]


def _packed(sizes, rng):
    q_starts, kv_starts = (starts_of(counts, first=3) for counts in _sequences(sizes))
    q = normal(rng, (1, KV_HEADS * sizes.group, q_starts[-1] + 2, sizes.channels), sizes.dtype)
    k, v = normal(rng, (2, 1, KV_HEADS, kv_starts[-1] + 2, sizes.channels), sizes.dtype)
    return PackedProblem, {"q": q, "k": k, "v": v, "q_starts": q_starts, "kv_starts": kv_starts, "causal": True}


def _paged(size, is_packed=False):
    def make(sizes, rng):
        queries, lengths = _sequences(sizes)
        lengths = np.array(lengths if is_packed else lengths[:2], np.int32)
        pages, pool = scattered(rng, lengths, size, spare_columns=1)
        batch, tokens = (1, sum(queries)) if is_packed else (2, sizes.queries)
        q = normal(rng, (batch, KV_HEADS * sizes.group, tokens, sizes.channels), sizes.dtype)
        k, v = normal(rng, (2, pool, KV_HEADS, size, sizes.channels), sizes.dtype)
        packing = {"q_starts": starts_of(queries)} if is_packed else {}
        return PagedProblem, {"q": q, "k": k, "v": v, "pages": pages, "kv_lengths": lengths, "causal": True} | packing

    return make


SETTINGS = {
    "plain": _dense(lambda *_: {}),
    "causal": _dense(lambda *_: {"causal": True}),
    "window": _dense(
        lambda sizes, _: {"window": (sizes.keys // 2, 9), "q_offset": np.array([sizes.keys - sizes.queries, -1])}
    ),
    "lengths": _dense(
        lambda sizes, _: {"kv_lengths": np.array([0, sizes.keys * 3 // 4]), "q_offset": "last", "causal": True}
    ),
    "cap": _dense(lambda *_: {"softcap": 2, "scale": -0.2}),
    "channel scale": _dense(lambda sizes, rng: {"scale": rng.uniform(-0.15, 0.15, sizes.channels).astype(F32)}),
    "dropout": _dense(lambda *_: {"dropout": sk.Dropout(0.3, 5)}),
    "shared keys": _dense(lambda *_: {}, kv_batch=1),
    "batch_invariant": _dense(lambda *_: {"batch_invariant": True, "causal": True}),
    "paged": _paged(16),
    "odd pages": _paged(3),
    "boolean mask": _dense(lambda sizes, rng: {"mask": random_mask(rng, (2, 1, 1, sizes.keys), np.bool_)}),
    "floating mask": _dense(lambda sizes, rng: {"mask": random_mask(rng, sizes[1:3], sizes.dtype)}),
    "packed": _packed,
    "packed and paged": _paged(16, is_packed=True),
}
# Those that can take a mask, and have none.
UNMASKED = tuple(name for name in SETTINGS if "mask" not in name and "packed" not in name)


def in_every_setting(names=tuple(SETTINGS)):
    """Gives a test its `target`, a `setting`, `sizes` and a `seed` that counts its cases.

    Every size runs plain, and each other setting gets a prefill and a decoding step. To save time, the lesser
    instruction sets and OpenCL limits get only the plain calls of narrower heads.
    """
    pairs = [("plain", sizes) for sizes in SIZES]
    for index, name in enumerate(name for name in names if name != "plain"):
        pairs += [(name, choices[index % len(choices)]) for choices in (PREFILL, DECODING)]
    rows = [
        pytest.param(target, name, sizes, seed, id=f"{name}-{sizes}-{target.name}")
        for seed, (name, sizes) in enumerate(pairs)
        for target in TARGETS
        if (name == "plain" and sizes.channels < 128) or target.name.startswith((BEST_CPU, "cuda", "opencl-full"))
    ]
    return pytest.mark.parametrize(("target", "setting", "sizes", "seed"), rows, indirect=["target"])


def check_in_setting(target, setting, sizes, seed, change):
    """Checks the call with the arguments that `change(rng, arguments)` adds, and with NaN in all that is hidden."""
    __tracebackhide__ = True
    if sizes.dtype not in target.dtypes:
        pytest.skip(f"{target.name} has no {sizes.dtype}")
    rng = np.random.default_rng(seed)
    kind, arguments = SETTINGS[setting](sizes, rng)
    arguments |= change(rng, arguments)
    problem = kind(**arguments, route=ROUTES[seed % 3], with_dlse=seed % 2 == 1, deterministic=seed % 4 == 2)
    unseen = spoil_what_is_hidden(problem)
    results = problem.check(target)
    for name in results.keys() & {"dk", "dv"}:
        assert not results[name][unseen].any(), f"{name} is not zero for hidden keys\n{problem}"


def spoil_what_is_hidden(problem):
    """Puts NaN into the keys and values that no query sees, and into their own scales. Returns where they are."""
    unseen = problem.unseen
    problem.k[unseen] = problem.v[unseen] = 127 if problem.k.dtype == I8 else np.nan
    for name in ("k_scale", "v_scale"):
        if np.shape(problem.options.get(name)) == unseen.shape:
            problem.options[name][unseen] = np.nan
    return unseen


def key_count(arguments):
    """Tk, as a mask has it."""
    return arguments["k"].shape[2] * (arguments["pages"].shape[1] if "pages" in arguments else 1)


def quantized(name, rows, dtype, axes):
    """As arguments: 8-bit `rows` with a scale for the tensor (0), each head (1) or each token (3 axes)."""
    rows = rows.astype(F32)
    if axes:  # Else all scales would be much the same.
        shape = rows.shape[:3] if axes == 3 else (rows.shape[1], 1)
        rows = rows * np.random.default_rng(ord(name)).uniform(0.3, 1.5, shape).astype(F32)[..., None]
    largest = np.abs(rows).max({0: None, 1: (0, 2, 3), 3: 3}[axes], keepdims=True, initial=1e-3)[..., 0]
    scale = (largest / (448 if dtype == F8 else 127)).astype(F32)
    stored = rows / scale[..., None]
    stored = (stored if dtype == F8 else stored.round()).astype(dtype)
    return {name: stored, f"{name}_scale": scale if axes == 3 else scale[0] if axes else scale.item()}
