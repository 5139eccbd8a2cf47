"""One JAX primitive for every function of the native module.

A rehearsal gives the results' shapes and any error in the arguments while JAX traces. XLA then owns the results and
the workspace, and calls back with their buffers and its stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from seqkern import _native
from seqkern._jax.arguments import join, split
from seqkern._jax.slots import HOST, Slot, TracedArray, callback_for, rehearse

# What `vmap` does with its axis: one call for each sample; one call with that axis first in every array; or the same
# with that axis merged into the next.
Batching: TypeAlias = Literal["loop", "stack", "fold"]

_CUDA = 2  # DLPack's device type.


@dataclass(frozen=True)
class _Call:
    """A native function and its template. JAX's caches compare its text, which unlike `==` tells 1 from 1.0."""

    name: str
    text: str
    batching: Batching
    template: Any = field(compare=False, repr=False)

    def bind(self, slots: Sequence[Slot]) -> Callable[[], Any]:
        return partial(getattr(_native, self.name), *join(self.template, slots))


def run(name: str, *arguments: Any, batching: Batching = "loop") -> Any:
    """Call the native function of this name, on any mix of tracers and arrays. It has no derivative."""
    template, operands = split(arguments)
    call = _Call(name, repr(template), batching, template)
    outlines, made = rehearse(call.bind, operands)
    stored = varying_like(operands, _primitive.bind(*operands, call=call))
    results = {id(x): array.transpose(np.argsort(x.order).tolist()) for x, array in zip(made, stored, strict=True)}
    return jax.tree.map(lambda outline: results[id(outline)], outlines)


def varying_like(sources: Any, arrays: Any) -> Any:
    """Inside `shard_map`, mark a tree of arrays as differing along each mesh axis along which a source does."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(sources)))
    if not axes:
        return arrays
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying"), arrays)


def _varying_axes(array: Any) -> Any:
    return jax.typeof(array).manual_axis_type.varying


def _buffer_types(*operands: Any, call: _Call, device: tuple[int, int] = HOST) -> list[Any]:
    made: list[TracedArray] = rehearse(call.bind, operands, device)[1]
    return [jax.core.ShapedArray(x.transposed(x.order).shape, x.dtype) for x in made]


def _lower(device_of: Callable[[], tuple[int, int]], *operands: Any, call: _Call) -> Any:
    types = _buffer_types(*operands, call=call, device=device_of())
    results = buffer_callback(callback_for(call.bind, operands), types)(*operands)
    return results[: len(_buffer_types(*operands, call=call))]


def _first_gpu() -> tuple[int, int]:
    return _CUDA, jax.local_devices(backend="cuda")[0].local_hardware_id


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: _Call) -> tuple[Any, list[int]]:
    mapped = {index: jnp.moveaxis(operands[index], axis, 0) for index, axis in enumerate(axes) if axis is not None}

    def one_sample(sample: dict[int, Any]) -> Any:
        return _primitive.bind(*(sample.get(index, x) for index, x in enumerate(operands)), call=call)

    if call.batching == "loop":
        results = jax.lax.map(one_sample, mapped)
    else:
        count = len(next(iter(mapped.values())))
        stacked = [mapped[i] if i in mapped else jnp.broadcast_to(x, (count, *x.shape)) for i, x in enumerate(operands)]
        types = _buffer_types(*(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacked), call=call)
        merged = [jax.lax.collapse(x, 0, 2) for x in stacked] if call.batching == "fold" else stacked
        results = [
            x.reshape(count, *one.shape) for x, one in zip(_primitive.bind(*merged, call=call), types, strict=True)
        ]
    return results, [0] * len(results)


def _refuse_tangents(*_: Any, call: _Call) -> None:
    raise NotImplementedError(f"{call.name}: a derivative of a gradient is asked for, expected first derivatives only")


_primitive = Primitive("seqkern")
_primitive.multiple_results = True
_primitive.def_impl(partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_buffer_types)
mlir.register_lowering(_primitive, mlir.lower_fun(partial(_lower, lambda: HOST)), platform="cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(partial(_lower, _first_gpu)), platform="cuda")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _refuse_tangents
