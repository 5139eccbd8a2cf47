"""Looks into an operator's arguments."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from seqkern._options import Table
from seqkern._torch.private import is_in_forward_mode, tree_map
from seqkern._types import Options


def is_floating(value: Any) -> bool:
    """Tell whether a value can have a derivative."""
    return isinstance(value, Tensor) and value.is_floating_point()


def has_tangent(values: Any) -> bool:
    """Tell whether a dual tensor lies in nested lists and tuples."""
    return is_in_forward_mode() and any(
        is_floating(value) and forward_ad.unpack_dual(value).tangent is not None for value in leaves_of(values)
    )


def is_dtensor(value: Any) -> bool:
    """Tell a DTensor by its name, as importing its module takes a second."""
    return type(value).__name__ == "DTensor"


def dense_order(like: Tensor) -> list[int]:
    """Return the axes in the order that the C++ Layout::dense_like gives them in memory. Sizes may be symbolic."""
    places = [axis for axis in range(like.dim()) if like.size(axis) > 1 and like.stride(axis) != 0]
    by_stride = iter(sorted(places, key=lambda axis: -like.stride()[axis]))
    return [next(by_stride) if axis in places else axis for axis in range(like.dim())]


def leaves_of(values: Any) -> list[Any]:
    """List what lies in nested lists and tuples."""
    leaves: list[Any] = []
    tree_map(leaves.append, values)
    return leaves


def with_leaves(outline: Any, leaves: Sequence[Any]) -> Any:
    """Undo `leaves_of`."""
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), outline)


def split_tensors(values: Sequence[Any]) -> tuple[list[Tensor | None], list[Any]]:
    """Make two lists as long as `values`, with None in place of the others and of the tensors."""
    tensors = [value if value is not None and isinstance(value, Tensor) else None for value in values]
    return tensors, [value if tensor is None else None for value, tensor in zip(values, tensors, strict=True)]


def join_tensors(tensors: Sequence[Tensor | None], others: Sequence[Any]) -> list[Any]:
    """Undo `split_tensors`."""
    return [other if tensor is None else tensor for tensor, other in zip(tensors, others, strict=True)]


def unknown_option(table: Table, options: Options, known: Collection[str]) -> str | None:
    """Name an option that is given and not among `known`. A mask is known as a tensor only."""
    for row, value in zip(table.rows, options, strict=True):
        is_known = row.name in known and (row.name != "mask" or isinstance(value, Tensor))
        is_unset = value is row.default or (value is False and row.default is None)
        if not (is_known or is_unset or (isinstance(value, int | float | str | tuple) and value == row.default)):
            return row.name
    return None


def named(table: Table, options: Options, known: Collection[str], purpose: str) -> dict[str, Any]:
    """Return the options by name, for code that knows only some. So one that a table gains is never ignored."""
    if name := unknown_option(table, options, known):
        raise NotImplementedError(f"{table.operator}: {name} is given, expected none for {purpose}")
    return dict(zip(table.names, options, strict=True))
