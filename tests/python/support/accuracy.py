"""The types, random values of them, and the error bounds that docs/operators.md promises for them."""

import ml_dtypes
import numpy as np

from support.reuse import reused

FLOATS = F64, F32, F16, BF16 = tuple(map(np.dtype, (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)))
I8, U8, I32 = map(np.dtype, (np.int8, np.uint8, np.int32))
F8 = np.dtype(ml_dtypes.float8_e4m3fn)
RESULT_TOLERANCE = {F64: 1e-12, F32: 2e-5, F16: 2e-3, BF16: 1.6e-2}
GRADIENT_TOLERANCE = {F64: 1e-11, F32: 1e-4, F16: 5e-3, BF16: 4e-2}
# An lse is a logarithm, so its error is absolute, but for the few last places of a large one.
LSE_TOLERANCE = {F64: 1e-12, F32: 2e-5, F16: 5e-4, BF16: 5e-4}
LSE_LAST_PLACES = 8

# A sum that is zero in exact arithmetic comes out of a float64 reference as rounding noise below this.
REFERENCE_NOISE = 1e-12


def tolerance_of(name, dtype):
    return (RESULT_TOLERANCE if name in ("out", "lse") else GRADIENT_TOLERANCE)[dtype]


def accumulator(dtype):
    return F64 if dtype == F64 else F32


def lowest(dtype):
    return float(ml_dtypes.finfo(dtype).min)


def _draw_normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(dtype), rng.bit_generator.state


_draw_normal_once = reused(24)(_draw_normal)


def normal(rng, shape, dtype):
    draw = _draw_normal_once if np.prod(shape) > 10_000 else _draw_normal
    values, rng.bit_generator.state = draw(rng, shape, dtype)
    return values


def random_operand(rng, shape, dtype):
    """Unit-normal, or for an 8-bit type any of its values."""
    if dtype in (I8, U8):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return normal(rng, shape, dtype)


def sum_to(shape, array):
    """Undoes broadcasting from `shape`."""
    full = (1,) * (array.ndim - len(shape)) + shape
    return array.sum(tuple(axis for axis, size in enumerate(full) if size == 1)).reshape(shape)


def index_runs(indices):
    """Writes sorted indices as '0-3 7 9-12'."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs if len(run)]
    return " ".join(words if len(words) <= 12 else [*words[:10], "...", words[-1]])


def locate(wrong):
    """Says how many elements are marked, and which indices they have along each axis."""
    axes = [f"axis {axis}: {index_runs(np.unique(indices))}" for axis, indices in enumerate(np.argwhere(wrong).T)]
    return "; ".join([f"{np.count_nonzero(wrong)} of {wrong.shape} wrong", *axes])


def mismatch(name, found, expected, tolerance):
    """Describes where max|found - expected| / max|expected| passes the tolerance, or gives None if nowhere."""
    if found.shape != expected.shape:
        return f"{name} has shape {found.shape}, expected {expected.shape}"
    smallest = max(float(ml_dtypes.finfo(found.dtype).smallest_normal), REFERENCE_NOISE)
    found, expected = found.astype(F64), expected.astype(F64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.where(same, 0, np.abs(found - expected)) / (largest if largest >= smallest else 1)
    wrong = ~(error <= tolerance)
    if not wrong.any():
        return None
    worst = tuple(map(int, np.unravel_index(np.argmax(error), error.shape)))
    return (
        f"{name}: error {error[worst]:.3g} > {tolerance:g} at {worst}: found {found[worst]:.9g}, expected "
        f"{expected[worst]:.9g} (largest {largest:.3g}); {np.isnan(found).sum()} NaN; {locate(wrong)}"
    )


def lse_mismatch(found, expected, dtype):
    """As `mismatch`, for the lse of inputs of `dtype`."""
    if found.shape != expected.shape:
        return f"lse has shape {found.shape}, expected {expected.shape}"
    with np.errstate(invalid="ignore"):
        bound = LSE_TOLERANCE[dtype] + LSE_LAST_PLACES * float(np.finfo(found.dtype).eps) * np.abs(expected)
        error = np.abs(found - expected)
    wrong = ~((found == expected) | (np.isnan(found) & np.isnan(expected)) | (np.isfinite(error) & (error <= bound)))
    return f"lse: error {error[wrong].max():.3g}; {locate(wrong)}" if wrong.any() else None


def relative_error(found, expected):
    """What `mismatch` compares with its tolerance."""
    largest = np.abs(expected).max(initial=0)
    return np.abs(found - expected).max(initial=0) / (largest if largest >= REFERENCE_NOISE else 1)


def assert_close(name, found, expected, tolerance):
    __tracebackhide__ = True
    message = mismatch(name, found, np.asarray(expected), tolerance)
    assert message is None, message


def assert_all(name, holds):
    __tracebackhide__ = True
    assert holds.all(), f"{name}: {locate(~holds)}"


def assert_same_bits(name, found, expected):
    __tracebackhide__ = True
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    bits = f"u{found.itemsize}"
    assert_all(f"same bits in {name}", found.view(bits) == expected.view(bits))


def assert_same_results(found, expected):
    __tracebackhide__ = True
    for name in expected:
        assert_same_bits(name, found[name], expected[name])
