"""A call's arguments as JAX needs them: arrays, and a constant template of all the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqkern._dropout import Dropout
from seqkern._jax.slots import Slot


class _Place:
    """Stands for an array in a template."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"#{self.index}"


@dataclass
class TokensFirst:
    """A (B, T, H, D) array that the operator sees as (B, H, T, D), in place."""

    array: Any

    def seen(self) -> Any:
        """Return the view, once the array is a slot."""
        return self.array.transposed((0, 2, 1, 3))


@dataclass
class _Words:
    """A 64-bit integer as its low and high halves, since JAX has no such type by default."""

    array: Any

    def seen(self) -> Any:
        return replace(self.array, dtype=np.dtype(np.uint64), shape=(), strides=())


def split(arguments: Any) -> tuple[Any, list[Any]]:
    """Return the template and the arrays, which may lie at any depth of lists, tuples and dataclasses."""
    arrays: list[Any] = []

    def take(value: Any) -> Any:
        if isinstance(value, np.generic) or not (isinstance(value, jax.Array) or hasattr(value, "__dlpack__")):
            return value
        arrays.append(jnp.asarray(value))
        return _Place(len(arrays) - 1)

    return _rebuilt(_rebuilt(arguments, _with_words), take), arrays


def join(template: Any, arrays: Sequence[Any]) -> Any:
    """Undo `split`, with JAX's arrays or with slots."""

    def put(value: Any) -> Any:
        if isinstance(value, TokensFirst | _Words) and isinstance(value.array, Slot):
            return value.seen()
        return arrays[value.index] if isinstance(value, _Place) else value

    return _rebuilt(template, put)


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy a nested value, and change each part after its own parts."""
    if isinstance(value, (list, tuple)):
        value = tuple([_rebuilt(item, change) for item in value])
    elif is_dataclass(type(value)):
        value = type(value)(**{name: _rebuilt(item, change) for name, item in vars(value).items()})
    return change(value)


def _with_words(value: Any) -> Any:
    """Make operands even of a dropout's plain integers, so that a new seed compiles nothing."""
    if not isinstance(value, Dropout):
        return value
    return replace(value, seed=_as_words(value.seed), offset=_as_words(value.offset))


def _as_words(number: Any) -> Any:
    """Leave anything but one integer or one random key for the native module to refuse."""
    if isinstance(number, jax.Array):
        if number.dtype == jnp.uint32 and number.size > 1:  # As `jax.random.PRNGKey` gives.
            number = jax.random.wrap_key_data(number)
        if number.size == 1 and jnp.issubdtype(number.dtype, jax.dtypes.prng_key):
            return _Words(jax.random.bits(number.reshape(()), (2,), jnp.uint32))
        if number.size == 1 and jnp.issubdtype(number.dtype, jnp.integer):
            # In two steps, as the type may have only 32 bits.
            return _Words(jnp.stack([number, number >> 16 >> 16]).reshape(2).astype(jnp.uint32))
    elif isinstance(number, np.ndarray | np.generic) and number.size == 1:
        number = number.item()
    if isinstance(number, int) and -(2**63) <= number < 2**64:
        return _Words(np.array([number % 2**64], np.uint64).view(np.uint32))
    return number
