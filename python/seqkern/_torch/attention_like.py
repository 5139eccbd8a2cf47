"""What the operators that make (out, lse) from q, k, v and options have in common on PyTorch tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._torch import vmap
from seqkern._torch.arguments import is_dtensor
from seqkern._torch.dispatch import (
    DIRECT,
    DISPATCHED,
    RECORDED,
    autocast,
    copy_into,
    note_write,
    refuse_tangents,
    route,
)
from seqkern._torch.formulas.pieces import Piece, pulled_back
from seqkern._torch.known import Axes
from seqkern._torch.options import OperatorWithOptions, Schema
from seqkern._torch.private import is_any_autocast_enabled, is_exporting
from seqkern._torch.registration import Derivative, Rules, record_kept
from seqkern._torch.tensors import accumulator_of, as_tensor, empty_dense_like
from seqkern._types import Backward, Forward, ForwardWithRemainder, Options

_HALVES = (torch.float16, torch.bfloat16)


class AttentionLike(ABC):
    """Registers torch.ops.seqkern.<name> and <name>_backward, and takes calls past them where it can.

    A second pair, <name>_with_remainder and its backward, serves training in 16 bits. It hands on what rounding took
    from the result, without which the backward needs another pass over the keys.
    """

    def __init__(
        self,
        axes: Axes,
        formula: ModuleType,
        forward: Forward,
        with_remainder: ForwardWithRemainder,
        backward: Backward,
    ) -> None:
        self.name, self.schema, self.axes, self.formula = axes.table.operator, Schema(axes.table), axes, formula
        self.native_forward, self.native_with_remainder, self.native_backward = forward, with_remainder, backward
        self._of_qkv = Derivative(self._keep, self._find_for_qkv, takes_none=True)
        self.forward_op, self.backward_op = self._register(
            self.name, lambda q, k, v, options: forward(q, k, v, options, True, None), has_remainder=False
        )
        self.forward_with_remainder_op, self.backward_with_remainder_op = self._register(
            f"{self.name}_with_remainder", with_remainder, has_remainder=True
        )

    def _register(self, name: str, run: Any, *, has_remainder: bool) -> tuple[OperatorWithOptions, OperatorWithOptions]:
        forward = OperatorWithOptions(
            name,
            run,
            partial(self._fake_forward, has_remainder),
            inputs="Tensor q, Tensor k, Tensor v",
            options=self.schema,
            results=f"(Tensor, Tensor{', Tensor' * has_remainder})",
            derivative=Derivative(self._keep, self._find, takes_none=True),
            rules=Rules(self.formula.pieces, self.formula.whole, partial(vmap.attention, self.axes)),
        )
        return forward, OperatorWithOptions(
            f"{name}_backward",
            self._run_backward,
            self._fake_backward,
            inputs="bool[] wanted, bool deterministic, Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, "
            f"Tensor lse, Tensor? dlse{', Tensor remainder' * has_remainder}",
            options=self.schema,
            results="Tensor[]",
            rules=Rules(self._backward_pieces, fold=partial(vmap.attention_backward, self.axes)),
        )

    @abstractmethod
    def input_gradients(self, tensors: Sequence[Any], options: Options, needed: Sequence[bool]) -> list[Any]:
        """Return the gradients of q, k, v and the options that have one, from the backward's eight tensors."""

    def typed_like(self, _q: Tensor, options: Options) -> Options:
        """Turn the lists whose type follows q's into tensors."""
        return options

    def forward(self, q: Any, k: Any, v: Any, options: Options, return_lse: bool, out: Any) -> Any:
        """Stand in for the native forward."""
        if is_any_autocast_enabled() and out is None:
            q, options = autocast(q), self.schema.autocast(options)
            if not _has_8_bits(k):
                k, v = autocast(k), autocast(v)
        way = route((q, k, v, out, options))
        if way == DIRECT:
            results = self.native_forward(q, k, v, options, return_lse, out)
            if out is not None:
                note_write(out)
            return results
        if way == RECORDED and out is None and _native.are_scalars(options):
            dtype = q.dtype
            if type(k) is type(v) is Tensor and k.dtype is dtype:  # Nothing to convert, refuse or hold.
                if dtype in _HALVES:
                    result, lse, remainder = self.native_with_remainder(q, k, v, options)
                else:
                    (result, lse), remainder = self.native_forward(q, k, v, options, True, None), None
                kept = (q, k, v, result, lse, remainder), options
                return record_kept(q, k, v, (self._of_qkv, kept, (result, lse) if return_lse else result))
        options = self.typed_like(q, options)
        if way == DISPATCHED and any(map(is_dtensor, (q, k, v, *options))):
            return self._on_shards(q, k, v, options, return_lse, out)
        if (cause := self._without_backward(k, options)) and _is_training((q, k, v, *options)):
            raise ValueError(
                f"{self.name}: {cause} with a tensor that needs a gradient, "
                "expected torch.no_grad() or detached tensors: such a call has no backward"
            )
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
            results = self.forward_op.record(results, (q, as_tensor(k), as_tensor(v)), options)
        else:
            has_remainder = widens or (is_half and _is_training((q, k, v, *options)))
            operator = self.forward_with_remainder_op if has_remainder else self.forward_op
            results = operator(q, as_tensor(k), as_tensor(v), options)
        result = results[0]
        if widens:
            result = result.float() + results[2].detach().nan_to_num(0, 0, 0)
        if out is not None:
            result = copy_into(self.name, out, result)
        return (result, results[1]) if return_lse else result

    def backward(self, *arguments: Any) -> list[Any]:
        """Stand in for the native backward. The gradients are not differentiable in turn."""
        *arrays, options, wanted, deterministic = arguments
        refuse_tangents(f"{self.name}_backward", (*arrays, *options))
        with torch.no_grad():
            return self.gradients(arrays, options, wanted, deterministic)

    def gradients(
        self, arrays: Sequence[Any], options: Options, wanted: Sequence[bool], deterministic: bool = False
    ) -> list[Any]:
        """Run the backward on (dout, q, k, v, out, lse, dlse, remainder), and put None for what is not wanted."""
        if route((*arrays, options)) == DIRECT:
            return self._call_native_backward(arrays, options, wanted, deterministic)
        *tensors, remainder = map(as_tensor, arrays)
        options = self.typed_like(tensors[0], options)
        if remainder is None:
            results = iter(self.backward_op(list(wanted), deterministic, *tensors, options))
        else:
            results = iter(self.backward_with_remainder_op(list(wanted), deterministic, *tensors, remainder, options))
        return [next(results) if flag else None for flag in wanted]

    def _without_backward(self, k: Any, options: Options) -> str | None:
        for place in self.schema.table.forward_only:
            if options[place] is not None:
                return f"{self.schema.table.names[place]} is given"
        return "k has 8 bits" if _has_8_bits(k) else None

    def _on_shards(self, q: Any, k: Any, v: Any, options: Options, return_lse: bool, out: Any) -> Any:
        from seqkern._torch import dtensor

        call = partial(self.forward, return_lse=True, out=None)
        result, lse = dtensor.attention(self.axes, call, q, k, v, self.schema.as_tensors(options))
        result = result if out is None else copy_into(self.name, out, result)
        return (result, lse) if return_lse else result

    def _backward_pieces(self, wanted: list[bool], _deterministic: bool, *arguments: Any) -> Iterator[Piece]:
        """Take out and lse for the results of the other arguments, which so account for all change in them."""
        dout, q, k, v, _out, _lse, dlse, *_, options = arguments
        inputs = self._wanted_inputs(wanted, q, k, v, options)
        return pulled_back(self.formula.pieces(q, k, v, options), inputs, (dout, dlse))

    def _wanted_inputs(self, wanted: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, options: Options) -> list[Tensor]:
        inputs = (q, k, v, *(self.schema.table.get(options, name) for name in self.schema.table.computed))
        return [value for flag, value in zip(wanted, inputs, strict=False) if flag]

    def _keep(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> tuple[Sequence[Any], Any]:
        q, k, v, options = arguments
        tensors, rest = self.schema.hold(options)
        return (q, k, v, results[0], results[1], results[2] if len(results) == 3 else None, *tensors), rest

    def _find(self, saved: Any, rest: Any, needed: Sequence[bool], dout: Any, dlse: Any, *_: Any) -> list[Any]:
        q, k, v, out, lse, remainder, *held = saved
        tensors = (torch.zeros_like(out) if dout is None else dout, q, k, v, out, lse, dlse, remainder)
        return self.input_gradients(tensors, self.schema.restore(held, rest), needed)

    def _find_for_qkv(self, saved: Any, options: Options, needed: Sequence[bool], dout: Any, dlse: Any = None) -> Any:
        of_options = (False,) * len(self.schema.table.differentiable)
        return self._find(saved, options, (*needed[:3], *of_options), dout, dlse)[:3]

    def _call_native_backward(
        self, arrays: Sequence[Any], options: Options, wanted: Sequence[bool], deterministic: bool
    ) -> list[Any]:
        dout, q, k, v, out, lse, dlse, remainder = arrays
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        return self.native_backward(dout, q, k, v, out, lse, dlse, remainder, options, wanted, deterministic)

    def _run_backward(self, wanted: list[bool], deterministic: bool, *arguments: Any) -> list[Tensor]:
        *arrays, options = arguments
        results = self._call_native_backward((*arrays, None)[:8], options, wanted, deterministic)
        return [result for result in results if result is not None]

    def _fake_forward(self, has_remainder: bool, q: Tensor, _k: Tensor, v: Tensor, _: Options) -> tuple[Tensor, ...]:
        for name, tensor in (("q", q), ("v", v)):
            if tensor.dim() != 4:
                raise ValueError(f"{self.name}: {name} has shape {tuple(tensor.shape)}, expected rank 4")
        shape = (*q.shape[:3], v.size(3))
        results = empty_dense_like(q, shape), q.new_empty(q.shape[:3], dtype=accumulator_of(q.dtype))
        return (*results, empty_dense_like(q, shape, torch.bfloat16)) if has_remainder else results

    def _fake_backward(self, wanted: list[bool], _deterministic: bool, *arguments: Any) -> list[Tensor]:
        _dout, q, k, v, *_, options = arguments
        return [
            empty_dense_like(like, like.shape).to(q.device) for like in self._wanted_inputs(wanted, q, k, v, options)
        ]


def _has_8_bits(k: Any) -> bool:
    dtype = getattr(k, "dtype", None)
    return getattr(dtype, "itemsize", None) == 1 and str(dtype).removeprefix("torch.") in ("int8", "float8_e4m3fn")


def _is_training(arguments: Sequence[Any]) -> bool:
    """Tell whether a backward is likely to follow. An exported program is mostly for inference."""
    needs_gradient = any(isinstance(value, Tensor) and value.requires_grad for value in arguments)
    return needs_gradient and torch.is_grad_enabled() and not is_exporting()


def _beyond_f16(value: Any) -> Any:
    return as_tensor(value).float() if str(getattr(value, "dtype", "")) in {"float16", "torch.float16"} else value
