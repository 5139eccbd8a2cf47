"""Where our products are at least as fast as PyTorch's, by the matmul rows of `seqkern bench`.

The rules are fixed and nothing is timed, so that a program's results do not vary from run to run. Each function returns
the reason to leave a product to PyTorch, or None.
"""

import functools
import math
from pathlib import Path

import torch

from seqkern import backends, cpu_isas, get_cpu_isa
from seqkern._torch.compiler import fixed_when_traced
from seqkern._torch.private import onednn_multiplies

# A call costs some microseconds more than PyTorch's, which takes about as long for this many multiply-adds.
_LEAST_WORK = 2**18
# From this many elements, a weight comes from memory and not from a core's cache.
_LARGE_WEIGHT = 2**20
# Without 16-bit products we widen the weight, which pays from this many rows.
_LEAST_ROWS_TO_WIDEN = 4
# Autocast converts a weight once for all of PyTorch's calls, and for each of ours.
_LEAST_ROWS_TO_CONVERT = 16
# A GPU passes over fewer logits in less time than the host takes to defer them.
_LEAST_LOGITS_ON_GPU = 2**26


def why_slower_layer(rows: int | None, weight: torch.Tensor, dtype: torch.dtype) -> str | None:
    """Judge a linear layer on the CPU that computes in `dtype`. `rows` is None for many."""
    if reason := _why_behind(dtype):
        return reason
    most_rows, least_weight = _lead(dtype)
    if weight.numel() < least_weight or (math.inf if rows is None else rows) > most_rows:
        return "PyTorch is as fast for this type and size on this processor"
    if rows is not None and dtype.itemsize == 2 and rows < (_LEAST_ROWS_TO_WIDEN if most_rows == math.inf else 2):
        return "PyTorch's dot products are as fast for so few rows"
    if rows is not None and rows * weight.numel() < _LEAST_WORK:
        return "the product is too small to gain"
    if rows is not None and rows < _LEAST_ROWS_TO_CONVERT and weight.dtype != dtype:
        return "too few rows to pay for autocast's copy of the weight"
    return None


def why_slower_loss(rows: int | None, weight: torch.Tensor, dtype: torch.dtype) -> str | None:
    """Judge a head with its loss. Being level in the products is enough, as the passes over the logits are saved."""
    if reason := why_unsupported(weight.device.type, dtype):
        return reason
    # Against those passes stand the weight's copy and, in 16 bits, its gradient's detour through float32.
    least_rows = weight.size(1) / (dtype.itemsize if weight.is_cpu else 1)
    if rows is not None and weight.numel() >= _LARGE_WEIGHT and rows < least_rows:
        return "too few tokens to pay for a copy of the weight"
    if weight.is_cpu:
        return _why_behind(dtype)
    if rows is not None and rows * weight.size(0) < _LEAST_LOGITS_ON_GPU:
        return "too few logits to gain on a GPU"
    return _why_behind_on_gpu(dtype)


@fixed_when_traced
def _why_behind_on_gpu(dtype: torch.dtype) -> str | None:
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "PyTorch is allowed to multiply float32 as TF32"
    return None


@fixed_when_traced
def why_unsupported(device: str, dtype: torch.dtype) -> str | None:
    """Tell whether we can multiply at all."""
    if device != "cpu" and not (device == "cuda" and device in backends()):
        return f"seqkern has no back end for {device} tensors"
    if dtype not in (torch.float32, torch.bfloat16, torch.float16) and (device, dtype) != ("cpu", torch.float64):
        return f"seqkern has no product of {dtype} on {device}"
    return None


@fixed_when_traced
def _why_behind(dtype: torch.dtype) -> str | None:
    if dtype == torch.float32 and torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        return "PyTorch is allowed to multiply float32 as bf16"
    return _why_behind_on(get_cpu_isa(), dtype)


@functools.cache
def _why_behind_on(isa: str, dtype: torch.dtype) -> str | None:
    if isa in ("generic", "neon"):
        return f"seqkern's {isa} kernels are not known to be faster"
    is_narrower = isa == "avx2" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    lacks_products = onednn_multiplies(dtype) and (dtype == torch.float16 or isa != cpu_isas()[-1])
    if is_narrower or lacks_products:
        return f"PyTorch has better instructions for {dtype} than seqkern's {isa}"
    return None


@fixed_when_traced
def _lead(dtype: torch.dtype) -> tuple[float, int]:
    return _lead_on(get_cpu_isa(), dtype)


@functools.cache
def _lead_on(isa: str, dtype: torch.dtype) -> tuple[float, int]:
    """Return the most rows, and the fewest elements of the weight, with which we are ahead."""
    if dtype == torch.float32:
        # MKL is level with us on Intel's processors, but for few rows. On AMD's it is far from the peak.
        return (math.inf, 0) if _is_mkl_on_amd() else (16 if isa == "amx" else 0, _LARGE_WEIGHT)
    if dtype in (torch.bfloat16, torch.float16) and not onednn_multiplies(dtype):
        return math.inf, 0  # PyTorch falls back on dot products.
    return {"avx512_bf16": 4, "amx": 16}.get(isa, 0) if dtype == torch.bfloat16 else 0, _LARGE_WEIGHT


def _is_mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
