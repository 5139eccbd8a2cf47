"""Each kind of option as arguments of a registered operator, which are tensors, numbers and strings only."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from seqkern._dropout import Dropout
from seqkern._options import Kind
from seqkern._softmax_options import Blocked
from seqkern._torch.dispatch import snapshot
from seqkern._torch.tensors import as_tensor, listed_or_tensor, number_or_tensor

_Slots = tuple[Any, ...]


class Form(NamedTuple):
    """The slots that an option takes in a schema."""

    declarations: str
    """With {0} for the option's name. Only the first slot can have a gradient."""

    split: Callable[[str, Any], _Slots] = lambda _, value: (value,)
    """Fills the slots from a value, after the words that an error begins with: "attention: mask"."""

    join: Callable[..., Any] | None = None
    """Undoes that. Without it, the value is what the one slot holds."""


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first


def _split_vector(subject: str, value: Any, *, real: bool = False) -> _Slots:
    number, tensor = number_or_tensor(value, real=real)
    if number is not None:
        raise TypeError(f"{subject} is a number, expected a list or an array")
    return (tensor,)


def _number_or_vector(number_type: str, *, unused: Any, real: bool) -> Form:
    def split(_subject: str, value: Any) -> _Slots:
        number, tensor = number_or_tensor(value, real=real)
        return tensor, number if tensor is None else unused

    return Form(f"Tensor? {{0}}s, {number_type} {{0}}", split, _either)


def _split_positions(subject: str, value: Any) -> _Slots:
    if not isinstance(value, str):
        return *number_or_tensor(value), False
    if value != "last":
        raise ValueError(f"{subject} is {value!r}, expected 'last', a number or one per batch item")
    return None, None, True


def _split_window(subject: str, window: Any) -> _Slots:
    sides = tuple(window) if isinstance(window, (list, tuple, range)) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"{subject} has {len(sides)} sides, expected (left, right) or one number")
    return sides


def _split_sizes(_subject: str, sizes: Any) -> _Slots:
    return (list(sizes) if isinstance(sizes, (list, tuple, range)) else None if sizes is None else [sizes, sizes],)


def _split_masked_dropout(subject: str, dropout: Any) -> _Slots:
    """Leave out the mask, which is a result. Tensors are copied, so that a backward sees what the forward saw."""
    if dropout is None:
        return (None,) * 6
    if not isinstance(dropout, Dropout):
        raise TypeError(f"{subject} is of type {type(dropout).__name__}, expected a seqkern.Dropout or None")
    slots = []
    for value in (dropout.p, dropout.seed, dropout.offset):
        number, tensor = number_or_tensor(value)
        if isinstance(number, int) and 2**63 <= number < 2**64:
            number -= 2**64
        slots += [number, snapshot(tensor) if tensor is not None and torch.is_grad_enabled() else tensor]
    return tuple(slots)


def _split_dropout(subject: str, dropout: Any) -> _Slots:
    if isinstance(dropout, Dropout) and dropout.mask is not None:
        raise ValueError(f"{subject} has a mask, expected none: only softmax writes one")
    return _split_masked_dropout(subject, dropout)


def _join_dropout(p: Any, p_tensor: Any, seed: Any, seed_tensor: Any, offset: Any, offset_tensor: Any) -> Any:
    if p is None and p_tensor is None:
        return None
    return Dropout(_either(p, p_tensor), _either(seed, seed_tensor), _either(offset, offset_tensor))


def _split_blocked(subject: str, blocked: Any) -> _Slots:
    if blocked is None:
        return None, None
    if not isinstance(blocked, Blocked):
        raise TypeError(f"{subject} is of type {type(blocked).__name__}, expected a seqkern.Blocked or None")
    return list(blocked.shape), [number for block in blocked.blocks for number in block]


def _join_blocked(shape: Any, blocks: Any) -> Blocked | None:
    return None if shape is None else Blocked(shape, list(zip(blocks[::2], blocks[1::2], strict=True)))


_DROPOUT = "float? p, Tensor? p_tensor, SymInt? seed, Tensor? seed_tensor, SymInt? offset, Tensor? offset_tensor"

FORMS = {
    Kind.ARRAY: Form("Tensor? {0}", lambda _, value: (as_tensor(value),)),
    Kind.ROWS: Form("Tensor? {0}", lambda _, value: (listed_or_tensor(value),)),
    Kind.INTEGERS: Form("Tensor? {0}", _split_vector),
    Kind.REAL_VECTOR: Form("Tensor? {0}", lambda subject, value: _split_vector(subject, value, real=True)),
    Kind.OFFSET: Form("SymInt {0}", lambda _, value: (value.item() if hasattr(value, "item") else value,)),
    Kind.OFFSETS: _number_or_vector("SymInt", unused=0, real=False),
    Kind.FACTORS: _number_or_vector("float", unused=1.0, real=True),
    Kind.REALS: _number_or_vector("float?", unused=None, real=True),
    Kind.POSITIONS: Form(
        "SymInt? {0}, Tensor? {0}s, bool {0}_last=False",
        _split_positions,
        lambda number, tensor, is_last: "last" if is_last else _either(number, tensor),
    ),
    Kind.WINDOW: Form("SymInt? left, SymInt? right", _split_window, lambda left, right: (left, right)),
    Kind.SIZES: Form("SymInt[]? {0}", _split_sizes),
    Kind.FLAG: Form("bool {0}", lambda _, value: (bool(value),)),
    Kind.OPTIONAL_FLAG: Form("bool? {0}"),
    Kind.REAL: Form("float? {0}"),
    Kind.INTEGER: Form("SymInt? {0}"),
    Kind.AXIS: Form("int {0}"),
    Kind.DTYPE: Form("int? {0}"),
    Kind.TEXT: Form("str? {0}"),
    Kind.DROPOUT: Form(_DROPOUT, _split_dropout, _join_dropout),
    Kind.MASKED_DROPOUT: Form(_DROPOUT, _split_masked_dropout, _join_dropout),
    Kind.BLOCKED: Form("SymInt[]? shape, SymInt[]? blocks", _split_blocked, _join_blocked),
    Kind.POST_OPS: Form("", lambda *_: (), tuple),  # They have an operator of their own.
}
