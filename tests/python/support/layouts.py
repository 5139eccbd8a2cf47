"""The same values in different places in memory, with NaN in every gap and on both sides."""

import math

import numpy as np

import seqkern as sk

MARGIN = 64  # Elements on each side: a multiple of any alignment that a kernel asks for.


def _carve(shape, dtype, shift=0):
    size = math.prod(shape)
    buffer = np.full(size + 2 * MARGIN, 1 if np.dtype(dtype).kind in "biu" else np.nan, dtype)
    return buffer[MARGIN + shift :][:size].reshape(shape)


def _swapped(first, second):
    def layout(shape, dtype):
        order = list(range(len(shape)))
        if len(shape) >= -first:
            order[first], order[second] = order[second], order[first]
        return _carve([shape[axis] for axis in order], dtype).transpose(order)

    return layout


def _padded(shape, dtype):
    rows = [size + 1 for size in shape[:-1]]
    return _carve([*rows, shape[-1] // 8 * 8 + 8], dtype)[tuple(slice(size) for size in shape)]


LAYOUTS = {
    "dense": _carve,
    "tokens_first": _swapped(-3, -2),
    "padded": _padded,
    "misaligned": lambda shape, dtype: _carve(shape, dtype, shift=1),
    "odd_rows": lambda shape, dtype: _carve([*shape[:-1], shape[-1] + 1 | 1], dtype)[..., : shape[-1]],
    "every_second": lambda shape, dtype: _carve([*shape[:-1], 2 * shape[-1]], dtype)[..., ::2],
    "transposed": _swapped(-2, -1),
    "column_major": lambda shape, dtype: _carve(shape[::-1], dtype).T,
    "reversed": lambda shape, dtype: np.flip(_carve(shape, dtype)),
}
ALIGNED = ("dense", "tokens_first", "padded")  # Contiguous rows, aligned if their length allows: the fast paths' kind.
ASCENDING = tuple(name for name in LAYOUTS if name != "reversed")


def blank(shape, dtype, layout="dense"):
    """An array full of NaN."""
    return LAYOUTS[layout](shape, dtype) if shape else _carve(shape, dtype)


def lay_out(values, layout):
    """A read-only copy of the values."""
    array = blank(values.shape, values.dtype, layout)
    array[...] = values
    array.flags.writeable = False
    return array


def owner(array):
    """The array that holds a view's memory."""
    found = base = array
    while (base := getattr(base, "base", None)) is not None:
        if isinstance(base, np.ndarray):
            found = base
    return found


def memory_of(array):
    """All the bytes of an array's owner."""
    return owner(array).ravel(order="K").view(np.uint8)


def byte_offset(array):
    return array.ctypes.data - owner(array).ctypes.data


def describe(value):
    if isinstance(value, sk.BlockMask):
        return f"blocks of {value.size}: {describe(value.visible)}"
    if isinstance(value, list) and np.ndim(value) > 1:
        return f"lists of {np.array(value).dtype}{np.shape(value)}"
    if not isinstance(value, np.ndarray) or (value.size <= 8 and value.ndim <= 1):
        return repr(value)
    strides = tuple(stride // value.itemsize for stride in value.strides)
    offset = byte_offset(value) // value.itemsize
    return f"{type(value).__name__} {value.dtype}{value.shape} strides {strides} offset {offset}"
