"""What the operators that make (out, lse) from q, k, v and options have in common on PyTorch tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from seqkern._torch.dispatch import DIRECT, RECORDED, autocast, copy_into, note_write, refuse_tangents, route
from seqkern._torch.private import is_any_autocast_enabled
from seqkern._torch.registration import Derivative, Operator, join_tensors, split_tensors
from seqkern._torch.tensors import accumulator_of, as_tensor, empty_dense_like
from seqkern._types import Backward, Forward, Options

Flat = tuple[Any, ...]
"""Options as a schema can hold them. Those that have a gradient come first, in the same order in both forms."""


class AttentionLike(ABC):
    """Registers torch.ops.seqkern.<name> and <name>_backward, and takes calls past them where it can."""

    schema: ClassVar[str]
    """That of the flat options."""

    def __init__(self, name: str, native_forward: Forward, native_backward: Backward) -> None:
        self.name, self.native_forward, self.native_backward = name, native_forward, native_backward
        self.forward_op = Operator(
            name,
            self._run_forward,
            self._fake_forward,
            schema=f"(Tensor q, Tensor k, Tensor v, {self.schema}) -> (Tensor, Tensor)",
            derivative=Derivative(
                lambda arguments, results: split_tensors((*results, *arguments)), self._find, takes_none=True
            ),
        )
        self.backward_op = Operator(
            f"{name}_backward",
            self._run_backward,
            _fake_backward,
            schema="(bool[] wanted, bool deterministic, Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, "
            f"Tensor lse, Tensor? dlse, {self.schema}) -> Tensor[]",
        )

    @abstractmethod
    def flatten(self, options: Options) -> Flat:
        """Convert the caller's options."""

    @abstractmethod
    def unflatten(self, flat: Flat) -> Options:
        """Undo `flatten`."""

    @abstractmethod
    def autocast_options(self, options: Options) -> Options:
        """Convert the tensors among the options as autocast asks."""

    @abstractmethod
    def input_gradients(self, tensors: Sequence[Any], flat: Flat, needed: Sequence[bool]) -> list[Any]:
        """Return the gradients of q, k, v and the leading options, from (dout, q, k, v, out, lse, dlse)."""

    def forward(self, q: Any, k: Any, v: Any, options: Options, return_lse: bool, out: Any) -> Any:
        """Stand in for the native forward."""
        if is_any_autocast_enabled() and out is None:
            q, k, v, options = autocast(q), autocast(k), autocast(v), self.autocast_options(options)
        way = route((q, k, v, out, options))
        if way == DIRECT:
            results = self.native_forward(q, k, v, options, return_lse, out)
            if out is not None:
                note_write(out)
            return results
        if way == RECORDED:
            results = self.native_forward(q, k, v, options, True, None)
            result, lse = self.forward_op.record(results, q, as_tensor(k), as_tensor(v), *self.flatten(options))
        else:
            refuse_tangents(self.name, (q, k, v, *options))
            result, lse = self.forward_op(q, as_tensor(k), as_tensor(v), *self.flatten(options))
        if out is not None:
            result = copy_into(self.name, out, result)
        return (result, lse) if return_lse else result

    def backward(self, *arguments: Any) -> list[Any]:
        """Stand in for the native backward. The gradients are not differentiable in turn."""
        *arrays, options, wanted, deterministic = arguments
        with torch.no_grad():
            if route((*arrays, options)) == DIRECT:
                return self._call_native_backward(arrays, options, wanted, deterministic)
            return self.gradients([as_tensor(array) for array in arrays], self.flatten(options), wanted, deterministic)

    def gradients(
        self, tensors: Sequence[Any], flat: Flat, wanted: Sequence[bool], deterministic: bool = False
    ) -> list[Any]:
        """Run the backward on (dout, q, k, v, out, lse, dlse), and put None for what is not wanted."""
        if route((*tensors, flat)) == DIRECT:
            return self._call_native_backward(tensors, self.unflatten(flat), wanted, deterministic)
        results = iter(self.backward_op(list(wanted), deterministic, *tensors, *flat))
        return [next(results) if flag else None for flag in wanted]

    def _find(self, saved: Any, others: Any, needed: Sequence[bool], dout: Any, dlse: Any) -> list[Any]:
        out, lse, q, k, v, *flat = join_tensors(saved, others)
        tensors = (torch.zeros_like(out) if dout is None else dout, q, k, v, out, lse, dlse)
        return self.input_gradients(tensors, tuple(flat), needed)

    def _call_native_backward(
        self, arrays: Sequence[Any], options: Options, wanted: Sequence[bool], deterministic: bool
    ) -> list[Any]:
        dout, q, k, v, out, lse, dlse = arrays
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        return self.native_backward(dout, q, k, v, out, lse, dlse, options, wanted, deterministic)

    def _run_forward(self, q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Any:
        return self.native_forward(q, k, v, self.unflatten(flat), True, None)

    def _run_backward(self, wanted: list[bool], deterministic: bool, *arguments: Any) -> list[Tensor]:
        results = self._call_native_backward(arguments[:7], self.unflatten(arguments[7:]), wanted, deterministic)
        return [result for result in results if result is not None]

    def _fake_forward(self, q: Tensor, _k: Tensor, v: Tensor, *_flat: Any) -> tuple[Tensor, Tensor]:
        for name, tensor in (("q", q), ("v", v)):
            if tensor.dim() != 4:
                raise ValueError(f"{self.name}: {name} has shape {tuple(tensor.shape)}, expected rank 4")
        return empty_dense_like(q, (*q.shape[:3], v.size(3))), q.new_empty(q.shape[:3], dtype=accumulator_of(q.dtype))


def _fake_backward(wanted: list[bool], _deterministic: bool, *arguments: Any) -> list[Tensor]:
    _dout, q, k, v, _out, _lse, _dlse, *flat = arguments
    return [empty_dense_like(like, like.shape) for flag, like in zip(wanted, (q, k, v, *flat), strict=False) if flag]
