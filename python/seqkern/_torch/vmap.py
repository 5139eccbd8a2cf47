"""Serves `torch.vmap` by one call, with the samples folded into the batch.

Each rule takes the operator and its arguments, with the samples in front. It returns None to ask for a call for each
sample. That keeps dropout's indices and the errors of a single sample, and is right for any unknown option.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from seqkern._options import Table
from seqkern._tables import MATMUL, MATMUL_BACKWARD, SOFTMAX
from seqkern._torch.arguments import unknown_option
from seqkern._torch.known import MATMUL_OPTIONS, SOFTMAX_OPTIONS, Axes
from seqkern._types import Options

_MAX_RANK = 8
# Bytes. Where repeating the shared inputs would take more, each sample's call is long enough to stand alone.
_MOST_REPEATED = 2**28

_Call = Callable[..., Any]


class Samples(NamedTuple):
    """How many there are, and which tensors have them."""

    size: int
    mapped: Sequence[Tensor]

    def are_in(self, value: Any) -> bool:
        """Tell a tensor with samples from what they all share."""
        return any(value is tensor for tensor in self.mapped)

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """Return one sample's shape."""
        return tuple(tensor.shape[self.are_in(tensor) :])

    def spread(self, tensor: Tensor, rank: int = 0) -> Tensor:
        """View any tensor as one with samples, each of `rank` dimensions at least."""
        own = tensor if self.are_in(tensor) else tensor.expand(self.size, *tensor.shape)
        return own[(slice(None), *[None] * (rank + 1 - own.dim()))]

    def share(self, table: Table, options: Options, known: Collection[str]) -> bool:
        """Tell whether the options are known, and the same for all."""
        return not (unknown_option(table, options, known) or any(map(self.are_in, options)))


