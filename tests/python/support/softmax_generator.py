"""Seeded random softmax problems."""

import random

import ml_dtypes
import numpy as np

import seqkern as sk
from support.accuracy import F32, F64, FLOATS
from support.layouts import LAYOUTS, lay_out
from support.softmax_problem import IN_PLACE, INTEGERS, TYPES, Problem, random_values

# Those that neither jump nor magnify an error, so that a chain of them stays within the tolerance.
SMOOTH = (
    sk.Eltwise("relu", 0.25),
    sk.Eltwise("linear", -1.5, 0.5),
    sk.Eltwise("clip", -0.5, 0.75),
    sk.Eltwise("tanh"),
    sk.Eltwise("logistic"),
    sk.Eltwise("abs"),
    sk.Binary("add", 0.25),
)


def random_shape(rng, family):
    """A shape, an axis and blocks."""
    if family == "rows":
        length = rng.choice(
            [rng.randint(1, 70), rng.randint(71, 1100), 2 ** rng.randint(2, 12), rng.randint(1101, 9000)]
        )
        return (rng.randint(1, 3), rng.randint(1, 1 + 12000 // (length + 150)), length), -1, ()
    if family == "columns":
        length = rng.choice([rng.randint(1, 20), rng.randint(21, 700)])
        inner = rng.choice([rng.randint(2, 20), 8 * rng.randint(1, 20), rng.randint(21, 300)])
        return (rng.randint(1, 3), length, inner), 1, ()
    rank = rng.randint(1, 4 if family == "blocked" else 8)
    shape = tuple(rng.randint(1, max(3, round(6000 ** (1 / rank)))) for _ in range(rank))
    count = rng.choice([1, 1, 2, 3]) if family == "blocked" else 0
    blocks = [(rng.randrange(-rank, rank), rng.choice([1, 2, 3, 4, 8, 16][: 7 - count])) for _ in range(count)]
    on_a_block = blocks and rng.random() < 0.5
    return shape, blocks[-1][0] if on_a_block else rng.randrange(-rank, rank), blocks


def random_post_op(rng, shape, has_out):
    kind = rng.random()
    if kind < 0.2 and has_out:
        return sk.Sum(rng.choice([1.0, -0.5]))
    if kind < 0.6:
        return rng.choice(SMOOTH)
    sizes = [rng.choice([1, size, size]) for size in shape[rng.randint(0, len(shape)) :]]
    w = random_values(sizes, rng.choice(FLOATS), rng.getrandbits(32))
    return sk.Binary(rng.choice(["add", "sub", "mul", "max", "min"]), lay_out(w, rng.choice(list(LAYOUTS))))


def far_from_unit_normal(x, rng):
    """Large means, saturated rows, huge logits, and masks of the lowest value."""
    limits = ml_dtypes.finfo(x.dtype)
    large = float(limits.max) ** rng.uniform(0.1, 0.7)
    values = x.astype(F64) * rng.choice([1, 30, large]) + rng.choice([0, 1000, -large])
    is_masked = np.random.default_rng(rng.getrandbits(32)).random(x.shape) < rng.choice([0, 0.5, 0.99])
    return np.where(is_masked, float(limits.min) / 2, values).astype(x.dtype)


def random_harsh_problem(family, seed):
    rng = random.Random(f"harsh {family} {seed}")
    shape, axis, blocks = random_shape(rng, family)
    x = far_from_unit_normal(random_values(shape, rng.choice(FLOATS), seed), rng)
    scale = rng.choice([1, 1, 0.125, -0.5, 2.0**-40, 2.0**-110])
    options = {"logit_scale": rng.choice([scale, np.array(scale, F32)]), "log": rng.random() < 0.4}
    if rng.random() < 0.3:
        size = rng.choice([1e-42, 1e20, 1e100])
        options |= {"src_scale": rng.choice([size, np.array(size)]), "dst_scale": size * 3}
    return Problem(x, axis, blocks=blocks, **options)


def random_problem(family, seed):
    rng = random.Random(f"{family} {seed}")
    shape, axis, blocks = random_shape(rng, family)
    x = random_values(shape, rng.choice(TYPES), seed)
    layout = rng.choice(["dense", "dense", rng.choice(list(LAYOUTS))])
    out = rng.choice([None, None, IN_PLACE, layout, rng.choice(list(LAYOUTS))])
    dtype = x.dtype if out == IN_PLACE else rng.choice([x.dtype, rng.choice(TYPES)])

    def scale(value):
        return rng.choice([value, np.full(rng.choice([(), (1,)]), value, rng.choice([F32, F64]))])

    options = {"log": rng.random() < 0.3}
    if x.dtype in INTEGERS:
        options["logit_scale"] = scale(0.02)
    elif rng.random() < 0.3:
        options["logit_scale"] = scale(rng.choice([0.3, -1.7]))
    if rng.random() < 0.3:
        options["src_scale"] = scale(rng.choice([3.3, -0.7]))
    if dtype in INTEGERS or rng.random() < 0.2:
        options["dst_scale"] = scale(0.1 if options["log"] else 1 / 200)
    if rng.random() < 0.3:
        options["post_ops"] = [random_post_op(rng, shape, out is not None) for _ in range(rng.randint(1, 3))]
    mask = None
    if rng.random() < 0.35:
        numbers = np.float32(rng.uniform(0, 0.7)), np.int64(rng.getrandbits(63)), np.int64(rng.getrandbits(40))
        options["dropout"] = sk.Dropout(*(rng.choice([number.item(), np.array([number])]) for number in numbers))
        mask = rng.choice([None, layout, rng.choice(list(LAYOUTS))])
    return Problem(x, axis, dtype=dtype, blocks=blocks, layout=layout, out=out, mask=mask, **options)
