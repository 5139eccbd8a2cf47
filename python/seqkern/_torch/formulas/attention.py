"""The formula of docs/attention.md."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqkern._tables import ATTENTION
from seqkern._torch.arguments import named
from seqkern._torch.formulas.attend import attend, rows_in_a_piece
from seqkern._torch.formulas.philox import weight_factors
from seqkern._torch.formulas.pieces import Piece
from seqkern._torch.tensors import accumulator_of
from seqkern._types import Options

_EXPORTED = ("mask", "scale", "softcap", "causal", "window", "q_offset", "kv_lengths", "backend")
_DIFFERENTIATED = (*_EXPORTED, "dropout", "q_starts", "kv_starts", "batch_invariant")
_ALL = slice(None)
_FAR = 2**61  # Beyond every token. A sum of three such numbers still fits 64 bits.


class _Band(NamedTuple):
    """Query i sees the keys from i + first to i + last that are below `length`. Each is None, a number or per item."""

    first: Any
    last: Any
    length: Any

    def keys(self, rows: range, count: int) -> range:
        """Return keys beyond which these queries see none."""
        start = rows.start + self.first if isinstance(self.first, int) else 0
        stop = rows.stop + self.last if isinstance(self.last, int) else count
        return range(max(start, 0), min(stop, count))

    def conditions(self, rows: Tensor, keys: Tensor) -> Iterator[Tensor]:
        """Yield masks that broadcast to the scores."""
        if self.first is not None:
            yield keys >= rows.unsqueeze(1) + self.first
        if self.last is not None:
            yield keys <= rows.unsqueeze(1) + self.last
        if self.length is not None:
            yield keys.unsqueeze(0) < self.length


def _band(q: Tensor, queries: int, keys: int, options: dict[str, Any]) -> _Band:
    (left, right), offset, length = options["window"], options["q_offset"], options["kv_lengths"]
    offset, length = (
        x.to(q.device, torch.long).reshape(-1, 1, 1, 1) if isinstance(x, Tensor) else x for x in (offset, length)
    )
    if offset is None:
        offset = keys - queries
    elif isinstance(offset, str):
        offset = (keys if length is None else length) - queries
    elif isinstance(offset, int):
        offset = min(max(offset, -_FAR), _FAR)
    left, right = (min(side, 2 * _FAR) if isinstance(side, int) else side for side in (left, right))
    right = 0 if options["causal"] else right
    return _Band(None if left is None else offset - left, None if right is None else offset + right, length)


def _attend(
    band: _Band,
    rows: Tensor,
    keys: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    conditions, bias = list(band.conditions(rows, keys)), None
    if mask is not None:
        mask = mask[(None,) * (2 - mask.dim())]
        bias = mask.to(q.dtype) if mask.is_floating_point() else None
        conditions.append(mask if bias is None else bias != -math.inf)
    if q.size(1) != k.size(1):
        k, v = (x.unsqueeze(2).expand(-1, -1, q.size(1) // k.size(1), -1, -1).flatten(1, 2) for x in (k, v))
    visible = reduce(torch.logical_and, conditions) if conditions else None
    return attend(q, k.to(q.dtype), v.to(q.dtype), visible, bias=bias, **others)


def whole(q: Tensor, k: Tensor, v: Tensor, given: Options) -> tuple[Tensor, Tensor]:
    """Return (out, lse) for ONNX."""
    options = named(ATTENTION, given, _EXPORTED, "ONNX")
    _check(q, k, options)
    rows, keys = (torch.arange(x.size(2), device=q.device) for x in (q, k))
    band, wide = _band(q, q.size(2), k.size(2), options), q.to(accumulator_of(q.dtype))
    return _attend(
        band, rows, keys, wide, k, v, options["mask"], scale=options["scale"], softcap=options["softcap"], whole=True
    )


def _check(q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
    """An export runs no kernel, so refuse what a kernel would and the formula would give some meaning."""
    mask, (left, right) = options["mask"], options["window"]
    if mask is not None and not (mask.is_floating_point() or mask.dtype == torch.bool):
        raise TypeError(f"attention: mask has type {mask.dtype}, expected bool or a floating type")
    for name, value in (("softcap", options["softcap"]), ("window", left), ("window", right)):
        if value is not None and value < 0:
            raise ValueError(f"attention: {name} has the value {value}, expected 0 or more")
    if options["kv_lengths"] is not None and options["q_offset"] is None and q.size(2) != k.size(2):
        is_one_sided = options["causal"] or right is not None
        if left is not None or (is_one_sided and q.size(2) > 1):
            raise ValueError('attention: q_offset is not given with kv_lengths, expected q_offset="last" or Tk - Tq')


def pieces(q: Tensor, k: Tensor, v: Tensor, given: Options) -> Iterator[Piece]:
    """Divide each sequence by its queries."""
    options = named(ATTENTION, given, _DIFFERENTIATED, "forward mode or a second derivative")
    mask = options["mask"]
    for item, queries, keys, own in _sequences(q, k, options):
        band, step = _band(q, len(queries), len(keys), own), rows_in_a_piece(q, len(keys))
        for start in range(0, len(queries), step):
            rows = range(start, min(start + step, len(queries)))
            if not (columns := band.keys(rows, len(keys))):
                continue
            of_rows, of_keys = (slice(x[y.start], x[y[-1]] + 1) for x, y in ((queries, rows), (keys, columns)))
            at_rows, at_keys = (_ALL, _ALL, of_rows), (_ALL, _ALL, of_keys)
            at_mask = _broadcast_index(mask, of_rows, of_keys)
            yield Piece(
                partial(_piece, options, band, item, rows, columns),
                [(q, at_rows), (k, at_keys), (v, at_keys), (mask, at_mask), (options["scale"], ...)],
                [(0, at_rows), (1, at_rows)],
            )


def _piece(options: dict[str, Any], band: _Band, item: int, rows: range, keys: range, *inputs: Any) -> Sequence[Tensor]:
    q, k, v, mask, scale = inputs
    indices = [torch.arange(span.start, span.stop, device=q.device) for span in (rows, keys)]
    factors = weight_factors(options["dropout"], q, indices[0], indices[1], item)
    return _attend(
        band, indices[0], indices[1], q, k, v, mask, scale=scale, softcap=options["softcap"], factors=factors
    )


def _broadcast_index(mask: Tensor | None, *spans: slice) -> tuple[Any, ...]:
    sizes = () if mask is None else mask.shape[-2:]
    return ..., *(_ALL if size == 1 else span for size, span in zip(sizes, spans[2 - len(sizes) :], strict=True))


def _sequences(q: Tensor, k: Tensor, options: dict[str, Any]) -> Iterator[tuple[int, range, range, dict[str, Any]]]:
    """Yield each packed sequence's number, queries, keys and options. A dense batch counts as one."""
    q_starts, kv_starts = options["q_starts"], options["kv_starts"]
    if q_starts is None:
        yield 0, range(q.size(2)), range(k.size(2)), options
        return
    q_spans, kv_spans = (pairwise(x.tolist()) for x in (q_starts, q_starts if kv_starts is None else kv_starts))
    shared = options | {"q_offset": "last"} if options["q_offset"] is None else options
    listed = [name for name in ("q_offset", "kv_lengths") if getattr(options[name], "ndim", 0)]
    for item, (queries, keys) in enumerate(zip(q_spans, kv_spans, strict=True)):
        yield item, range(*queries), range(*keys), shared | {name: options[name][item] for name in listed}
