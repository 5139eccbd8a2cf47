"""An operator under torch.ops.seqkern, and the three ways in which autograd hears of it.

PyTorch's own way serves tracing and tensor subclasses. It costs ten times as much as a small call, so eager calls are
only recorded after the native module has run. Nor does it serve `torch.func.grad` or forward mode, which get a third.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqkern._torch.arguments import has_tangent, join_tensors, leaves_of, split_tensors, with_leaves
from seqkern._torch.formulas import pieces
from seqkern._torch.onnx import export_as
from seqkern._torch.private import (
    DisableAutocast,
    divert_derivatives,
    is_capturing_forward_mode,
    is_in_forward_mode,
    is_transformed,
    is_under_func_grad,
    never_compiled,
    tree_map,
    untransformed_apply,
    unwrap_dead_wrappers,
)
from seqkern._torch.vmap import Samples


class Derivative(NamedTuple):
    """How an operator is differentiated."""

    keep: Callable[[Sequence[Any], Any], tuple[Sequence[Tensor | None], Any]]
    """From the arguments and the results, picks the tensors that `find` needs, and whatever else it does."""

    find: Callable[..., Sequence[Any]]
    """From those two, which arguments need a gradient, and the results' gradients, gives the first arguments'."""

    takes_none: bool = False
    """Whether the gradient of an unused result may be None in place of zeros."""


class Rules(NamedTuple):
    """What else PyTorch can do with an operator. Each takes its arguments last."""

    pieces: Callable[..., Any] | None = None
    """Lists the pieces of its formula. They give forward mode, and gradients if it has no `Derivative`."""

    whole: Callable[..., Any] | None = None
    """Computes its formula for ONNX."""

    fold: Callable[..., Any] | None = None
    """Serves `torch.vmap` in one call: see vmap.py."""


NO_RULES = Rules()


class Operator:
    """Registers `run`, and `fake` for tensors without values. Without a schema, `run`'s annotations give it."""

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        schema: str | None = None,
        derivative: Derivative | None = None,
        rules: Rules = NO_RULES,
    ) -> None:
        derivative = derivative or (_from_formula(rules.pieces) if rules.pieces else None)
        self.name, self.derivative, self.rules = name, derivative, rules
        self.registered = torch.library.custom_op(f"seqkern::{name}", run, mutates_args=(), schema=schema)
        self.registered.register_fake(fake)
        self.registered.register_vmap(self._map)
        # An exported program calls the registered operator itself, which would drop tangents in silence.
        divert_derivatives(self.registered, _needs_function, self._through_function)
        if rules.whole:
            export_as(self.registered, rules.whole)
        if derivative:
            self.registered.register_autograd(
                lambda ctx, *gradients: _differentiate(ctx, *leaves_of(gradients)),
                setup_context=lambda ctx, inputs, output: _save(ctx, derivative, derivative.keep(inputs, output)),
            )

    def __call__(self, *arguments: Any) -> Any:
        """Run through the dispatcher."""
        if is_in_forward_mode() or is_under_func_grad():
            return self._through_function(*arguments)
        return self.registered(*arguments)

    @never_compiled
    def _through_function(self, *arguments: Any) -> Any:
        if is_capturing_forward_mode():  # The graph would turn it on unseen. This error makes the compiler end it.
            raise NotImplementedError(f"{self.name}: forward mode is on, expected it outside of a captured graph")
        return _Transformed.apply(*leaves_of(arguments), _Call(self, tree_map(lambda _: None, arguments)))

    def record(self, results: Any, *arguments: Any) -> Any:
        """Give a gradient to results that the native module has made. Only what `keep` reads need be passed."""
        return record(self.derivative, results, arguments, arguments)

    def _map(self, info: Any, dims: Any, *arguments: Any) -> tuple[Any, int]:
        """Serve `torch.vmap` by one call, or else by a loop. PyTorch's own takes no lists of tensors."""
        if info.batch_size == 0:
            raise RuntimeError(f"{self.name}: vmap runs over a dimension of size 0, expected 1 or more")
        leaves, dims = leaves_of(arguments), leaves_of(dims)
        leaves = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(leaves, dims, strict=True)]
        samples = Samples(info.batch_size, [x for x, dim in zip(leaves, dims, strict=True) if dim is not None])
        arguments = with_leaves(arguments, leaves)
        with DisableAutocast():
            if self.rules.fold and (results := self.rules.fold(self, samples, *arguments)) is not None:
                return results, 0

        def run(index: int) -> Any:
            return self(*tree_map(lambda x: x[index] if samples.are_in(x) else x, arguments))

        results = [run(index) for index in range(info.batch_size)]
        with DisableAutocast():
            return tree_map(lambda *parts: torch.stack(parts), *results), 0


