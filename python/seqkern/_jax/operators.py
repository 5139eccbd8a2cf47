"""What stands in for each native function under JAX, and the derivatives of all but attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from seqkern._jax.attention import attention, longformer_attention, merge_attention
from seqkern._jax.derivative import Needed, differentiable, wide
from seqkern._jax.primitive import run
from seqkern._options import Kind
from seqkern._tables import CTC_ALIGN, CTC_LOSS, LINEAR_CROSS_ENTROPY, MATMUL, MATMUL_BACKWARD, SOFTMAX
from seqkern._types import DTYPE_NAMES, Options

_LOSS_INPUTS = ("x", "weight", "bias")


def stand_in(name: str, *arguments: Any) -> Any:
    """Make a call of the native module again, since JAX traces one of its arrays."""
    return _STAND_INS.get(name, partial(run, name))(*arguments)


def _wide_index(*arrays: Any) -> int:
    return DTYPE_NAMES.index(jnp.result_type(jnp.float32, *arrays).name)


def _softmax(x: Any, options: Options, out: Any) -> Any:
    return differentiable(SOFTMAX, {"x": x, "out": out}, options, _softmax_forward, _softmax_backward)


def _along_rows(name: str, *arrays: Any, options: Options, out: Any = None) -> Any:
    """Count the axis from the end, so that `vmap` can put its own in front, if all options are numbers or text."""
    axis, rank = SOFTMAX.get(options, "axis"), getattr(arrays[0], "ndim", 0)
    is_plain = all(isinstance(value, int | float | str | None) for value in jax.tree.leaves(options))
    if is_plain and isinstance(axis, int) and -rank <= axis < rank:
        return run(name, *arrays, SOFTMAX.replace(options, axis=axis % rank - rank), out, batching="stack")
    return run(name, *arrays, options, out)


def _softmax_forward(_needed: Needed, x: Any, out: Any, options: Options) -> tuple[Any, Any]:
    result = _along_rows("softmax", x, options=options, out=out)
    return result, result


def _softmax_backward(needed: Needed, y: Any, dy: Any, x: Any, _out: None, options: Options) -> dict[str, Any]:
    if SOFTMAX.get(options, "post_ops"):
        raise ValueError("softmax: post_ops are given with an array whose gradient is asked for, expected only one")
    options = SOFTMAX.replace(options, dtype=_wide_index(x, dy))
    unscaled = SOFTMAX.replace(options, src_scale=1.0, dst_scale=1.0)
    bare = SOFTMAX.replace(unscaled, dropout=None)
    src, dst = SOFTMAX.get(options, "src_scale"), SOFTMAX.get(options, "dst_scale")
    is_scaled = not all(isinstance(scale, int | float) and scale == 1 for scale in (src, dst))
    # The result is then not the softmax itself, or too coarse for terms that nearly cancel.
    if is_scaled or SOFTMAX.get(options, "dropout") or "logit_scale" in needed:
        y = _along_rows("softmax", x, options=bare)
    found = {}
    if "x" in needed:
        narrow = SOFTMAX.replace(options, dtype=DTYPE_NAMES.index(x.dtype.name))
        found["x"] = _along_rows("softmax_backward", dy, y, options=narrow)
    if "logit_scale" in needed:
        # A row's gradient sums to 0 but for rounding, which an offset such as -1e9 would magnify. So centre the rows.
        sign = jnp.where(SOFTMAX.get(options, "logit_scale") < 0, -1.0, 1.0).reshape(())
        centred = sign * _along_rows("softmax", x, options=SOFTMAX.replace(bare, log=True, logit_scale=sign))
        dlogits = _along_rows("softmax_backward", dy, y, options=SOFTMAX.replace(options, logit_scale=1.0))
        found["logit_scale"] = _dot(dlogits, centred)
    if "src_scale" in needed or "dst_scale" in needed:
        found["src_scale"] = _dot(_along_rows("softmax", x, options=unscaled), dy) / dst
        found["dst_scale"] = -found["src_scale"] * src / dst
    return found


def _dot(a: Any, b: Any) -> Any:
    """Sum the products, of which one with a zero is zero: the other side may be a masked -inf."""
    return jnp.where((a == 0) | (b == 0), 0, a * b).sum()


def _matmul(x: Any, y: Any, options: Options, out: Any) -> Any:
    for row, value in zip(MATMUL.rows, options, strict=True):
        if row.kind is Kind.OFFSET and hasattr(value, "item"):  # Kernels take it as a number.
            if isinstance(value, jax.core.Tracer) or value.size != 1:
                raise TypeError(f"matmul: {row.name} is traced or has several values, expected one constant")
            options = MATMUL.replace(options, **{row.name: value.item()})
    inputs = {"x": x, "y": y, "out": out}
    return differentiable(MATMUL, inputs, options, _matmul_forward, _matmul_backward)


def _matmul_forward(_needed: Needed, x: Any, y: Any, out: Any, options: Options) -> tuple[Any, None]:
    return run("matmul", x, y, options, out), None


def _matmul_backward(needed: Needed, _saved: None, dout: Any, x: Any, y: Any, _out: None, options: Options) -> Any:
    found = {"bias": dout}
    if "x" in needed or "y" in needed:
        shared = tuple(MATMUL.get(options, name) for name in MATMUL_BACKWARD.names)
        found["x"], found["y"], _ = run("matmul_backward", dout, x, y, shared, ("x" in needed, "y" in needed, False))
    if "scale" in needed:  # The result would not do, as it is lost where a scale is zero.
        unscaled = MATMUL.replace(options, scale=1.0, bias=None, dtype=_wide_index(x))
        found["scale"] = run("matmul", x, y, unscaled, None) * dout
    return found


def _linear_cross_entropy(x: Any, weight: Any, _wanted: Any, options: Options, _may_be_narrow: bool) -> Any:
    return [differentiable(LINEAR_CROSS_ENTROPY, {"x": x, "weight": weight}, options, _loss_forward, _loss_backward)]


def _loss_forward(needed: Needed, x: Any, weight: Any, options: Options) -> tuple[Any, Any]:
    """Make the gradients of a mean or a sum at once, which spares the backward the logits' product."""
    is_reduced = LINEAR_CROSS_ENTROPY.get(options, "reduction") != "none"
    wanted = [is_reduced and name in needed for name in _LOSS_INPUTS]
    loss, *early = run("linear_cross_entropy", x, weight, wanted, options, False)
    return loss, early if is_reduced else None