def attention(axes: Axes, call: _Call, samples: Samples, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """Fold attention or Longformer."""
    if (folded := _into_batch(axes, samples, {"q": q, "k": k, "v": v}, options)) is None:
        return None
    return tuple(result.unflatten(0, (samples.size, samples.shape_of(q)[0])) for result in call(*folded))


def attention_backward(
    axes: Axes, call: _Call, samples: Samples, wanted: list[bool], deterministic: bool, *arguments: Any
) -> Any:
    """Fold its backward, in which each sample has its own gradient of what they share."""
    *tensors, options = arguments
    inputs = dict(zip(("dout", "q", "k", "v", "out", "lse", "dlse", "remainder"), tensors, strict=False))
    # One call would add up the samples' gradients of an option that has no batch.
    is_summed = any(
        flag and not axes.batched_rank(name) for flag, name in zip(wanted[3:], axes.table.computed, strict=False)
    )
    if is_summed or (folded := _into_batch(axes, samples, inputs, options)) is None:
        return None
    sources = (*tensors[1:4], *(axes.table.get(options, name) for name in axes.table.computed))
    shapes = [samples.shape_of(source) for flag, source in zip(wanted, sources, strict=False) if flag]
    batch, gradients = samples.shape_of(inputs["q"])[0], call(wanted, deterministic, *folded)
    return [_summed(x.unflatten(0, (samples.size, batch)), shape) for x, shape in zip(gradients, shapes, strict=True)]


def _summed(gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    padded = (*[1] * (gradient.dim() - 1 - len(shape)), *shape)
    return gradient.sum_to_size(gradient.size(0), *padded).reshape(gradient.size(0), *shape)


def _into_batch(axes: Axes, samples: Samples, inputs: dict[str, Any], options: Options) -> list[Any] | None:
    if unknown_option(axes.table, options, axes.letters) or len(shape := samples.shape_of(inputs["q"])) != 4:
        return None
    values, repeated = inputs | dict(zip(axes.table.names, options, strict=True)), 0
    if samples.shape_of(inputs["k"])[:1] != samples.shape_of(inputs["v"])[:1]:
        return None
    spread = {}
    for name, value in values.items():
        rank = (3 if name.endswith("lse") else 4) if name in inputs else axes.batched_rank(name)
        if not (rank and isinstance(value, Tensor)):
            if samples.are_in(value):
                return None
            continue
        broadcasts = name in axes.broadcast
        own = samples.spread(value, rank if broadcasts and name not in inputs else 0)
        if own.dim() != rank + 1 or not (own.size(1) == shape[0] or (broadcasts and own.size(1) == 1)):
            return None
        spread[name] = own.expand(-1, shape[0], *own.shape[2:])
        repeated += (spread[name].numel() - value.numel()) * value.element_size()
    if repeated > _MOST_REPEATED:
        return None
    values |= {name: value.flatten(0, 1) for name, value in spread.items()}
    return [*(values[name] for name in inputs), tuple(values[name] for name in axes.table.names)]


def merge_attention(call: _Call, samples: Samples, outs: list[Tensor], lses: list[Tensor], backend: Any) -> Any:
    """Fold a merge."""
    first = samples.shape_of(outs[0])
    if not first or any(samples.shape_of(part)[:1] != first[:1] for part in (*outs, *lses)):
        return None
    folded = ([samples.spread(part).flatten(0, 1) for part in parts] for parts in (outs, lses))
    return tuple(result.unflatten(0, (samples.size, first[0])) for result in call(*folded, backend))


def softmax(call: _Call, samples: Samples, x: Tensor, wants_mask: bool, options: Options) -> Any:
    """Fold a softmax."""
    if (moved := _with_axis_behind(samples, x, options)) is None:
        return None
    result, no_mask = call(x, wants_mask, moved)
    return result, samples.spread(no_mask)


def softmax_backward(call: _Call, samples: Samples, dy: Tensor, y: Tensor, options: Options) -> Any:
    """Fold its backward."""
    moved = _with_axis_behind(samples, dy, options)
    return moved and call(samples.spread(dy), samples.spread(y), moved)


def _with_axis_behind(samples: Samples, x: Tensor, options: Options) -> Options | None:
    rank, axis = len(samples.shape_of(x)), SOFTMAX.get(options, "axis")
    if not (-rank <= axis < rank < _MAX_RANK and samples.share(SOFTMAX, options, SOFTMAX_OPTIONS)):
        return None
    return SOFTMAX.replace(options, axis=axis % rank + 1)


def matmul(call: _Call, samples: Samples, x: Tensor, y: Tensor, options: Options) -> Any:
    """Fold a product. What the samples share is not repeated."""
    if (matrices := _as_matrices(MATMUL, samples, x, y, options)) is None:
        return None
    *spread, options, vectors = matrices
    result = call(
        *(own if samples.are_in(given) else own[0] for own, given in zip(spread, (x, y), strict=True)), options
    )
    return result.squeeze(vectors) if vectors else result


def matmul_backward(
    call: _Call, samples: Samples, x: Tensor, y: Tensor, dout: Tensor, wanted: list[bool], options: Options
) -> Any:
    """Fold its backward."""
    if (matrices := _as_matrices(MATMUL_BACKWARD, samples, x, y, options)) is None:
        return None
    x_matrices, y_matrices, options, vectors = matrices
    dout = samples.spread(dout)
    for axis in vectors:
        dout = dout.unsqueeze(axis)
    shapes = [samples.shape_of(operand) for flag, operand in zip(wanted, (x, y), strict=True) if flag]
    gradients = call(x_matrices, y_matrices, dout, wanted, options)
    return [gradient.reshape(samples.size, *shape) for gradient, shape in zip(gradients, shapes, strict=True)]


def _as_matrices(table: Table, samples: Samples, x: Tensor, y: Tensor, options: Options) -> Any:
    """Return x and y with samples and one rank, their options, and the result's axes that a vector leaves out."""
    x_rank, y_rank = len(samples.shape_of(x)), len(samples.shape_of(y))
    rank = max(x_rank, y_rank, 2)
    if not (x_rank and y_rank and rank < _MAX_RANK and samples.share(table, options, MATMUL_OPTIONS)):
        return None
    if y_rank == 1 and any(isinstance(value, Tensor) for value in options):  # They run along x's rows then.
        return None
    flags = {
        "trans_x": x_rank > 1 and table.get(options, "trans_x"),
        "trans_y": y_rank == 1 or table.get(options, "trans_y"),
    }
    vectors = (*[-1] * (y_rank == 1), *[-2] * (x_rank == 1))
    return samples.spread(x, rank), samples.spread(y, rank), table.replace(options, **flags), vectors
