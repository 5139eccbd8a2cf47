"""Between a whole sequence and the ranks' slices of it."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqkern._torch.compiler import never_traced
from seqkern._torch.private import DisableAutocast
from seqkern._torch.tensors import accumulator_of
from seqkern.distributed._agreement import Agreement
from seqkern.distributed._checks import check_tensor, shape_without
from seqkern.distributed._first_order import FirstOrder
from seqkern.distributed._group import Group
from seqkern.distributed._layouts import Layout, check_layout, chunks_by_rank, take


def shard(tensor: Tensor, *, dim: int = 2, group: ProcessGroup | None = None, layout: Layout = "contiguous") -> Tensor:
    """Copy this rank's slice out of a whole sequence, which runs along `dim`. Nothing is sent.

    The slices' lengths differ by at most one, and the longer ones go to the first ranks.
    """
    _check(tensor, dim, layout, "distributed.shard: ")
    ranks = Group("shard", group)
    length, longer = divmod(tensor.size(dim), ranks.size)
    chunks = chunks_by_rank([length + (rank < longer) for rank in range(ranks.size)], layout)[ranks.rank]
    return _join([take(tensor, chunk.positions, dim) for chunk in chunks], dim)


@never_traced
def gather(tensor: Tensor, *, dim: int = 2, group: ProcessGroup | None = None, layout: Layout = "contiguous") -> Tensor:
    """Give every rank the whole sequence, from slices of any lengths along `dim`.

    A slice gets the gradient of the mean of the ranks' losses, which is that of the loss if all compute the same.
    """
    ranks = Group("gather", group)
    with Agreement("gather", ranks) as agreement:
        _check(tensor, dim, layout)
        dim %= tensor.dim()
        agreement.own_lengths = (tensor.size(dim), 0)
        agreement.terms |= {
            "the shape of tensor": shape_without(tensor, dim),
            "the type of tensor": tensor.dtype,
            "the device of tensor": tensor.device.type,
            "requires_grad of tensor": tensor.requires_grad and torch.is_grad_enabled(),
            "layout": layout,
        }

    slices = [
        tensor if rank == ranks.rank else tensor.new_empty((*tensor.shape[:dim], length, *tensor.shape[dim + 1 :]))
        for rank, length in enumerate(agreement.q_lengths)
    ]
    peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
    own = tensor.contiguous()
    ranks.connect(own)
    ranks.exchange([(peer, own) for peer in peers], [(peer, slices[peer]) for peer in peers]).wait()

    parts = [
        (chunk.positions.start, take(part, chunk.local(chunk.positions), dim))
        for part, chunks in zip(slices, chunks_by_rank(agreement.q_lengths, layout), strict=True)
        for chunk in chunks
    ]
    whole = _join([part for _, part in sorted(parts, key=lambda placed: placed[0])], dim)
    return whole if ranks.size == 1 else cast("Tensor", _Replicated.apply(whole, ranks))


class _Replicated(torch.autograd.Function):
    """Marks a tensor of which each rank has a copy, so that its gradient is the mean of theirs."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, ranks: Group) -> Tensor:
        ctx.ranks = ranks
        ctx.mark_dirty(whole)  # Otherwise the result would be a view, which could not be changed in place.
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        def mean(own: Tensor) -> Any:
            return (ctx.ranks.all_reduce(own.to(accumulator_of(own.dtype), copy=True)) / ctx.ranks.size).to(own.dtype)

        return FirstOrder.apply("gather", mean, gradient), None


def _join(parts: list[Tensor], dim: int) -> Tensor:
    with DisableAutocast():  # Under it, torch.cat refuses the 16-bit type that it does not use.
        return torch.cat(parts, dim)


def _check(tensor: Tensor, dim: int, layout: Layout, prefix: str = "") -> None:
    check_tensor(f"{prefix}tensor", tensor)
    check_layout(layout, prefix)
    if dim not in range(-tensor.dim(), tensor.dim()):
        raise ValueError(f"{prefix}dim is {dim!r}, expected a dimension of the shape {tuple(tensor.shape)}")
