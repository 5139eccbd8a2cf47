"""Time a Llama's training step on packed documents beside its step on a dense batch of as many tokens.

    python bench/packed_model.py
    python bench/packed_model.py --device cpu --shrink 16

Both run on seqkern's attention, with random bf16 weights, and a step is the forward, the loss and the backward. The
ratio is the dense step's time over the packed one's: the median over paired turns, and then its quartiles.
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any

import torch

import seqkern.transformers  # noqa: F401
from seqkern.cli._operators.models.models import LLAMA

DOCUMENTS = [200, 700, 1500, 96, 300, 1300] * 4  # 16,384 tokens.
DENSE_ROWS = 8


def llama(shrink: int, device: str) -> Any:
    """Make a model of Llama 3.2 1B's shape, or with its sizes divided by `shrink`."""
    sizes = {name: LLAMA.settings[name] // shrink for name in ("vocab_size", "hidden_size", "intermediate_size")}
    heads = {name: max(LLAMA.settings[name] // shrink, 1) for name in ("num_attention_heads", "num_key_value_heads")}
    model = replace(LLAMA, layers=LLAMA.layers // shrink, settings=LLAMA.settings | sizes | heads).build(device, "bf16")
    model.set_attn_implementation("seqkern")
    return model.train()


def seconds_of_step(model: torch.nn.Module, ids: torch.Tensor, position_ids: torch.Tensor | None) -> float:
    """Time one step, up to the moment when its gradients can be read."""
    model.zero_grad()
    start = time.perf_counter()
    model(ids, position_ids=position_ids, labels=ids, use_cache=False).loss.backward()
    if ids.is_cuda:
        torch.cuda.synchronize(ids.device)
    return time.perf_counter() - start


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16), help="divides sizes and lengths")
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    model = llama(arguments.shrink, arguments.device)
    tokens = sum(DOCUMENTS) // arguments.shrink
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[:: arguments.shrink] // arguments.shrink
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=arguments.device)
    steps = (ids.view(DENSE_ROWS, -1), None), (ids, positions.to(ids.device)[None])
    _warm_up, *turns = [[seconds_of_step(model, *step) for step in steps] for _ in range(arguments.turns + 1)]
    low, ratio, high = statistics.quantiles(dense / packed for dense, packed in turns)
    dense, packed = (f"{1e3 * statistics.median(times):.1f} ms" for times in zip(*turns, strict=True))
    print(f"| {len(DOCUMENTS)} documents in {tokens} | {DENSE_ROWS} x {tokens // DENSE_ROWS} | Ratio | Quartiles |")
    print("| --- " * 4 + f"|\n| {packed} | {dense} | {ratio:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
