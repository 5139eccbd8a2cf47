"""Gives an operator its gradients, for those of its inputs and of its table's options that JAX asks about."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from seqkern._jax.arguments import join, split
from seqkern._jax.primitive import varying_like
from seqkern._options import Table
from seqkern._types import Options

Needed = Collection[str]


def differentiable(
    table: Table,
    inputs: dict[str, Any],
    options: Options,
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[..., dict[str, Any]],
) -> Any:
    """Return the results of `forward`, with `backward` as their derivative.

    Args:
        table: Names the options.
        inputs: The other arguments that may hold arrays.
        options: In the order of the table.
        forward: (needed, *inputs, options) -> (results, arrays to save). `needed` names the arguments whose gradients
            will be asked for, and is empty outside differentiation.
        backward: (needed, saved, the results' gradients with None for zeros, *inputs, options) -> gradients by name.
            They are summed to their arguments' shapes and converted to their types. None is zero.
    """
    templates, given = {}, {}
    for name, value in (*inputs.items(), *zip(table.names, options, strict=True)):
        templates[name], given[name] = split(value)
    count = len(inputs)

    def arguments(arrays: dict[str, Any]) -> tuple[Any, ...]:
        values = tuple(join(template, arrays[name]) for name, template in templates.items())
        return *values[:count], values[count:]

    def keep(primals: dict[str, Any]) -> tuple[Any, Any]:
        # A dictionary of Nones has no arrays, and so reaches the backward as a constant.
        needed = dict.fromkeys(name for name, own in primals.items() if any(map(_has_tangent, own)))
        arrays = {name: [primal.value for primal in own] for name, own in primals.items()}
        results, saved = forward(needed, *arguments(arrays))
        return results, (needed, saved, arrays)

    def find(residuals: Any, cotangents: Any) -> tuple[Any]:
        needed, saved, arrays = residuals
        gradients = {name: [None] * len(own) for name, own in arrays.items()}
        cotangents = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) or not _is_real(x) else x, cotangents)
        if jax.tree.leaves(cotangents):
            found = backward(needed, saved, cotangents, *arguments(arrays))
            for name in needed:
                if name not in found:
                    raise NotImplementedError(
                        f"{table.operator}: the gradient of {name} is asked for, expected jax.lax.stop_gradient on it"
                    )
                if found[name] is not None:
                    gradients[name] = list(map(_like, arrays[name], jax.tree.leaves(found[name])))
        return (gradients,)

    function = jax.custom_vjp(lambda arrays: forward((), *arguments(arrays))[0])
    function.defvjp(keep, find, symbolic_zeros=True)
    # JAX then sums over a mesh the gradient of an array that all its devices share.
    return function(varying_like(given, given))


def wide(array: Any) -> Any:
    """Convert to the type of sums."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _is_real(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _has_tangent(primal: Any) -> bool:
    return primal.perturbed and _is_real(primal.value)


def _like(array: Any, gradient: Any) -> Any:
    if gradient.size != array.size:
        padded = (1,) * (gradient.ndim - array.ndim) + array.shape
        gradient = wide(gradient).sum(tuple(axis for axis, size in enumerate(padded) if size == 1))
    return gradient.reshape(array.shape).astype(array.dtype)
