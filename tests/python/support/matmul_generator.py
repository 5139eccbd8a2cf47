"""Seeded random matmul problems, in families that each lead to other kernels."""

import numpy as np

from support.accuracy import BF16, F16, F32, F64, I8, I32, U8, random_operand
from support.layouts import ALIGNED, LAYOUTS, lay_out
from support.matmul_problem import QUANTISED_RESULTS, Problem


def _sizes(family, rng):
    """The batch shape and (M, K, N)."""

    def between(low, high, count=3):
        return [int(size) for size in rng.integers(low, high, count, endpoint=True)]

    if family == "ranks":
        return between(1, 3, rng.integers(7)), between(1, 9)
    if family == "empty":
        return between(0, 2, rng.integers(4)), between(0, 3)
    if family == "tiny":
        return [*between(1, 3, rng.integers(2)), *between(2, 90, 1)], rng.choice([1, 2, 3, 4, 7, 8, 16, 17, 24, 32], 3)
    if family == "aligned":
        return between(1, 4, rng.integers(4)), [16 * size for size in between(1, 9)]
    if family == "skinny":
        sizes = between(1, 4)
        for axis in rng.permutation(3)[: rng.integers(1, 3)]:
            sizes[axis] = between(100, 700, 1)[0]
        return between(1, 3, rng.integers(3)), sizes
    return between(1, 3, rng.integers(3)), between(20, 200)


def random_problem(family, seed, floats):
    rng = np.random.default_rng([seed, *family.encode()])

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    def layout():
        return choose(*ALIGNED) if family == "aligned" or rng.random() < 0.5 else choose(*LAYOUTS)

    batch, (rows, depth, columns) = _sizes(family, rng)
    dtype = choose(F32, F32, BF16, BF16, F16, F64, I8, U8)
    if dtype == F64 and F64 not in floats:
        dtype = F32

    def operand(matrix, operand_type, swap):
        shape = [1 if rng.random() < 0.3 else size for size in batch[choose(0, 0, rng.integers(len(batch) + 1)) :]]
        shape = (
            [depth] if family != "aligned" and rng.random() < 0.12 else [*shape, *(matrix[::-1] if swap else matrix)]
        )
        # Some operands have been expanded by the caller.
        stored = [1 if rng.random() < 0.04 and size else size for size in shape]
        return np.broadcast_to(lay_out(random_operand(rng, stored, operand_type), layout()), shape)

    trans_x, trans_y = choose(False, True), choose(False, True)
    problem = Problem(
        operand((rows, depth), dtype, trans_x),
        operand((depth, columns), I8 if dtype == U8 else dtype, trans_y),
        trans_x,
        trans_y,
        out_layout=choose(None, layout()),
        dout_layout=layout(),
    )
    if problem.is_quantised:
        problem.dtype = choose(None, *QUANTISED_RESULTS)
    elif dtype.itemsize == 2:
        problem.dtype = choose(None, None, F32)
    if problem.dtype == I32:
        return problem

    # A quantised sum is scaled to a few times the range of 8 bits.
    size = 0.02 / max(depth, 1) ** 0.5 if problem.is_quantised else 1
    last = problem.reference().shape[-1:] or (1,)
    vector = lay_out((size * rng.uniform(0.5, 2, last) * rng.choice([-1, 1], last)).astype(choose(F32, F64)), layout())
    single = np.full(choose((), (1,)), size * 0.75, F32)
    problem.scale = choose(size, size, -0.375 * size, vector, vector, vector.tolist(), single)
    return problem


def shifted_problem(family, seed, floats):
    """A random problem with a bias, or with zero points and any pair of bytes."""
    problem, rng = random_problem(family, seed, floats), np.random.default_rng(seed)

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    def within(dtype, shape=()):
        return random_operand(rng, shape, dtype)

    last = problem.reference().shape[-1:] or (1,)
    if problem.dtype != I32 and (not problem.is_quantised or rng.random() < 0.5):
        values = rng.standard_normal(last) * (20 if problem.is_quantised else 1)
        vector = lay_out(values.astype(choose(F32, F64, BF16, F16)), choose(*LAYOUTS))
        problem.bias = choose(vector, vector, vector, values.tolist(), np.full((), 0.75, F32))
    if not problem.is_quantised:
        return problem
    problem.y = problem.y.view(choose(I8, U8, U8))
    columns = lay_out(within(problem.y.dtype, last if problem.y.ndim > 1 else (1,)), choose(*LAYOUTS))
    problem.x_zero_point = choose(0, int(within(problem.x.dtype)), int(within(problem.x.dtype)))
    problem.y_zero_point = choose(0, int(within(problem.y.dtype)), columns, columns.tolist())
    if problem.dtype in (I8, U8, I32):
        problem.out_zero_point = choose(0, int(within(U8 if problem.dtype == U8 else I8)))
    return problem
