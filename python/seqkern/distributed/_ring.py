"""Ring attention's forward and backward, along the steps of a schedule."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import seqkern as sk
from seqkern.distributed._first_order import FirstOrder
from seqkern.distributed._group import Group, Transfer
from seqkern.distributed._layouts import take
from seqkern.distributed._schedule import Span, Step
from seqkern.distributed._sums import Merge, Sum, finite_below, wide_result

_Visitors = list[tuple[Span, Tensor, Tensor]]
"""The spans that a step takes, each with its keys and values."""
_INPUTS = ("q", "k", "v", "distance_bias", "sinks")


class Ring(NamedTuple):
    """One call, but for its tensors."""

    group: Group
    steps: list[Step]
    options: dict[str, Any]
    """Those that are the same for every block."""

    def with_bias(self, distance_bias: Tensor | None) -> "Ring":
        """Add the one tensor that every block shares."""
        return self._replace(options=self.options | {"distance_bias": distance_bias})


class RingAttention(torch.autograd.Function):
    """One node of the graph for the whole call, so that autograd cannot order the ranks' transfers differently."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, distance_bias: Tensor | None, sinks: Tensor | None, ring: Ring
    ) -> tuple[Tensor, Tensor]:
        """Merge this rank's queries' results over each visitor."""
        merge = Merge(q, v.size(3), sinks)
        for _, visitors in _circulate(ring, k, v):
            _attend(ring.with_bias(distance_bias), q, visitors, merge)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, distance_bias, sinks, merge.out, merge.lse)
        ctx.set_materialize_grads(False)
        return merge.out.to(q.dtype), merge.lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the gradients of those inputs that require one, which are the same on all ranks."""
        wanted = [name for name, needed in zip(_INPUTS, ctx.needs_input_grad, strict=False) if needed]
        find = partial(_gradients, ctx.ring, wanted)
        return *FirstOrder.apply("attention", find, dout, dlse, *ctx.saved_tensors), None


def _gradients(ring: Ring, wanted: list[str], *tensors: Any) -> tuple[Tensor | None, ...]:
    dout, dlse, q, k, v, distance_bias, sinks, out, lse = tensors
    dout = torch.zeros_like(out, dtype=q.dtype) if dout is None else dout
    inputs = {"q": q, "k": k, "v": v, "distance_bias": distance_bias}
    sums = {name: Sum(inputs[name]) for name in wanted if name in inputs}
    if sums:
        _sum_blocks(ring.with_bias(distance_bias), (dout, q, out, lse, dlse), k, v, sums)
    dsinks = _sinks_gradient(sinks, dout, dlse, out, lse) if "sinks" in wanted else None
    return *(sums.pop(name).result() if name in sums else None for name in inputs), dsinks


def _sinks_gradient(sinks: Tensor, dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor) -> Tensor:
    """No block has the sinks, as a row may have any number of blocks, or none."""
    weights = (sinks.unsqueeze(1) - finite_below(lse)).exp()
    return (weights * ((0 if dlse is None else dlse) - (out * dout).sum(3))).sum((0, 2))


def _sum_blocks(ring: Ring, by_row: tuple[Any, ...], k: Tensor, v: Tensor, sums: dict[str, Sum]) -> None:
    """Fetch the keys and values again, and send each visitor's gradients home during the next step."""
    travelling = {name: tensor for name, tensor in (("k", k), ("v", v)) if name in sums}
    homecoming = None
    for step, visitors in _circulate(ring, k, v):
        shares = [share for visitor in visitors for share in _differentiate(ring, by_row, *visitor, sums)]
        if homecoming is not None:
            homecoming.add_to(sums)
        homecoming = _send_home(ring.group, step, shares, travelling)
        del shares
    if homecoming is not None:
        homecoming.add_to(sums)


def _circulate(ring: Ring, k: Tensor, v: Tensor) -> Iterator[tuple[Step, _Visitors]]:
    """Yield each step's visitors while those of the next are on their way. No more than two steps' are in memory."""
    step = ring.steps[0]
    visitors = [(span, take(k, span.keys), take(v, span.keys)) for span in step.taken]
    for following in ring.steps[1:]:
        coming = [(span, _room(k, span), _room(v, span)) for span in following.taken]
        transfer = ring.group.exchange(
            [(following.target, take(tensor, span.keys)) for span in following.given for tensor in (k, v)],
            [(following.source, tensor) for visitor in coming for tensor in visitor[1:]],
        )
        yield step, visitors
        visitors.clear()
        transfer.wait()
        step, visitors = following, coming
    yield step, visitors
    visitors.clear()


def _room(like: Tensor, span: Span) -> Tensor:
    return like.new_empty((*like.shape[:2], len(span.keys), like.size(3)))


def _attend(ring: Ring, q: Tensor, visitors: _Visitors, merge: Merge) -> None:
    for span, k, v in visitors:
        for rows, keys, hiding in span.blocks:
            queries = take(q, rows)
            options: dict[str, Any] = hiding | ring.options | {"out": wide_result(queries, v.size(3))}
            merge.add(rows, *sk.attention(queries, take(k, keys), take(v, keys), return_lse=True, **options))


def _differentiate(
    ring: Ring, by_row: tuple[Any, ...], span: Span, k: Tensor, v: Tensor, sums: dict[str, Sum]
) -> list[Tensor]:
    """Add a visitor's share to the sums for q and the bias, and return the wanted gradients of its keys and values.

    Given the `out` and `lse` over all keys, a block's backward gives exactly that block's terms of each gradient.
    """
    shares = {name: Sum(tensor) for name, tensor in (("k", k), ("v", v)) if name in sums}
    for rows, keys, hiding in span.blocks:
        dout, q, out, lse = (take(tensor, rows) for tensor in by_row[:4])
        dlse = None if by_row[4] is None else take(by_row[4], rows)
        gradients = sk.attention_backward(
            dout, q, take(k, keys), take(v, keys), out, lse, dlse=dlse, wanted=sums, **hiding, **ring.options
        )
        if gradients.q is not None:
            sums["q"].add(rows, gradients.q)
        if gradients.distance_bias is not None:
            sums["distance_bias"].add_whole(gradients.distance_bias)
        for name, share in shares.items():
            share.add(keys, getattr(gradients, name))
    return [share.result() for share in shares.values()]


class _Homecoming(NamedTuple):
    """One step's gradients of this rank's keys and values."""

    transfer: Transfer | None
    parts: list[tuple[str, range, Tensor]]

    def add_to(self, sums: dict[str, Sum]) -> None:
        if self.transfer is not None:
            self.transfer.wait()
        while self.parts:
            name, keys, part = self.parts.pop()
            sums[name].add(keys, part)


def _send_home(group: Group, step: Step, shares: list[Tensor], inputs: dict[str, Tensor]) -> _Homecoming:
    """Start a step's transfer in reverse, with gradients in place of the keys and values."""
    places = [(name, span) for span in step.given for name in inputs]
    transfer, parts = None, shares
    if step.source != group.rank:
        parts = [_room(inputs[name], span) for name, span in places]
        transfer = group.exchange([(step.source, share) for share in shares], [(step.target, part) for part in parts])
    return _Homecoming(transfer, [(name, span.keys, part) for (name, span), part in zip(places, parts, strict=True)])
