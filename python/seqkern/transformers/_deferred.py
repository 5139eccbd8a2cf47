"""Logits that are computed only if something reads them.

To autograd they are the head's ordinary result, and to every operator an ordinary tensor. So no model's code is
inspected or replaced: it runs as written, and the few steps that `_formula` knows are noted in place of being done. If
the logits reach `cross_entropy` by those steps alone, the loss is fused. Any other step computes them.
"""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from seqkern._torch.compiler import never_traced
from seqkern._torch.private import (
    DisableAutocast,
    DisableTorchFunctionSubclass,
    correct_aliasing,
    forbid_address,
    saving_region,
    tree_map,
)
from seqkern.transformers._formula import Formula, cross_entropy, follow

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# These ask for the gradient of the logits themselves, or cut it off.
_WATCHERS = {Tensor.retain_grad, Tensor.register_hook, Tensor.detach_, torch.autograd.grad, torch.autograd.backward}
_DATA = inspect.getattr_static(Tensor, "data")
# These reach for a tensor's memory without an operator.
_EXPORTERS = {Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__array__}
_EXPORTERS |= {Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__repr__, Tensor.share_memory_}
_EXPORTERS |= {vars(Tensor)["__cuda_array_interface__"].__get__, _DATA.__get__}
_NO_MEMORY = (
    "seqkern: the memory of a patched model's training logits is used directly, as after `other.data = logits`, but "
    "they are computed on demand and have none. Pass `logits + 0`, or patch with loss=False"
)


@dataclass
class Fate:
    """What has become of the logits of one call of a head."""

    is_fused: bool = False
    first_reader: str | None = None
    is_watched: bool = False
    got_gradient: bool = False
    region: int = field(default_factory=saving_region)


class _Values:
    """The values of one tensor, or how to get them: by `compute` alone, or by `compute` from those of `parent`."""

    def __init__(self, compute: Callable[..., Tensor], parent: "_Values | None", formula: Formula | None) -> None:
        self.tensor: Tensor | None = None
        self.formula = formula
        self._compute, self._parent = compute, parent
        self._children: weakref.WeakSet[_Values] = weakref.WeakSet()
        if parent:
            parent._children.add(self)

    def get(self) -> Tensor:
        if self.tensor is None and self._parent:
            self._parent.get()
        elif self.tensor is None:
            with torch.inference_mode(False), torch.no_grad(), DisableAutocast():
                self._fill(self._compute())
        assert self.tensor is not None
        return self.tensor

    def _fill(self, tensor: Tensor) -> None:
        """Compute all that was derived from this too, since the reader may be about to overwrite it."""
        self.tensor, self.formula, self._parent = tensor, None, None
        del self._compute
        for child in list(self._children):
            child._fill(child._compute(tensor))


class DeferredLogits(Tensor):
    """A tensor without memory of its own, whose values are made when an operator first needs them."""

    _source: _Values
    _fate: Fate

    def __new__(cls, like: Tensor, device: torch.device, values: _Values, fate: Fate) -> Self:
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self._source, self._fate = values, fate
        with DisableTorchFunctionSubclass():
            forbid_address(self, _NO_MEMORY)
        return self

    def _read(self, reader: Any) -> Tensor:
        self._fate.first_reader = self._fate.first_reader or reader.__name__.partition(".")[0]
        return self._source.get()

    @classmethod
    @never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func is functional.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if func in _EXPORTERS:
                plain = args[0]._read(func).detach().requires_grad_(args[0].requires_grad)
                return func(plain, *args[1:], **kwargs)
            if func == _DATA.__set__:
                values = _for_each(lambda logits: logits._read(func), args[1]).detach()
                args[0]._source = _Values(lambda: values, None, None)
                args[0]._source.get()
                return func(args[0], values)
            if func in _WATCHERS and not (func is Tensor.register_hook and _only_marks_time(args[1])):
                _for_each(lambda logits: setattr(logits._fate, "is_watched", True), (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        is_unread = isinstance(first, cls) and first._source.tensor is None
        if is_unread and (step := follow(first, first._source.formula, func, args[1:], kwargs)):
            # Without autograd, as inside a Function of the model's own, a step's gradient is not the formula's.
            values = _Values(step.compute, first._source, step.formula if torch.is_grad_enabled() else None)
            return cls(step.like, first.device, values, first._fate)
        plain_args, plain_kwargs = _for_each(lambda logits: logits._read(func), (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        is_reshaped = isinstance(first, cls) and torch.Tag.inplace_view in func.tags
        return correct_aliasing(func, args, kwargs, result) if is_reshaped else result


def _for_each(function: Callable[[DeferredLogits], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, DeferredLogits) else leaf, tree)


def _only_marks_time(hook: Any) -> bool:
    """Tell FSDP's hooks, which it puts on every output to learn when the backward gets there."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp.")


def defer(x: Tensor, weight: Tensor, bias: Tensor | None, multiply: Multiply, fate: Fate) -> Tensor:
    """Stand for `multiply(x, weight, bias)`, a linear layer. Nobody else may hold these tensors."""
    return _Head.apply(x, weight, bias, multiply, fate)  # type: ignore[no-any-return]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, multiply: Multiply, fate: Fate) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.multiply, ctx.fate = multiply, fate
        like = torch.empty(*x.shape[:-1], weight.size(0), dtype=x.dtype, device="meta")
        values = _Values(lambda: multiply(x, weight, bias).contiguous(), None, Formula(x, weight, bias))
        return DeferredLogits(like, x.device, values, fate)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        if dlogits is None:
            return (None,) * 5
        ctx.fate.got_gradient = True
        (x, weight), needed, rows = ctx.saved_tensors, ctx.needs_input_grad, dlogits.flatten(0, -2)
        dx = ctx.multiply(dlogits, weight.T, None) if needed[0] else None
        dweight = ctx.multiply(rows.T, x.flatten(0, -2).T, None) if needed[1] else None
        return dx, dweight, rows.sum(0) if needed[2] else None, None, None


def _fused_loss(logits: Any, labels: Any, **options: Any) -> Tensor | None:
    """Return `cross_entropy` of these arguments, or None where that takes the logits' values."""
    if not isinstance(logits, DeferredLogits) or logits._source.formula is None or logits._fate.is_watched:
        return None
    # A checkpoint that lacks the head runs again on the same logits, which may have been read by then.
    if logits._fate.region != saving_region():
        return None
    loss = cross_entropy(logits, logits._source.formula, labels, **options)
    if loss is None:
        return None
    logits._fate.is_fused = True
    return _Loss.apply(loss, logits, labels, options)  # type: ignore[no-any-return]


class _Loss(torch.autograd.Function):
    """Sends a fused loss's gradient through the logits after all, if a program has since asked to see it there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: DeferredLogits, labels: Tensor, options: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.fate, ctx.options = logits._fate, options
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.fate.is_watched:
            return dloss, None, None, None
        logits, labels = ctx.saved_tensors
        with torch.enable_grad():
            logits = logits.view_as(logits)  # The gradient is taken here, short of the program's hooks.
            loss = functional.cross_entropy(logits.to(dloss.dtype), labels, **ctx.options)
        return None, *torch.autograd.grad(loss, logits, dloss, create_graph=torch.is_grad_enabled()), None, None
