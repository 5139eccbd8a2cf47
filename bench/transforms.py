"""Time attention under vmap, in forward mode and for a second derivative, beside PyTorch's own on the CPU.

Only PyTorch's unfused attention has those derivatives. A time is the median of paired turns, and memory is the peak of
a first call beyond its inputs.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import seqkern as sk
from seqkern.cli._bench.cpu_meter import CpuMeter

OURS = partial(sk.attention, causal=True)
UNFUSED = sdpa_kernel(SDPBackend.MATH)(partial(scaled_dot_product_attention, is_causal=True))


def tangent(attention: Callable[..., Any], inputs: tuple[torch.Tensor, ...]) -> Any:
    """Run forward mode."""
    return func.jvp(attention, inputs, inputs)


def hessian_product(attention: Callable[..., Any], inputs: tuple[torch.Tensor, ...]) -> Any:
    """Run a backward of the backward."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(
        torch.autograd.grad(attention(*leaves), leaves, inputs[0], create_graph=True), leaves, inputs
    )


def race(name: str, turns: int, *calls: Callable[[], Any]) -> None:
    """Print a row: ours, then the peer."""
    peaks = [(CpuMeter().first_call(call)[1] or 0) / 2**20 for call in calls]
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(1e3 * (time.perf_counter() - start))
    print(
        name,
        *(f"{statistics.median(own):.3g} ms, {peak:.0f} MiB" for own, peak in zip(times, peaks, strict=True)),
        sep=" | ",
    )


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    turns = parser.parse_args().turns
    samples, inputs = torch.randn(3, 64, 1, 4, 32, 32), tuple(torch.randn(3, 1, 8, 2048, 64))
    for warm_up in (tangent, hessian_product):  # PyTorch imports much in the first of each.
        warm_up(OURS, tuple(samples[:, 0]))
    race("vmap, against one batch", 20 * turns, lambda: func.vmap(OURS)(*samples), lambda: OURS(*samples[:, :, 0]))
    for name, derivative in (("forward mode", tangent), ("second derivative", hessian_product)):
        race(name, turns, partial(derivative, OURS, inputs), partial(derivative, UNFUSED, inputs))


if __name__ == "__main__":
    main()
