"""What the operators that make (out, lse) from q, k, v and options have in common on PyTorch tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from seqkern._torch.dispatch import DIRECT, RECORDED, autocast, copy_into, note_write, refuse_tangents, route
from seqkern._torch.private import is_any_autocast_enabled
from seqkern._torch.registration import Derivative, Operator, join_tensors, split_tensors
from seqkern._torch.tensors import accumulator_of, as_tensor, empty_dense_like
from seqkern._types import Backward, Forward, ForwardWithRemainder, Options

Flat = tuple[Any, ...]
"""Options as a schema can hold them. Those that have a gradient come first, in the same order in both forms."""

_HALVES = (torch.float16, torch.bfloat16)


class AttentionLike(ABC):
    """Registers torch.ops.seqkern.<name> and <name>_backward, and takes calls past them where it can.

    A second pair, <name>_with_remainder and its backward, serves training in 16 bits. It hands on what rounding took
    from the result, without which the backward needs another pass over the keys.
    """

    schema: ClassVar[str]
    """That of the flat options."""

    def __init__(self, name: str, forward: Forward, with_remainder: ForwardWithRemainder, backward: Backward) -> None:
        self.name, self.native_forward, self.native_with_remainder = name, forward, with_remainder
        self.native_backward = backward
        self.forward_op, self.backward_op = self._register(name, has_remainder=False)
        self.forward_with_remainder_op, self.backward_with_remainder_op = self._register(
            f"{name}_with_remainder", has_remainder=True
        )

    def _register(self, name: str, *, has_remainder: bool) -> tuple[Operator, Operator]:
        forward = Operator(
            name,
            partial(self._run_forward, has_remainder),
            partial(self._fake_forward, has_remainder),
            schema=f"(Tensor q, Tensor k, Tensor v, {self.schema}) -> (Tensor, Tensor{', Tensor' * has_remainder})",
            derivative=Derivative(_keep, self._find, takes_none=True),
        )
        return forward, Operator(
            f"{name}_backward",
            partial(self._run_backward, has_remainder),
            partial(_fake_backward, has_remainder),
            schema="(bool[] wanted, bool deterministic, Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, "
            f"Tensor lse, Tensor? dlse, {'Tensor remainder, ' * has_remainder}{self.schema}) -> Tensor[]",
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
        """Return the gradients of q, k, v and the leading options, from the backward's eight tensors."""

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
        is_half = q.dtype in _HALVES
        widens = is_half and getattr(out, "dtype", None) == torch.float32
        if widens and q.dtype == torch.float16:  # Neither the result nor its gradient need fit that range.
            q, k, v, *wide_options = map(_beyond_f16, (q, k, v, *options))
            return self.forward(q, k, v, tuple(wide_options), return_lse, out)
        if way == RECORDED:
            if is_half:
                results = self.native_with_remainder(q, k, v, options)
            else:
                results = self.native_forward(q, k, v, options, True, None)
            results = self.forward_op.record(results, q, as_tensor(k), as_tensor(v), *self.flatten(options))
        else:
            refuse_tangents(self.name, (q, k, v, *options))
            arguments = (q, as_tensor(k), as_tensor(v), *self.flatten(options))
            has_remainder = widens or (is_half and _is_training(arguments))
            results = (self.forward_with_remainder_op if has_remainder else self.forward_op)(*arguments)
        result = results[0]
        if widens:
            result = result.float() + results[2].detach().nan_to_num(0, 0, 0)
        if out is not None:
            result = copy_into(self.name, out, result)
        return (result, results[1]) if return_lse else result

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
        """Run the backward on (dout, q, k, v, out, lse, dlse, remainder), and put None for what is not wanted."""
        if route((*tensors, flat)) == DIRECT:
            return self._call_native_backward(tensors, self.unflatten(flat), wanted, deterministic)
        if tensors[7] is None:
            results = iter(self.backward_op(list(wanted), deterministic, *tensors[:7], *flat))
        else:
            results = iter(self.backward_with_remainder_op(list(wanted), deterministic, *tensors, *flat))
        return [next(results) if flag else None for flag in wanted]

    def _find(self, saved: Any, others: Any, needed: Sequence[bool], dout: Any, dlse: Any, *_: Any) -> list[Any]:
        out, lse, remainder, q, k, v, *flat = join_tensors(saved, others)
        tensors = (torch.zeros_like(out) if dout is None else dout, q, k, v, out, lse, dlse, remainder)
        return self.input_gradients(tensors, tuple(flat), needed)

    def _call_native_backward(
        self, arrays: Sequence[Any], options: Options, wanted: Sequence[bool], deterministic: bool
    ) -> list[Any]:
        dout, q, k, v, out, lse, dlse, remainder = arrays
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        return self.native_backward(dout, q, k, v, out, lse, dlse, remainder, options, wanted, deterministic)

    def _run_forward(self, has_remainder: bool, q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Any:
        options = self.unflatten(flat)
        if has_remainder:
            return self.native_with_remainder(q, k, v, options)
        return self.native_forward(q, k, v, options, True, None)

    def _run_backward(self, has_remainder: bool, wanted: list[bool], deterministic: bool, *rest: Any) -> list[Tensor]:
        arrays, flat = (rest[:8], rest[8:]) if has_remainder else ((*rest[:7], None), rest[7:])
        results = self._call_native_backward(arrays, self.unflatten(flat), wanted, deterministic)
        return [result for result in results if result is not None]

    def _fake_forward(self, has_remainder: bool, q: Tensor, _k: Tensor, v: Tensor, *_flat: Any) -> tuple[Tensor, ...]:
        for name, tensor in (("q", q), ("v", v)):
            if tensor.dim() != 4:
                raise ValueError(f"{self.name}: {name} has shape {tuple(tensor.shape)}, expected rank 4")
        shape = (*q.shape[:3], v.size(3))
        results = empty_dense_like(q, shape), q.new_empty(q.shape[:3], dtype=accumulator_of(q.dtype))
        return (*results, empty_dense_like(q, shape, torch.bfloat16)) if has_remainder else results


def _is_training(arguments: Sequence[Any]) -> bool:
    """Tell whether a backward is likely to follow. An exported program is mostly for inference."""
    needs_gradient = any(isinstance(value, Tensor) and value.requires_grad for value in arguments)
    return needs_gradient and torch.is_grad_enabled() and not torch.compiler.is_exporting()


def _beyond_f16(value: Any) -> Any:
    return as_tensor(value).float() if str(getattr(value, "dtype", "")) in {"float16", "torch.float16"} else value


def _keep(arguments: Sequence[Any], results: Sequence[Tensor]) -> tuple[list[Tensor | None], list[Any]]:
    return split_tensors((*results, *arguments) if len(results) == 3 else (*results, None, *arguments))


def _fake_backward(has_remainder: bool, wanted: list[bool], _deterministic: bool, *arguments: Any) -> list[Tensor]:
    inputs = (*arguments[1:4], *arguments[7 + has_remainder :])
    return [empty_dense_like(like, like.shape) for flag, like in zip(wanted, inputs, strict=False) if flag]
