"""The formula of docs/longformer.md. Its *columns* are the places at which any item has a global token."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from seqkern._tables import LONGFORMER
from seqkern._torch.arguments import named
from seqkern._torch.formulas.attend import attend, rows_in_a_piece
from seqkern._torch.formulas.philox import weight_factors
from seqkern._torch.formulas.pieces import Piece
from seqkern._torch.tensors import accumulator_of
from seqkern._types import Options

_TWINS = ("global_q", "global_k", "global_v")
_EXPORTED = (*_TWINS, "mask", "is_global", "window", "compact_global_q", "scale", "backend")
_ALL = slice(None)


class _Tokens:
    """The roles of a call's tokens, as (B, S) flags."""

    def __init__(self, q: Tensor, options: dict[str, Any]) -> None:
        mask, is_global = options["mask"], options["is_global"]
        self.options, self.is_compact = options, options["compact_global_q"] and options["global_q"] is not None
        self.is_present = everyone = torch.ones(q.size(0), q.size(2), dtype=torch.bool, device=q.device)
        if mask is not None:
            self.is_present = (mask >= 0 if mask.is_floating_point() else mask.bool()).to(q.device)
        is_marked = ~everyone if is_global is None else is_global.to(q.device).bool()
        self.is_global, self.is_column = is_marked & self.is_present, is_marked.any(0)

    def seen_by_ordinary(self, rows: Tensor, keys: Tensor) -> Tensor:
        """Return (B, 1, ..., R, K) for rows (..., R) and keys (..., K)."""
        is_near = (rows.unsqueeze(-1) - keys.unsqueeze(-2)).abs() <= self.options["window"]
        is_ordinary = (self.is_present & ~self.is_global)[:, rows].unsqueeze(-1)
        is_present, is_global = (flags[:, keys].unsqueeze(-2) for flags in (self.is_present, self.is_global))
        return torch.unsqueeze(is_ordinary & is_present & (is_near | is_global), 1)

    def seen_by_global(self, rows: Tensor) -> Tensor:
        """Return (B, 1, R, S)."""
        return (self.is_global[:, rows].unsqueeze(-1) & self.is_present.unsqueeze(1)).unsqueeze(1)

    def from_compact(self, global_q: Tensor, rows: Tensor) -> Tensor:
        """Pick the rows' queries. Before an item's first global token, that is a row of zeros."""
        counts = self.is_global.long().cumsum(1)[:, None, rows, None]
        return pad(global_q, (0, 0, 1, 0)).gather(2, counts.expand(-1, global_q.size(1), -1, global_q.size(3)))

    def twins(self, *inputs: Tensor) -> list[Tensor]:
        """Return what the global rows use."""
        return [x if self.options[name] is None else self.options[name] for name, x in zip(_TWINS, inputs, strict=True)]


def whole(q: Tensor, k: Tensor, v: Tensor, given: Options) -> tuple[Tensor, Tensor]:
    """Return (out, lse) for ONNX, in memory that is linear in the length. Blocks of rows share their keys."""
    options = named(LONGFORMER, given, _EXPORTED, "ONNX")
    if (window := options["window"]) < 0:
        raise ValueError(f"longformer_attention: window is {window}, expected 0 or more")
    tokens, length, wide = _Tokens(q, options), q.size(2), accumulator_of(q.dtype)
    attend_wide = partial(attend, scale=options["scale"], whole=True)
    places = torch.arange(length, device=q.device)
    # With a first column, and two blocks at least, no size is 0 or 1, to which a tracer or a runtime gives a meaning.
    is_column = tokens.is_column | (places == 0)
    columns = is_column.nonzero()[:, 0]
    block, reach = torch.sym_min(torch.sym_max(window, 16), 128), torch.sym_min(window, length)
    starts = torch.arange((length - 1) // block + 2, device=q.device).unsqueeze(1) * block
    rows = (starts + torch.arange(block, device=q.device)).clamp(max=length - 1)
    near = starts + torch.arange(block + 2 * reach, device=q.device) - reach
    keys = near.clamp(0, length - 1)
    counts = (keys == near) & ~is_column[keys]  # A column counts once, among the others.
    far = columns.expand(starts.size(0), -1)
    keys, counts = torch.cat([keys, far], 1), torch.cat([counts, far >= 0], 1)
    visible = tokens.seen_by_ordinary(rows, keys) & counts.unsqueeze(1)
    blocks = attend_wide(q.to(wide)[:, :, rows], k.to(wide)[:, :, keys], v.to(wide)[:, :, keys], visible)
    out, lse = (x.flatten(2, 3).index_select(2, places) for x in blocks)
    if options["is_global"] is None:
        return out, lse

    global_q, global_k, global_v = (x.to(wide) for x in tokens.twins(q, k, v))
    global_q = tokens.from_compact(global_q, columns) if tokens.is_compact else global_q.index_select(2, columns)
    results = attend_wide(global_q, global_k, global_v, tokens.seen_by_global(columns))
    global_out, global_lse = (x.index_select(2, is_column.long().cumsum(0) - 1) for x in results)
    is_global = tokens.is_global.unsqueeze(1)
    return global_out.where(is_global.unsqueeze(-1), out), global_lse.where(is_global, lse)


def pieces(q: Tensor, k: Tensor, v: Tensor, given: Options) -> Iterator[Piece]:
    """Divide the ordinary rows, then the global ones. To the rows of the other kind a piece adds a constant."""
    tokens = _Tokens(q, named(LONGFORMER, given, (*_EXPORTED, "dropout"), "forward mode or a second derivative"))
    length, window = q.size(2), tokens.options["window"]
    places, columns = torch.arange(length, device=q.device), tokens.is_column.nonzero()[:, 0]
    on_host = columns.cpu()
    step = min(rows_in_a_piece(q, min(2 * window + len(columns), length)), max(2 * window, 256))
    for start in range(0, length, step):
        first, stop = max(start - window, 0), min(start + step + window, length)
        before, within = int((on_host < first).sum()), int((on_host < stop).sum())
        rows, keys = places[start : start + step], torch.cat([columns[:before], places[first:stop], columns[within:]])
        at_rows, at_keys = (_ALL, _ALL, slice(start, start + step)), (_ALL, _ALL, keys)
        compute = partial(_piece, tokens, rows, keys, tokens.seen_by_ordinary(rows, keys), False)
        yield Piece(compute, [(q, at_rows), (k, at_keys), (v, at_keys)], [(0, at_rows), (1, at_rows)])

    global_q, global_k, global_v = tokens.twins(q, k, v)
    for start in range(0, len(columns), step := rows_in_a_piece(q, length)):
        rows = columns[start : start + step]
        at_columns = (_ALL, _ALL, rows)
        yield Piece(
            partial(_piece, tokens, rows, places, tokens.seen_by_global(rows), tokens.is_compact),
            [(global_q, ... if tokens.is_compact else at_columns), (global_k, ...), (global_v, ...)],
            [(0, at_columns), (1, at_columns)],
        )


def _piece(
    tokens: _Tokens, rows: Tensor, keys: Tensor, visible: Tensor, is_compact: bool, q: Tensor, k: Tensor, v: Tensor
) -> Sequence[Tensor]:
    q = tokens.from_compact(q, rows) if is_compact else q
    factors = weight_factors(tokens.options["dropout"], q, rows, keys)
    return attend(q, k, v, visible, scale=tokens.options["scale"], factors=factors)
