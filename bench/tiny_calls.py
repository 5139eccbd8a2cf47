"""Times calls on tensors so small that only the host's work counts, beside PyTorch's own, on one thread.

A time is the best of several interleaved runs. A GPU's calls are queued, and waited for between the runs.
"""

import argparse
import timeit
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import seqkern as sk
from seqkern._torch.dispatch import DIRECT, route
from seqkern._torch.private import empty_strided_cpu, empty_strided_cuda, is_any_autocast_enabled

_CALLS = 200
_ROWS = {
    "attention": ("attention(q, k, v)", "sdpa(q, k, v)"),
    "attention that autograd records": ("attention(learned, k, v)", "sdpa(learned, k, v)"),
    "softmax": ("softmax(x)", "torch_softmax(x, -1)"),
    "matmul, 2-D": ("matmul(x, y)", "torch_matmul(x, y)"),
    "matmul, 4-D": ("matmul(q, k_t)", "torch_matmul(q, k_t)"),
    "a function that only asks for PyTorch's state and allocates": ("ask(x)", "torch_softmax(x, -1)"),
    "an `autograd.Function` that only allocates and saves": ("allocate(learned, k, v)", "sdpa(learned, k, v)"),
}


def ask(x: torch.Tensor) -> Any:
    """Do the least that softmax can from outside of PyTorch."""
    if is_any_autocast_enabled() or route((x,)) != DIRECT:
        raise RuntimeError("PyTorch has to see the call")
    return (empty_strided_cpu if x.is_cpu else empty_strided_cuda)((4, 16), (16, 1), x.dtype)


class Allocate(torch.autograd.Function):
    """The least that attention can do from outside of PyTorch."""

    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        """Allocate as compiled code does."""
        empty = empty_strided_cpu if q.is_cpu else empty_strided_cuda
        out, lse = empty((1, 1, 4, 16), (64, 64, 16, 1), q.dtype), empty((1, 1, 4), (4, 4, 1), torch.float32)
        ctx.save_for_backward(q, k, v, out, lse)
        return out


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--runs", type=int, default=40)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    q, k, v = (torch.randn(1, 1, 4, 16).to(arguments.device, getattr(torch, arguments.dtype)) for _ in range(3))
    names = {"q": q, "k": k, "v": v, "k_t": k.mT, "x": q[0, 0], "y": k.view(16, 4)}
    names |= {"learned": q.clone().requires_grad_()}
    functions: dict[str, Any] = {"attention": sk.attention, "softmax": sk.softmax, "matmul": sk.matmul}
    functions |= {"sdpa": scaled_dot_product_attention, "torch_softmax": torch.softmax, "torch_matmul": torch.matmul}
    functions |= {"ask": ask, "allocate": Allocate.apply}
    wait = torch.cuda.synchronize if q.is_cuda else "pass"

    print("| Call | seqkern | PyTorch | Ratio |\n" + "| --- " * 4 + "|")
    for title, statements in _ROWS.items():
        timers = [timeit.Timer(statement, wait, globals=names | functions) for statement in statements]
        runs = [[timer.timeit(_CALLS) for timer in timers] for _ in range(arguments.runs)]
        ours, theirs = (1e6 * min(times) / _CALLS for times in zip(*runs, strict=True))
        print(f"| {title} | {ours:.2f} µs | {theirs:.2f} µs | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
