"""Ranks, sizes, strides, types and scales in seeded random combinations, forward and backward."""

import pytest

from support.matmul_generator import random_problem, shifted_problem

COUNTS = {"ranks": 80, "empty": 40, "tiny": 70, "aligned": 50, "skinny": 70, "tiles": 50}


@pytest.mark.parametrize(("family", "seed"), [(name, seed) for name, count in COUNTS.items() for seed in range(count)])
def test_matches_the_reference(target, family, seed):
    random_problem(family, seed, target.dtypes).check(target)


@pytest.mark.parametrize("family", COUNTS)
def test_bias_and_zero_points(target, family):
    for seed in range(24):
        shifted_problem(family, seed, target.dtypes).check(target)
