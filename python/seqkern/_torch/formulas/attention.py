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

# The options that a piece reads, as they may have derivatives.
_READ = ("mask", "scale", "distance_bias", "sinks")
_EXPORTED = (*_READ, "mask_block", "softcap", "causal", "window", "q_offset", "kv_lengths", "backend")
_DIFFERENTIATED = (*_EXPORTED, "dropout", "q_starts", "kv_starts", "batch_invariant")
_PURPOSE = "forward mode or a second derivative"
_ALL = slice(None)
_FAR = 2**61  # Beyond every token. A sum of three such numbers still fits 64 bits.


class _Band(NamedTuple):
    """Query i stands at i + offset, and sees the keys from i + first to i + last that are below `length`.

    Each is None, a number or per item.
    """

    offset: Any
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
    return _Band(offset, None if left is None else offset - left, None if right is None else offset + right, length)


def _attend(
    band: _Band,
    rows: Tensor,
    keys: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    **others: Any,
) -> tuple[Tensor, Tensor]:
    conditions = list(band.conditions(rows, keys))
    biases: list[Tensor] = []
    if (mask := options["mask"]) is not None:
        mask = mask[(None,) * (2 - mask.dim())]
        if options["mask_block"] is not None:
            mask = _by_element(mask, options["mask_block"], rows, keys)
        (biases if mask.is_floating_point() else conditions).append(mask)
    if options["distance_bias"] is not None:
        biases.append(_by_distance(options["distance_bias"], keys - rows.unsqueeze(1) - band.offset))
    biases = [bias.to(q.dtype) for bias in biases]
    conditions += [bias != -math.inf for bias in biases]
    if q.size(1) != k.size(1):
        k, v = (x.unsqueeze(2).expand(-1, -1, q.size(1) // k.size(1), -1, -1).flatten(1, 2) for x in (k, v))
    visible = reduce(torch.logical_and, conditions) if conditions else None
    return attend(
        q,
        k.to(q.dtype),
        v.to(q.dtype),
        visible,
        scale=options["scale"],
        softcap=options["softcap"],
        bias=reduce(torch.add, biases) if biases else None,
        sinks=None if options["sinks"] is None else _as_column(options["sinks"].to(q)),
        **others,
    )


def _by_element(visible: Tensor, block: Sequence[int], rows: Tensor, keys: Tensor) -> Tensor:
    for axis, size, tokens in zip((-2, -1), block, (rows, keys), strict=True):
        # A size of 1 broadcasts, and an exported program learns only later whether that is so.
        visible = visible.index_select(axis, (tokens // size).clamp(max=visible.size(axis) - 1))
    return visible


def _by_distance(table: Tensor, distances: Tensor) -> Tensor:
    heads, reach = torch.arange(table.size(0), device=table.device), table.size(1) // 2
    return table[heads.view(-1, 1, 1), distances.clamp(-reach, reach) + reach]


def _as_column(sinks: Tensor) -> Tensor:
    """A sink of -inf is none, and so has no derivative."""
    return sinks.where(sinks != -math.inf, -math.inf).view(-1, 1, 1)


def whole(q: Tensor, k: Tensor, v: Tensor, given: Options) -> tuple[Tensor, Tensor]:
    """Return (out, lse) for ONNX."""
    options = named(ATTENTION, given, _EXPORTED, "ONNX")
    _check(q, k, options)
    rows, keys = (torch.arange(x.size(2), device=q.device) for x in (q, k))
    band, wide = _band(q, q.size(2), k.size(2), options), q.to(accumulator_of(q.dtype))
    return _attend(band, rows, keys, wide, k, v, options, whole=True)


def _check(q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
    """An export runs no kernel, so refuse what a kernel would and the formula would give some meaning."""
    mask, (left, right) = options["mask"], options["window"]
    if mask is not None and not (mask.is_floating_point() or mask.dtype == torch.bool):
        raise TypeError(f"attention: mask has type {mask.dtype}, expected bool or a floating type")
    if (block := options["mask_block"]) is not None:
        _check_blocks(mask, block, (q.size(2), k.size(2)))
    if (bias := options["distance_bias"]) is not None and (bias.dim() != 2 or bias.size(1) % 2 == 0):
        raise ValueError(f"attention: distance_bias has shape {tuple(bias.shape)}, expected (Hq or 1, 2R + 1)")
    if (sinks := options["sinks"]) is not None and sinks.shape != q.shape[1:2]:
        raise ValueError(f"attention: sinks has shape {tuple(sinks.shape)}, expected one per query head")
    for name, value in (("softcap", options["softcap"]), ("window", left), ("window", right)):
        if value is not None and value < 0:
            raise ValueError(f"attention: {name} has the value {value}, expected 0 or more")
    if options["kv_lengths"] is not None and options["q_offset"] is None and q.size(2) != k.size(2):
        is_one_sided = options["causal"] or right is not None
        if left is not None or bias is not None or (is_one_sided and q.size(2) > 1):
            raise ValueError('attention: q_offset is not given with kv_lengths, expected q_offset="last" or Tk - Tq')


def _check_blocks(visible: Tensor, block: Sequence[int], tokens: Sequence[int]) -> None:
    if visible.dtype != torch.bool:
        raise TypeError(f"attention: mask has type {visible.dtype}, expected bool for a mask of blocks")
    if min(block) < 1:
        raise ValueError(f"attention: the mask's blocks have a size of {min(block)}, expected 1 or more")
    for found, size, count in zip(reversed(visible.shape), reversed(block), reversed(tokens), strict=False):
        if isinstance(found, int) and isinstance(count, int) and found not in (1, -(-count // size)):
            raise ValueError(f"attention: mask has shape {tuple(visible.shape)}, expected an element for each block")


def pieces(q: Tensor, k: Tensor, v: Tensor, given: Options) -> Iterator[Piece]:
    """Divide each sequence by its queries."""
    options = named(ATTENTION, given, _DIFFERENTIATED, _PURPOSE)
    if k.element_size() == 1:
        raise NotImplementedError(f"attention: k has 8 bits, expected q's type for {_PURPOSE}")
    mask, sinks = options["mask"], options["sinks"]
    for item, queries, keys, own in _sequences(q, k, options):
        band, step = _band(q, len(queries), len(keys), own), rows_in_a_piece(q, len(keys))
        for start in range(0, len(queries), step):
            rows = range(start, min(start + step, len(queries)))
            at_rows = (_ALL, _ALL, _part(queries, rows))
            if not (columns := band.keys(rows, len(keys))):
                if sinks is not None:
                    yield Piece(partial(_sinks_alone, (*q.shape[:2], len(rows))), [(sinks, ...)], [(1, at_rows)])
                continue
            at_keys = (_ALL, _ALL, _part(keys, columns))
            at_mask = ... if options["mask_block"] else _broadcast_index(mask, at_rows[2], at_keys[2])
            yield Piece(
                partial(_piece, options, band, item, rows, columns),
                [
                    (q, at_rows),
                    (k, at_keys),
                    (v, at_keys),
                    (mask, at_mask),
                    *((options[name], ...) for name in _READ[1:]),
                ],
                [(0, at_rows), (1, at_rows)],
            )


def _part(tokens: range, own: range) -> slice:
    return slice(tokens[own.start], tokens[own[-1]] + 1)


def _sinks_alone(shape: Sequence[int], sinks: Tensor) -> Sequence[Tensor]:
    """Return the lse of queries that see no key."""
    return (_as_column(sinks).squeeze(-1).expand(shape),)


def _piece(options: dict[str, Any], band: _Band, item: int, rows: range, keys: range, *inputs: Any) -> Sequence[Tensor]:
    q, k, v, *read = inputs
    indices = [torch.arange(span.start, span.stop, device=q.device) for span in (rows, keys)]
    factors = weight_factors(options["dropout"], q, indices[0], indices[1], item)
    return _attend(
        band, indices[0], indices[1], q, k, v, options | dict(zip(_READ, read, strict=True)), factors=factors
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
