"""Derivatives of a function that is a sum of small pieces.

Such a function's gradient is one too, and so is its tangent. So a derivative of any order holds the temporaries of only
one piece at a time, and saves nothing but its inputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqkern._torch.arguments import is_floating, leaves_of, with_leaves
from seqkern._torch.private import DisableAutocast, never_compiled

# A value, or the number of a result, and an index into it that names no element twice.
Part = tuple[Any, Any]


class Piece(NamedTuple):
    """Adds `compute(*parts that it reads)` to parts of the results. What it does not read counts as a constant."""

    compute: Callable[..., Sequence[Tensor]]
    reads: Sequence[Part]
    writes: Sequence[Part]


Pieces = Callable[..., Iterable[Piece]]


def one_piece(whole: Callable[..., Sequence[Tensor]], *arguments: Any, results: int = 1) -> list[Piece]:
    """Serve a function whose temporaries are no larger than its inputs and results."""
    reads = [(leaf, ...) for leaf in leaves_of(arguments)]
    return [Piece(lambda *leaves: whole(*with_leaves(arguments, leaves)), reads, [(n, ...) for n in range(results)])]


def pulled_back(pieces: Iterable[Piece], inputs: Sequence[Any], seeds: Sequence[Any]) -> Iterator[Piece]:
    """Give the pieces of the gradients of `inputs`, from those of the results. A seed that is None is zero."""
    numbers = {id(value): number for number, value in enumerate(inputs)}
    for compute, reads, writes in pieces:
        varied = [place for place, (value, _) in enumerate(reads) if id(value) in numbers]
        seeded = [place for place, (number, _) in enumerate(writes) if seeds[number] is not None]
        if varied and seeded:
            yield Piece(
                partial(_pull_back, compute, varied, seeded),
                [*reads, *((seeds[writes[place][0]], writes[place][1]) for place in seeded)],
                [(numbers[id(reads[place][0])], reads[place][1]) for place in varied],
            )


def _pull_back(compute: Callable[..., Any], varied: list[int], seeded: list[int], *values: Any) -> Any:
    inputs, seeds = values[: -len(seeded)], values[-len(seeded) :]

    def seeded_results(*variables: Tensor) -> list[Tensor]:
        results = compute(*_replaced(inputs, varied, variables))
        return [results[place] for place in seeded]

    results, pull = torch.func.vjp(seeded_results, *(inputs[place] for place in varied))[:2]
    return pull([seed.to(result) for seed, result in zip(seeds, results, strict=True)])


def _replaced(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, others, strict=True))
    return [changes.get(place, value) for place, value in enumerate(values)]


class Like(NamedTuple):
    """A result without its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def likes_of(tensors: Iterable[Tensor]) -> tuple[Like, ...]:
    """Describe results."""
    return tuple(Like(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def gradients(pieces: Pieces, arguments: Sequence[Any], needed: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
    """Return a gradient or None for each argument. `pieces` lists the function's, from the arguments."""
    count = len(arguments)
    places = [place for place, need in enumerate(needed) if need and is_floating(arguments[place])]

    def pulled(*values: Any) -> Iterator[Piece]:
        return pulled_back(pieces(*values[:count]), [values[place] for place in places], values[count:])

    found = _Sum.apply(*arguments, *seeds, _Recipe(pulled, likes_of(arguments[place] for place in places)))
    return _replaced([None] * len(needed), places, found)


def tangents(pieces: Pieces, arguments: Sequence[Any], given: Sequence[Any], likes: Sequence[Like]) -> tuple[Any, ...]:
    """Return a tangent or None for each result, inside the `jvp` of an autograd.Function.

    Forward mode cannot be nested in that. But a gradient is linear in its seeds, so its own gradient is the tangent.
    """
    count = len(arguments)
    places = [place for place, value in enumerate(arguments) if is_floating(value) and given[place] is not None]

    def pushed(*values: Any) -> Iterator[Piece]:
        zeros = [torch.zeros((), dtype=dtype, device=device).expand(shape) for shape, dtype, device in likes]
        pulled = pulled_back(pieces(*values[:count]), [values[place] for place in places], zeros)
        return pulled_back(pulled, zeros, values[count:])

    # PyTorch has turned forward mode off, so an outer `jvp` would miss any step here that is no autograd.Function.
    found = _Sum.apply(*arguments, *(given[place] for place in places), _Recipe(pushed, likes))
    return tuple(tangent if is_floating(tangent) else None for tangent in found)


@dataclass(frozen=True)
class _Recipe:
    pieces: Pieces
    likes: Sequence[Like]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _read(value: Any, index: Any) -> Any:
    return value[index].to(_wide(value.dtype)) if isinstance(value, Tensor) else value


class _Sum(torch.autograd.Function):
    """Takes a function's arguments, each a tensor or None, then its `_Recipe`."""

    generate_vmap_rule = True

    @staticmethod
    @never_compiled
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        *arguments, recipe = inputs
        # Pieces know an argument by its identity, so one tensor in two places has to become two.
        arguments = [None if value is None else value.detach() for value in arguments]
        # Under vmap, this and what is made from it have samples if any argument has.
        origin: Any = sum(value.new_zeros((), dtype=torch.float32) for value in arguments if value is not None)
        totals = [origin.new_zeros(shape, dtype=_wide(dtype), device=device) for shape, dtype, device in recipe.likes]
        with DisableAutocast():
            for compute, reads, writes in recipe.pieces(*arguments):
                for (number, index), share in zip(writes, compute(*(_read(*part) for part in reads)), strict=True):
                    totals[number][index] += share.to(totals[number].device)
        return tuple(total.to(like.dtype) for total, like in zip(totals, recipe.likes, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _output: Any) -> None:
        *tensors, ctx.recipe = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        return tuple(gradients(ctx.recipe.pieces, ctx.saved_tensors, ctx.needs_input_grad, seeds))

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> tuple[Any, ...]:
        return tangents(ctx.recipe.pieces, ctx.saved_tensors, given, ctx.recipe.likes)
