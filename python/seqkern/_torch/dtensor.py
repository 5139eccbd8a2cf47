"""Operators on DTensors: each rank computes its shard with the ordinary call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from seqkern._tables import MATMUL, SOFTMAX
from seqkern._torch.arguments import dense_order, named
from seqkern._torch.known import MATMUL_OPTIONS, SOFTMAX_OPTIONS, Axes
from seqkern._torch.tensors import as_tensor
from seqkern._types import Options

_PURPOSE = "DTensors"
_DIGITS = "01234567"
_SHARD_BIT = 40  # A shard's number goes into dropout's offset from here up, above any count of steps.


class _Layout:
    """What each dimension of the mesh divides: an axis, which has a letter as in `Axes`, or nothing.

    It follows the first argument that is sharded along an axis with a letter. Any other sharding is gathered.
    """

    def __init__(self, operator: str, values: dict[str, Any], letters: dict[str, str]) -> None:
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        spread = {name: value for name, value in tensors.items() if isinstance(value, DTensor)}
        self.mesh = next(iter(spread.values())).device_mesh
        self.axes = {name: _axes_of(value, letters.get(name, "")) for name, value in tensors.items()}
        self.sizes: dict[str, int] = {}
        for name, value in tensors.items():
            for letter, dim in self.axes[name].items():
                if self.sizes.get(letter, 1) == 1:
                    self.sizes[letter] = value.size(dim)
        self.divided: list[str | None] = [None] * self.mesh.ndim
        for name, value in spread.items():
            if value.device_mesh != self.mesh:
                raise ValueError(f"{operator}: {name} is on {value.device_mesh}, expected {self.mesh} like the others")
            for letter, dim in self.axes[name].items():
                for place, placement in enumerate(value.placements):
                    if placement == Shard(dim) and value.size(dim) == self.sizes[letter]:
                        self.divided[place] = self.divided[place] or letter

    def check_sizes(self, operator: str, values: dict[str, Any], fits: Callable[[str, str, int], bool]) -> None:
        """Refuse a size that is not its axis's, unless it `fits`.

        A shard's own check could pass on some ranks and leave them waiting, or on all if the shard has size 1.
        """
        for name, own in self.axes.items():
            for letter, dim in own.items():
                size, whole = values[name].size(dim), self.sizes[letter]
                if size != whole and not fits(name, letter, size):
                    raise ValueError(
                        f"{operator}: {name} has size {size} in dimension {dim}, expected to match {whole}"
                    )

    def ways(self, letter: str) -> int:
        """Count the shards of an axis."""
        return math.prod(self.mesh.size(place) for place, divided in enumerate(self.divided) if divided == letter)

    def placements(self, axes: dict[str, int], otherwise: Placement) -> list[Placement]:
        """Place a tensor that has these axes."""
        return [Replicate() if x is None else Shard(axes[x]) if x in axes else otherwise for x in self.divided]

    def local(self, name: str, value: Any) -> Any:
        """Return this rank's part of an argument. A plain tensor stands for the whole, and is the same on all ranks."""
        if name == "dropout" and value is not None:
            number = 0
            for place, letter in enumerate(self.divided):
                number = number if letter is None else number * self.mesh.size(place) + self.mesh.get_local_rank(place)
            return replace(value, offset=value.offset ^ (number << _SHARD_BIT))
        if not isinstance(value, Tensor):
            return value
        axes = {x: dim for x, dim in self.axes[name].items() if value.size(dim) != 1 or self.sizes[x] == 1}
        if not isinstance(value, DTensor):
            if not (value.requires_grad or any(letter in axes for letter in self.divided)):
                return value
            value = DTensor.from_local(value, self.mesh, [Replicate()] * self.mesh.ndim)
        placed = value.redistribute(placements=self.placements(axes, Replicate()))
        return placed.to_local(grad_placements=self.placements(axes, Partial()))

    def spread(self, result: Tensor, letters: str) -> Tensor:
        """Make a result of its shards, which may be uneven."""
        axes, shape = _axes_of(result, letters), list(result.shape)
        for letter, dim in axes.items():
            shape[dim] = self.sizes[letter]
        like = torch.empty_permuted(shape, dense_order(result), device="meta")
        placements = self.placements(axes, Replicate())
        return DTensor.from_local(result, self.mesh, placements, shape=like.shape, stride=like.stride())


