"""Sizes, types, strides, label formats and options in seeded random combinations, for all three operators."""

from functools import lru_cache

import numpy as np
import pytest

from support.accuracy import BF16, F16, F32, F64
from support.ctc_problem import FORMATS, CtcProblem, every_kernel, random_labels
from support.layouts import LAYOUTS, lay_out

pytestmark = every_kernel

# By name: how many problems, and the most frames, items and classes.
FAMILIES = {"tiny": (40, 8, 5, 5), "small": (40, 70, 4, 40), "wide": (12, 24, 3, 2500), "long": (8, 700, 2, 12)}


@lru_cache(maxsize=1)
def generate(family, seed, dtype):
    rng = np.random.default_rng([seed, len(family), FAMILIES[family][1]])
    frames, batch, classes = (int(rng.integers(most // 3 + 1, most + 1)) for most in FAMILIES[family][1:])
    blank = int(rng.choice([0, -1, rng.integers(-classes, classes)]))
    lengths = rng.integers(0, frames + 1, batch).clip(frames * rng.integers(0, 2, batch)).tolist()
    labels = [random_labels(rng, rng.integers(0, length + 2), classes, blank) for length in lengths]
    logits = rng.choice([1, 1, 4]) * rng.standard_normal((frames, batch, classes))
    if seed % 3 == 0:
        logits = logits.round()  # Makes ties.
    for item, length in enumerate(lengths):
        logits[length:, item] = np.nan
    form = FORMATS[seed % len(FORMATS)]
    integers = [np.int32, np.int64, np.int16] + [np.uint16, np.uint64] * (form != "negative")
    return CtcProblem(
        lay_out(logits.astype(dtype), rng.choice(["dense", "dense", *LAYOUTS])),
        labels,
        None if min(lengths) == frames else lengths,
        blank,
        collapse_repeated=rng.random() < 0.25,
        merge_repeated=rng.random() < 0.75,
        infeasible=str(rng.choice(["inf", "zero"])),
        form=form,
        integer=integers[rng.integers(len(integers))],
        labels_on_host=rng.random() < 0.4,
        lengths_on_host=rng.random() < 0.4,
        normalize=rng.random() < 0.75,
    )


@pytest.mark.parametrize(("family", "seed"), [(name, seed) for name in FAMILIES for seed in range(FAMILIES[name][0])])
def test_matches_the_reference(target, family, seed):
    dtype = (F32, BF16, F64, F32, F16, F32, F64)[seed % 7]
    generate(family, seed, dtype if dtype in target.dtypes else F32).check(target)
