"""Softmax's post-ops as the arguments of a registered operator."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqkern._softmax_options import Binary, Eltwise, PostOp, Sum
from seqkern._torch.tensors import number_or_tensor

POST_OPS_SCHEMA = "str forms, float[] numbers, Tensor[] operands"


def operands_of(post_ops: Any) -> tuple[Any, ...]:
    """Return the binary post-ops' operands, or raise the errors of the native module, which may not see the call."""
    if not isinstance(post_ops, (list, tuple, range)):
        raise TypeError(f"softmax: post_ops is of type {type(post_ops).__name__}, expected a list or a tuple")
    for post_op in post_ops:
        if not isinstance(post_op, (Sum, Binary, Eltwise)):
            raise TypeError(
                f"softmax: a post-op is of type {type(post_op).__name__}, expected a seqkern.Sum, Binary or Eltwise"
            )
    return tuple([post_op.w for post_op in post_ops if isinstance(post_op, Binary)])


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
