"""Time packed attention beside FlashAttention-4, one dense call for each sequence, or a dense batch.

    python bench/packed.py --backend cuda
    python bench/packed.py --backend cpu --shrink 8

The method is that of `seqkern bench`. A ratio is the yardstick's time over the packed call's, for each visible pair:
the median over paired turns, and then its quartiles.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from yardstick import runner_on

import seqkern as sk
from seqkern._libraries import is_tensor
from seqkern.cli._accuracy import GRADIENT_TOLERANCE, relative_error
from seqkern.cli._bench.contenders import FLASH_ATTENTION_4, bind_torch
from seqkern.cli._bench.measure import Bench
from seqkern.cli._bench.race import Runner, is_installed
from seqkern.cli._problems import Call, Contender, Inputs


class Batch(NamedTuple):
    """Sequences, and the heads of their model. With `queries`, each has so many in place of one for every key."""

    name: str
    lengths: Sequence[int]
    heads: int
    kv_heads: int
    channels: int
    causal: bool
    queries: int | None = None

    def pairs(self, lengths: Sequence[int]) -> float:
        """Count what the queries of such sequences see."""
        return sum(n * (self.queries or ((n + 1) / 2 if self.causal else n)) for n in lengths)


def batches(shrink: int) -> Iterator[Batch]:
    """Yield the workloads, with their tokens divided by `shrink`."""
    documents = (torch.randn(24, generator=torch.Generator().manual_seed(0)) + 6.2).exp().long().clamp(16, 4096)
    yield Batch("24 causal documents", (-(-documents // shrink)).tolist(), 32, 8, 128, causal=True)
    texts = np.random.default_rng(0).integers(8, 513, 256 // shrink).tolist()
    yield Batch(f"{len(texts)} texts of 8 to 512", texts, 12, 12, 64, causal=False)
    yield Batch(f"{2000 // shrink} texts of 16", [16] * (2000 // shrink), 12, 12, 64, causal=False)
    yield Batch(f"4 of {4096 // shrink}, causal", [4096 // shrink] * 4, 32, 8, 128, causal=True)
    yield Batch(f"{64 // shrink} of 512", [512] * (64 // shrink), 12, 12, 64, causal=False)
    caches = [32_768 // shrink] + [1024 // shrink] * 31
    yield Batch("decoding 1 long among 31", caches, 32, 8, 128, causal=False, queries=1)


def tensors(batch: Batch, items: int, queries: int, keys: int, trains: bool, **kind: Any) -> Inputs:
    """Make inputs that are laid out as a projection leaves them."""
    sizes = {"q": (queries, batch.heads), "k": (keys, batch.kv_heads), "v": (keys, batch.kv_heads)}
    sizes |= {"dout": sizes["q"]} if trains else {}
    return {name: torch.randn(items, *size, batch.channels, **kind).transpose(1, 2) for name, size in sizes.items()}


def bind_ours(inputs: Inputs, *, causal: bool) -> Call:
    """Train through autograd on tensors, and with the explicit backward on other arrays."""
    options: dict[str, Any] = {name: inputs[name] for name in ("q_starts", "kv_starts") if name in inputs}
    options["causal"] = causal
    q, k, v = (inputs[name] for name in "qkv")
    if is_tensor(q):
        return bind_torch(partial(sk.attention, **options), inputs)
    if "dout" not in inputs:
        return partial(sk.attention, q, k, v, **options)
    forward = partial(sk.attention, q, k, v, return_lse=True, **options)
    return lambda: sk.attention_backward(inputs["dout"], q, k, v, *forward(), **options)[:3]


def bind_each(inputs: Inputs, *, batch: Batch) -> Call:
    """Make one dense call for each sequence."""
    parts = {name: inputs[name].split(list(batch.lengths), 2) for name in ("q", "k", "v", "dout") if name in inputs}
    each = [dict(zip(parts, own, strict=True)) for own in zip(*parts.values(), strict=True)]
    calls = [bind_ours(own, causal=batch.causal) for own in each]
    return lambda: [call() for call in calls]


def bind_flash(inputs: Inputs, *, batch: Batch) -> Call:
    """Call FlashAttention-4, which is told the longest lengths too."""
    from flash_attn.cute import flash_attn_varlen_func

    def forward(*qkv: torch.Tensor) -> Any:
        out, *_ = flash_attn_varlen_func(
            *(x.squeeze(0).transpose(0, 1) for x in qkv),
            cu_seqlens_q=inputs["q_starts"],
            cu_seqlens_k=inputs["kv_starts"],
            max_seqlen_q=max(batch.lengths),
            max_seqlen_k=max(batch.lengths),
            causal=batch.causal,
        )
        return out.transpose(0, 1).unsqueeze(0)

    return bind_torch(forward, inputs)


def runners(bench: Bench, backend: str, batch: Batch, trains: bool, dtype: torch.dtype) -> tuple[Runner, Runner, float]:
    """Return the packed call, its yardstick, and the former's work over the latter's."""
    device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    make = partial(tensors, batch, trains=trains, device=device, dtype=dtype)
    count, keys = len(batch.lengths), sum(batch.lengths)
    lengths = {"q_starts": [batch.queries or n for n in batch.lengths], "kv_starts": batch.lengths}
    starts = {name: torch.tensor([0, *each], device=device).cumsum(0).int() for name, each in lengths.items()}

    runner = partial(runner_on, bench)
    packed = bench._meter.input_sets(lambda: make(1, sum(lengths["q_starts"]), keys) | starts)
    ours = runner(Contender("seqkern", partial(bind_ours, causal=batch.causal)), packed)
    flash = Contender("FlashAttention-4", partial(bind_flash, batch=batch), FLASH_ATTENTION_4)
    is_ragged = not batch.queries and (len(set(batch.lengths)) > 1 or batch.lengths[0] < 64)
    if is_ragged and backend == "cpu":
        return ours, runner(Contender("a call for each", partial(bind_each, batch=batch)), packed), 1
    if is_ragged and backend == "cuda" and is_installed(flash):
        peer = runner(flash, packed)
        assert relative_error(ours.result, peer.result) < GRADIENT_TOLERANCE["bf16"]
        return ours, peer, 1
    even = keys // count if batch.queries else round(math.sqrt(sum(n * n for n in batch.lengths) / count))
    dense = bench._meter.input_sets(lambda: make(count, batch.queries or even, even))
    yardstick = runner(Contender("a dense batch", partial(bind_ours, causal=batch.causal)), dense)
    return ours, yardstick, batch.pairs(batch.lengths) / batch.pairs([even] * count)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu", choices=("cpu", "cuda", "opencl"))
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--turns", type=int, default=11)
    arguments = parser.parse_args()
    backend, bench = arguments.backend, Bench(arguments.backend, 0)
    dtypes = {"f32": torch.float32} if backend != "cuda" else {}
    dtypes |= {"bf16": torch.bfloat16} if backend != "opencl" else {}
    print("| Batch | Pass | Type | Time | Yardstick | Ratio | Quartiles |\n" + "| --- " * 7 + "|")
    for batch in batches(arguments.shrink):
        for trains in (False,) if batch.queries else (False, True):
            for name, dtype in dtypes.items():
                ours, yardstick, work = runners(bench, backend, batch, trains, dtype)
                for runner in (ours, yardstick):
                    runner.prepare(0.01)
                for turn in range(arguments.turns):
                    for runner in (ours, yardstick) if turn % 2 else (yardstick, ours):
                        runner.take_turn()
                turns = zip(yardstick.timing.samples, ours.timing.samples, strict=True)
                low, ratio, high = statistics.quantiles(work * theirs / own for theirs, own in turns)
                cells = (batch.name, "training" if trains else "forward", name, f"{1e3 * ours.timing.median:.3g} ms")
                ratios = f"{ratio:.2f} | {low:.2f} to {high:.2f}"
                print(f"| {' | '.join(cells)} | {yardstick.timing.name} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