def _needs_function(*arguments: Any) -> bool:
    """Tell a call in the dispatcher that PyTorch's own way cannot differentiate."""
    return (is_in_forward_mode() or is_under_func_grad()) if is_transformed() else has_tangent(arguments)


def record(derivative: Any, results: Any, arguments: Sequence[Any], differentiable: Sequence[Any]) -> Any:
    """Give a gradient to results that the native module has made. Autograd sees only what is `differentiable`."""
    return record_kept(*differentiable, (derivative, derivative.keep(arguments, results), results))


def _from_formula(list_pieces: Callable[..., Any]) -> Derivative:
    """Differentiate an operator that takes no lists of tensors."""

    def find(saved: Sequence[Any], others: Sequence[Any], needed: Sequence[Any], *seeds: Any) -> list[Any]:
        return pieces.gradients(lambda *tensors: list_pieces(*join_tensors(tensors, others)), saved, needed, seeds)

    return Derivative(lambda arguments, _results: split_tensors(arguments), find, takes_none=True)


def _save(ctx: Any, derivative: Derivative, kept: tuple[Any, Any]) -> None:
    tensors, others = kept
    ctx.save_for_backward(*tensors)
    ctx.kept = derivative.find, others
    if derivative.takes_none:
        ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    (find, others), needed = ctx.kept, ctx.needs_input_grad
    found = find(ctx.saved_tensors, others, needed, *gradients)
    return *found, *[None] * (len(needed) - len(found))


class _Recorded(torch.autograd.Function):
    """Has no `setup_context`, for which `apply` would inspect a signature in every call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        derivative, kept, results = arguments[-1]
        _save(ctx, derivative, kept)
        return results

    backward = staticmethod(_differentiate)


# Takes what is differentiable, and then (a derivative, what it keeps, the results that are to get a gradient).
record_kept = untransformed_apply(_Recorded)


@dataclass(frozen=True)
class _Call:
    """An operator, and the lists that its arguments lay in. Autograd finds only the tensors that are not in one."""

    operator: Operator
    outline: Any

    def arguments(self, leaves: Sequence[Any]) -> Any:
        return with_leaves(self.outline, leaves)


def _as_outputs(results: Any) -> Any:
    return tuple(results) if isinstance(results, list) else results


class _Transformed(torch.autograd.Function):
    """Takes the leaves of an operator's arguments, then a `_Call`."""

    @staticmethod
    def forward(*leaves: Any) -> Any:
        call = leaves[-1]
        return _as_outputs(call.operator.registered(*call.arguments(leaves)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = call = inputs[-1]
        if derivative := call.operator.derivative:
            _save(ctx, derivative, derivative.keep(call.arguments(inputs), output))
        if is_in_forward_mode():
            tensors, ctx.others = split_tensors(inputs[:-1])
            ctx.save_for_forward(*tensors)
            ctx.likes, ctx.has_one_result = pieces.likes_of(leaves_of(output)), isinstance(output, Tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if not ctx.call.operator.derivative:
            raise NotImplementedError(f"{ctx.call.operator.name}: a result is differentiated, which has no derivative")
        (find, others), needed = ctx.kept, ctx.call.arguments(ctx.needs_input_grad)
        # The function that `vjp` returns runs after its transform has ended, and the native module cannot see into
        # the wrappers that this has left.
        found = find(unwrap_dead_wrappers(ctx.saved_tensors), others, needed, *gradients)
        whole = [tree_map(lambda _: None, need) if part is None else part for need, part in zip_longest(needed, found)]
        return *leaves_of(whole), None

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> Any:
        call, others = ctx.call, ctx.others
        if not (list_pieces := call.operator.rules.pieces):
            raise NotImplementedError(
                f"{call.operator.name}: an input has a forward-mode tangent, expected reverse mode only"
            )

        def listed(*tensors: Any) -> Any:
            return list_pieces(*call.arguments(join_tensors(tensors, others)))

        found = pieces.tangents(listed, ctx.saved_tensors, given, ctx.likes)
        return found[0] if ctx.has_one_result else found

    @staticmethod
    def vmap(info: Any, in_dims: Any, *leaves: Any) -> tuple[Any, int]:
        call = leaves[-1]
        results, dim = call.operator._map(info, call.arguments(in_dims), *call.arguments(leaves))
        return _as_outputs(results), dim
