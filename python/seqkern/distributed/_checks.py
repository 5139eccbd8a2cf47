"""The checks that the operators have in common. They run inside an `Agreement`, which names the operator."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def refuse(**options: object) -> None:
    """Raise for the first of these options that is set."""
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name} is set, expected its default: it is not supported across ranks")


def check_tensor(name: str, value: object) -> None:
    """Raise for the arrays of other libraries, which torch.distributed cannot send."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}, expected a torch.Tensor")


def check_tokens(name: str, tensor: Tensor, like_name: str, like: Tensor) -> None:
    """Raise unless two tensors of rank 4 have slices of the same length."""
    if tensor.size(2) != like.size(2):
        raise ValueError(f"{name} has {tensor.size(2)} tokens, expected the {like.size(2)} of {like_name}")


def check_as(operator: Callable[..., object], tensors: Mapping[str, Tensor], **options: Any) -> None:
    """Raise what the single-process operator would, at the price of running it on one token."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    with torch.no_grad():
        try:
            operator(**{name: tensor[:, :, :1] for name, tensor in tensors.items()}, **options)
        except (IndexError, ValueError):
            operator(**tensors, **options)  # Fails too, with the caller's shapes in its message.
            raise


def shape_without(tensor: Tensor, dim: int) -> str:
    """Print a shape with a star for the dimension in which ranks may differ."""
    return f"({', '.join('*' if axis == dim else str(size) for axis, size in enumerate(tensor.shape))})"


def tensor_terms(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    """Return what the ranks must agree on of these inputs. A rank without gradients would skip the backward."""
    terms: dict[str, object] = {"the list of inputs": list(tensors)}
    for name, tensor in tensors.items():
        terms[f"the shape of {name}"] = shape_without(tensor, 2)
        terms[f"the type of {name}"] = tensor.dtype
        terms[f"the device of {name}"] = tensor.device.type
        terms[f"requires_grad of {name}"] = tensor.requires_grad and torch.is_grad_enabled()
    return terms


def numbers(value: Any, dtype: torch.dtype) -> Any:
    """Turn a number, a list or an array into Python numbers of one type, so that equal values print the same."""
    if value is None:
        return None
    listed = value.tolist() if hasattr(value, "tolist") else value
    return torch.tensor(listed, dtype=dtype, device="cpu").tolist()
