"""Shapes, layouts, types and options in seeded random combinations, forward and backward."""

import pytest

from support.softmax_generator import random_harsh_problem, random_problem

COUNTS = {"rows": 80, "columns": 60, "any_axis": 50, "blocked": 90}


@pytest.mark.parametrize(("family", "seed"), [(name, seed) for name, count in COUNTS.items() for seed in range(count)])
def test_matches_the_reference(target, family, seed):
    random_problem(family, seed).check(target)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("family", COUNTS)
def test_matches_the_reference_far_from_unit_normal_inputs(target, family, seed):
    random_harsh_problem(family, seed).check(target)
