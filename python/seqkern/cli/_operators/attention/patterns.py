"""Sparse masks, each as a rule that FlexAttention can compile and that NumPy or PyTorch can expand to a dense mask."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from seqkern.cli._bench.arrays import as_tensor

_Rule: TypeAlias = Callable[[Any, Any], Any]  # Whether queries see keys, from their positions, which broadcast.
_Place: TypeAlias = Callable[[np.ndarray], Any]  # Puts a table where the positions are.

_BLOCK = 128  # FlexAttention's own size.
_DOCUMENTS = 12
_REACH = 6  # A neighbourhood of 13 x 13.


def _blocks(tokens: int, place: _Place) -> _Rule:
    """Show a tenth of the blocks: those on the diagonal, and others at random."""
    side = -(-tokens // _BLOCK)
    ranks = np.random.default_rng(0).permutation(side * side).reshape(side, side)
    np.fill_diagonal(ranks, -1)
    shown = place(ranks <= np.quantile(ranks, 0.1))
    return lambda query, key: shown[query // _BLOCK, key // _BLOCK]


def _prefix(tokens: int, _: _Place) -> _Rule:
    """Show the first quarter of the keys to every query, and the others causally."""
    length = tokens // 4
    return lambda query, key: (key < length) | (key <= query)


def _documents(tokens: int, place: _Place) -> _Rule:
    """Show the earlier keys of a query's own document. The documents end at random places."""
    ends = np.sort(np.random.default_rng(0).integers(tokens, size=_DOCUMENTS - 1))
    document = place(np.searchsorted(ends, np.arange(tokens)).astype(np.int32))
    return lambda query, key: (document[query] == document[key]) & (key <= query)


def _neighbourhood(tokens: int, _: _Place) -> _Rule:
    """Show the nearby pixels of an image that lies row by row, and whose width is a power of two."""
    width = 2 ** (tokens.bit_length() // 2)
    return lambda query, key: (
        (abs(query // width - key // width) <= _REACH) & (abs(query % width - key % width) <= _REACH)
    )


PATTERNS = {"blocks": _blocks, "prefix": _prefix, "documents": _documents, "neighbourhood": _neighbourhood}


def rule_beside(pattern: str, tokens: int, array: Any) -> _Rule:
    """Return a pattern's rule, for positions of this array's kind and device."""
    return PATTERNS[pattern](tokens, lambda table: _beside(array, table))


def dense_mask(pattern: str, tokens: int, array: Any) -> Any:
    """Return a pattern's (T, T) flags, of this array's kind and device."""
    positions = _beside(array, np.arange(tokens, dtype=np.int32))
    return rule_beside(pattern, tokens, array)(positions[:, None], positions)


def _beside(array: Any, table: np.ndarray) -> Any:
    return table if isinstance(array, np.ndarray) else as_tensor(table).to(array.device)
