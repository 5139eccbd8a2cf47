"""XLA's buffers as one of the native module's array libraries. This module does not import JAX."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from seqkern._types import DTYPE_INDICES, NUMPY_DTYPES, Dims, Library, Role

HOST = (1, 0)  # DLPack's device type, and an index.

# Puts slots among a native function's arguments, and returns the call.
_Bind: TypeAlias = Callable[[Sequence["Slot"]], Callable[[], Any]]


class _Running(threading.local):
    """What the native call on this thread is given, apart from its arguments."""

    device: tuple[int, int]
    stream: int
    buffers: Sequence[Any]  # The operands, and then the results.
    new: Callable[[Dims, Dims, Any], "Slot"]


_running = _Running()


@dataclass
class Slot:
    """A view of a buffer, which XLA itself knows only as row-major."""

    role: ClassVar = Role.SLOT

    place: int  # Among the running call's buffers.
    dtype: Any
    shape: Dims
    strides: Dims

    @classmethod
    def library(cls) -> Library:
        """Describe this class to the native module. XLA aligns its buffers, so that none is ever copied."""
        return Library(_empty, np.copyto, lambda _device: _running.stream, role=cls.role)

    @property
    def dtype_index(self) -> int | None:
        """The place in DTYPE_NAMES, if the type has one."""
        return DTYPE_INDICES.get(self.dtype)

    def transposed(self, axes: Sequence[int]) -> Self:
        """View the same memory with its axes in another order."""
        shape, strides = (tuple([sizes[axis] for axis in axes]) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def __dlpack__(self, **_: Any) -> Any:
        return _running.buffers[self.place].__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _running.device


class TracedArray(Slot):
    """A slot that has no buffer yet. A call on these only checks its arguments and asks for its results."""

    role = Role.OUTLINE

    def __dlpack__(self, **_: Any) -> Any:
        return _one(self.dtype).__dlpack__()

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])


def rehearse(bind: _Bind, operands: Sequence[Any], device: tuple[int, int] = HOST) -> tuple[Any, list[TracedArray]]:
    """Return what a native call gives for such shapes and types, and all that it made, with any workspace last."""
    made: list[TracedArray] = []

    def new(shape: Dims, strides: Dims, dtype: Any) -> Slot:
        made.append(TracedArray(len(operands) + len(made), dtype, shape, strides))
        return made[-1]

    _running.device, _running.stream, _running.new = device, 0, new
    return bind(_slots_of(operands, TracedArray))(), made


def callback_for(bind: _Bind, operands: Sequence[Any]) -> Callable[..., None]:
    """Return what makes a rehearsed call for JAX's `buffer_callback`. Its arguments are put together only once."""
    call = bind(_slots_of(operands, Slot))

    def perform(context: Any, results: Sequence[Any], *given: Any) -> None:
        device, buffers = given[0].__dlpack_device__(), (*given, *results)
        unused = iter(range(len(given), len(buffers)))

        def new(shape: Dims, strides: Dims, dtype: Any) -> Slot:
            place = next(unused, None)
            if place is None or math.prod(buffers[place].shape) < math.prod(shape):
                raise RuntimeError(
                    "seqkern needs more workspace than this function was compiled with: jax.clear_caches()"
                )
            return Slot(place, dtype, shape, strides)

        _running.device, _running.stream = device, 0 if device[0] == HOST[0] else context.stream
        _running.buffers, _running.new = buffers, new
        call()

    return perform


def _slots_of(operands: Sequence[Any], kind: type[Slot]) -> list[Slot]:
    return [kind(place, x.dtype, x.shape, _row_major(x.shape)) for place, x in enumerate(operands)]


def _empty(_like: Slot, shape: Dims, strides: Dims, dtype_index: int) -> Slot:
    return _running.new(shape, strides, NUMPY_DTYPES[dtype_index])


def _row_major(shape: Dims) -> Dims:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@cache
def _one(dtype: Any) -> Any:
    """Give an outline an address. A scale or a dropout rate on the host is read even in a rehearsal, and 1 is valid."""
    return np.ones(1, dtype if dtype in DTYPE_INDICES else np.uint8).view(np.uint8)
