"""Measures a training step of seqkern.distributed on 1, 2, 4, ... of the ranks that torchrun has started.

    torchrun --standalone --nproc-per-node 8 bench/distributed.py --device cuda --backend cpu:gloo,cuda:nccl

With gloo alone, the ranks may share a GPU. Their memory is then still their own, but the times say nothing of scaling.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import seqkern.distributed as skd
from seqkern.cli._bench.cpu_meter import CpuMeter
from seqkern.cli._bench.cuda_meter import CudaMeter

Problem = tuple[list[Tensor], Callable[[], Tensor]]
"""One rank's inputs, and the forward on them."""


def random_inputs(heads: list[int], length: int, channels: int, device: str) -> list[Tensor]:
    """Make a slice for each number of heads: bf16 on a GPU, and f32 on the CPU."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return [torch.randn(1, count, length, channels, dtype=dtype, device=device, requires_grad=True) for count in heads]


def ring(length: int, device: str, group: dist.ProcessGroup) -> Problem:
    """Causal attention in a zigzag, with 16 query heads and 4 key heads of 128."""
    inputs = random_inputs([16, 4, 4], length, 128, device)
    return inputs, partial(skd.attention, *inputs, causal=True, layout="zigzag", group=group)


def longformer(length: int, device: str, group: dist.ProcessGroup) -> Problem:
    """12 heads of 64, a window of 256, and 16 global tokens at the front, with all three global twins."""
    inputs = random_inputs([12] * 6, length, 64, device)
    twins: dict[str, Any] = dict(zip(("global_q", "global_k", "global_v"), inputs[3:], strict=True))
    is_global = torch.arange(length, device=device)[None] < (16 if group.rank() == 0 else 0)
    return inputs, partial(skd.longformer_attention, *inputs[:3], window=256, is_global=is_global, group=group, **twins)


def measure(problem: Problem, repeats: int, group: dist.ProcessGroup) -> list[float]:
    """Return the largest rank's peak bytes, inputs included, and the slowest rank's median seconds."""
    inputs, forward = problem
    dout = torch.randn_like(inputs[0])

    def step() -> None:
        torch.autograd.grad(forward(), inputs, dout)
        if dout.is_cuda:
            torch.cuda.synchronize()

    _, extra = (CudaMeter() if dout.is_cuda else CpuMeter()).first_call(step)
    peak = float("nan") if extra is None else extra + sum(tensor.nbytes for tensor in (*inputs, dout))
    seconds = []
    for _ in range(repeats):
        dist.barrier(group)
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    worst = torch.tensor([peak, statistics.median(seconds)], dtype=torch.float64, device=dout.device)
    dist.all_reduce(worst, dist.ReduceOp.MAX, group)
    return worst.tolist()


def table(ring_tokens: int, longformer_tokens: int, device: str, repeats: int) -> Iterator[str]:
    """Yield the lines of a Markdown table, on rank 0."""
    world = dist.get_world_size()
    sizes = sorted({world} | {2**power for power in range(world.bit_length())})
    groups = {size: dist.new_group(range(size)) for size in sizes}
    yield "| Operator | Tokens | Ranks | Peak MiB per rank | Times the ranks | Time |\n" + "| --- " * 6 + "|"
    for make, tokens in ((ring, ring_tokens), (longformer, longformer_tokens)):
        for size, group in groups.items():
            if isinstance(group, dist.ProcessGroup):  # This rank is a member.
                peak, seconds = measure(make(tokens // size, device, group), repeats, group)
                memory = f"{peak / 2**20:,.0f} | {size * peak / 2**20:,.0f}"
                yield f"| {make.__name__} | {tokens // size * size:,} | {size} | {memory} | {seconds * 1000:,.0f} ms |"
                torch.cuda.empty_cache()
            dist.barrier()


def main() -> None:
    """Join the other ranks, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", default="gloo", help="that of init_process_group")
    parser.add_argument("--ring-tokens", type=int, help="by default 131,072 on a GPU and 4,096 on the CPU")
    parser.add_argument("--longformer-tokens", type=int, help="by default 1,048,576 on a GPU and 32,768 on the CPU")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    defaults = (2**12, 2**15)
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        defaults = (2**17, 2**20)
    dist.init_process_group(arguments.backend)
    lengths = (arguments.ring_tokens or defaults[0], arguments.longformer_tokens or defaults[1])
    for line in table(*lengths, arguments.device, arguments.repeats):
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