def _axes_of(tensor: Tensor, letters: str) -> dict[str, int]:
    pairs = zip(reversed(letters), reversed(range(tensor.dim())), strict=False)
    return {letter: dim for letter, dim in pairs if letter != "."}


def _run(call: Callable[..., Any], layout: _Layout, values: dict[str, Any], inputs: int) -> Any:
    local = [layout.local(name, value) for name, value in values.items()]
    return call(*local[:inputs], tuple(local[inputs:]))


def attention(axes: Axes, call: Callable[..., Any], q: Any, k: Any, v: Any, options: Options) -> Sequence[Tensor]:
    """Return the (out, lse) of attention or Longformer."""
    operator, known = axes.table.operator, (*axes.letters, "dropout")
    values = {"q": q, "k": as_tensor(k), "v": as_tensor(v)} | named(axes.table, options, known, _PURPOSE)
    layout = _Layout(operator, values, dict.fromkeys("qkv", "bh..") | axes.letters)

    def fits(name: str, letter: str, size: int) -> bool:
        is_group = letter == "h" and name in ("k", "v") and size > 0 and layout.sizes["h"] % size == 0
        return name in axes.broadcast and (size == 1 or is_group)

    layout.check_sizes(operator, values, fits)
    for name in "kv":
        heads = values[name].size(1)
        if heads not in (1, q.size(1)) and heads % layout.ways("h"):  # A shard would part queries from their keys.
            values[name] = _with_whole_heads(values[name]).repeat_interleave(q.size(1) // heads, 1)
    out, lse = _run(call, layout, values, 3)
    return layout.spread(out, "bh.."), layout.spread(lse, "bh.")


def _with_whole_heads(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.redistribute(placements=[x if x == Shard(0) else Replicate() for x in tensor.placements])


def softmax(call: Callable[..., Any], x: Tensor, options: Options) -> Tensor:
    """Return a softmax, which may be sharded along any axis but its own."""
    values = {"x": x} | named(SOFTMAX, options, (*SOFTMAX_OPTIONS, "dropout"), _PURPOSE)
    if getattr(values["dropout"], "mask", None) is not None:
        raise NotImplementedError("softmax: dropout has a mask, expected none for DTensors")
    letters = "".join("." if values["axis"] in (dim, dim - x.dim()) else _DIGITS[dim] for dim in range(x.dim()))
    layout = _Layout("softmax", values, {"x": letters})
    return layout.spread(_run(call, layout, values, 1), letters)


def matmul(call: Callable[..., Any], x: Tensor, y: Tensor, options: Options) -> Tensor:
    """Return a product, which may be sharded along any of its own axes."""
    values = {"x": x, "y": y} | named(MATMUL, options, MATMUL_OPTIONS, _PURPOSE)
    rows, columns = "m" * (x.dim() > 1), "n" * (y.dim() > 1)
    batch = _DIGITS[: max(x.dim(), y.dim(), 2) - 2]
    result = batch + rows + columns
    letters = {
        "x": rows and batch + (".m" if values["trans_x"] else "m."),
        "y": columns and batch + ("n." if values["trans_y"] else ".n"),
        "y_zero_point": columns,
    }
    layout = _Layout("matmul", values, letters | dict.fromkeys(("scale", "bias"), result[-1:]))
    layout.check_sizes("matmul", values, lambda _name, _letter, size: size == 1)
    return layout.spread(_run(call, layout, values, 2), result)


def agreed(seed: Tensor, like: Any) -> Tensor:
    """Return the first rank's seed, if ranks repeat each other's work on `like` and so must drop the same."""
    if all(placement in (Shard(0), Shard(1)) for placement in like.placements):
        return seed
    return DTensor.from_local(seed, like.device_mesh, [Replicate()] * like.device_mesh.ndim, run_check=True).to_local()
