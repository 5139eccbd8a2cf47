"""What PyTorch tensors need beyond DLPack. Each module here, and so PyTorch, is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seqkern._torch import (
        attention,
        ctc,
        linear_cross_entropy,
        longformer,
        matmul,
        merge_attention,
        softmax,
        tensors,
    )
else:
    # An import statement in each operator would take a tenth of a small call's time.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")


__all__ = ["attention", "ctc", "linear_cross_entropy", "longformer", "matmul", "merge_attention", "softmax", "tensors"]