def _loss_backward(needed: Needed, early: Any, dloss: Any, x: Any, weight: Any, options: Options) -> dict[str, Any]:
    if early is None:
        found = run("linear_cross_entropy_backward", dloss, x, weight, [n in needed for n in _LOSS_INPUTS], options)
    else:
        found = jax.tree.map(lambda gradient: gradient * dloss, early)
    return dict(zip(_LOSS_INPUTS, found, strict=True))


def _ctc_loss(logits: Any, options: Options) -> Any:
    return differentiable(CTC_LOSS, {"logits": logits}, options, _ctc_loss_forward, _ctc_loss_backward)


def _ctc_loss_forward(needed: Needed, logits: Any, options: Options) -> tuple[Any, Any]:
    loss, gradient = run("ctc_loss", logits, CTC_LOSS.replace(options, return_grad=True) if needed else options)
    return (loss, gradient if CTC_LOSS.get(options, "return_grad") else None), gradient


def _ctc_loss_backward(_needed: Needed, gradient: Any, cotangents: Any, *_: Any) -> dict[str, Any]:
    dloss, dgradient = cotangents
    if dgradient is not None:
        raise NotImplementedError("ctc_loss: a derivative of a gradient is asked for, expected first derivatives only")
    return {"logits": gradient * dloss[None, :, None]}


def _ctc_align(logits: Any, options: Options, return_frame_scores: bool) -> Any:
    def forward(_needed: Needed, logits: Any, options: Options) -> tuple[Any, Any]:
        results = run("ctc_align", logits, options, return_frame_scores)
        return results, results[0]

    return differentiable(CTC_ALIGN, {"logits": logits}, options, forward, _ctc_align_backward)


def _ctc_align_backward(_needed: Needed, path: Any, cotangents: Any, logits: Any, options: Options) -> dict[str, Any]:
    dscore, dframes = (0.0 if x is None else x.T for x in (*cotangents, None)[1:3])
    weights = jnp.atleast_2d(dscore + dframes)[..., None]
    slope = jax.nn.one_hot(path.T, logits.shape[2], dtype=weights.dtype)
    if CTC_ALIGN.get(options, "normalize"):
        slope -= jax.nn.softmax(wide(logits))
    return {"logits": jnp.where(path.T[..., None] >= 0, slope * weights, 0)}


_STAND_INS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "longformer_attention": longformer_attention,
    "merge_attention": merge_attention,
    "softmax": _softmax,
    "matmul": _matmul,
    "linear_cross_entropy": _linear_cross_entropy,
    "ctc_loss": _ctc_loss,
    "ctc_align": _ctc_align,
    "ctc_greedy_decode": lambda logits, options: run("ctc_greedy_decode", jax.lax.stop_gradient(logits), options),
}
