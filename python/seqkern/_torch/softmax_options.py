"""Softmax's options as the arguments of a registered operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from seqkern._dropout import Dropout
from seqkern._softmax_options import Binary, Blocked, Eltwise, PostOp, Sum
from seqkern._torch.dropout import DROPOUT_SCHEMA, check_dropout, flatten_dropout, unflatten_dropout
from seqkern._torch.tensors import number_or_tensor

SCHEMA = (
    "Tensor? logit_scales, Tensor? src_scales, Tensor? dst_scales, float? logit_scale, float? src_scale, "
    "float? dst_scale, int axis, bool log, bool inf_as_zero, int? dtype, SymInt[]? shape, SymInt[]? blocks, "
    f"str? backend, {DROPOUT_SCHEMA}"
)
POST_OPS_SCHEMA = "str forms, float[] numbers, Tensor[] operands"


class SoftmaxOptions(NamedTuple):
    """Names for the tuple that the native module takes."""

    axis: int
    log: bool
    logit_scale: Any
    inf_as_zero: bool
    src_scale: Any
    post_ops: Sequence[PostOp]
    dst_scale: Any
    dropout: Dropout | None
    dtype: int | None
    blocked: Blocked | None
    backend: str | None


def flatten(options: SoftmaxOptions) -> tuple[Any, ...]:
    """Return the arguments of SCHEMA, which leave out the post-ops and dropout's mask."""
    scales = [number_or_tensor(scale) for scale in (options.logit_scale, options.src_scale, options.dst_scale)]
    blocked, dropout = options.blocked, options.dropout
    check_dropout("softmax", dropout)
    return (
        *[tensor for _, tensor in scales],
        *[number for number, _ in scales],
        *(options.axis, bool(options.log), bool(options.inf_as_zero), options.dtype),
        None if blocked is None else list(blocked.shape),
        None if blocked is None else [number for block in blocked.blocks for number in block],
        options.backend,
        *flatten_dropout("softmax", None if dropout is None else Dropout(dropout.p, dropout.seed, dropout.offset)),
    )


def unflatten(flat: Sequence[Any]) -> SoftmaxOptions:
    """Undo `flatten`."""
    logit, src, dst = [flat[index + 3] if flat[index] is None else flat[index] for index in range(3)]
    axis, log, inf_as_zero, dtype, shape, blocks, backend = flat[6:13]
    blocked = None if shape is None else Blocked(shape, list(zip(blocks[::2], blocks[1::2], strict=True)))
    dropout = unflatten_dropout(tuple(flat[13:]))
    return SoftmaxOptions(axis, log, logit, inf_as_zero, src, (), dst, dropout, dtype, blocked, backend)


def check_post_ops(post_ops: Any) -> None:
    """Raise the native module's errors where that has not seen the call yet."""
    if not isinstance(post_ops, (list, tuple, range)):
        raise TypeError(f"softmax: post_ops is of type {type(post_ops).__name__}, expected a list or a tuple")
    for post_op in post_ops:
        if not isinstance(post_op, (Sum, Binary, Eltwise)):
            raise TypeError(
                f"softmax: a post-op is of type {type(post_op).__name__}, expected a seqkern.Sum, Binary or Eltwise"
            )


def flatten_post_ops(post_ops: Sequence[PostOp]) -> tuple[str, list[float], list[Tensor]]:
    """Return the arguments of POST_OPS_SCHEMA.

    A form is as "Eltwise:relu:n-": the class, the name, and for each other field n for the next of the numbers, t for
    the next of the operands, or - for None.
    """
    forms, numbers, operands = [], [], []
    for post_op in post_ops:
        values: tuple[Any, ...]
        if isinstance(post_op, Sum):
            form, values = "Sum::", (post_op.scale,)
        elif isinstance(post_op, Binary):
            form, values = f"Binary:{post_op.name}:", (post_op.w,)
        else:
            form, values = f"Eltwise:{post_op.name}:", (post_op.alpha, post_op.beta)
        for value in values:
            number, tensor = number_or_tensor(value)
            numbers += [] if number is None else [number]
            operands += [] if tensor is None else [tensor]
            form += "t" if tensor is not None else "-" if number is None else "n"
        forms.append(form)
    return ",".join(forms), numbers, operands


def unflatten_post_ops(forms: str, numbers: Sequence[float], operands: Sequence[Tensor]) -> list[PostOp]:
    """Undo `flatten_post_ops`."""
    sources: dict[str, Any] = {"n": iter(numbers), "t": iter(operands), "-": iter(())}
    post_ops: list[PostOp] = []
    for form in forms.split(","):
        kind, name, fields = form.split(":")
        values: list[Any] = [next(sources[field], None) for field in fields]
        post_ops.append(Sum(*values) if kind == "Sum" else (Binary if kind == "Binary" else Eltwise)(name, *values))
    return post_ops
