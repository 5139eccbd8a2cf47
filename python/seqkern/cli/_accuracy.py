"""The types by their short names, and the accuracy that docs/operators.md promises for them."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
RESULT_TOLERANCE = {"f32": 2e-5, "f16": 2e-3, "bf16": 1.6e-2}
GRADIENT_TOLERANCE = {"f32": 1e-4, "f16": 5e-3, "bf16": 4e-2}


def relative_error(found: Any, expected: Any) -> float:
    """Return max|found - expected| / max|expected|, at worst over an array or a tuple of them. NaN stays NaN."""
    if isinstance(found, tuple):
        return float(np.max([relative_error(*pair) for pair in zip(found, expected, strict=True)]))
    found, expected = _widen(found), _widen(expected)
    if isinstance(found, np.ndarray) and not isinstance(expected, np.ndarray):
        found = expected.new_tensor(found)
    return float(abs(found - expected).max() / abs(expected).max())


def _widen(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    tensor = array.detach().float()
    return tensor if tensor.is_cuda else tensor.numpy()
