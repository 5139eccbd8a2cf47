"""Trains a small causal model on one long text, of which each rank holds only a slice.

    pip install '.[torch]'
    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py [--tokens 8192] [--steps 10] [--device cuda]

The losses are the same for any number of ranks. With `--device cuda` each rank takes a GPU of its own.
"""

import argparse
import os
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqkern.distributed as skd

TEXT = "".join(topics.values()).encode()  # The language reference that comes with Python.
HEADS, WIDTH = 2, 64


class Model(nn.Module):
    """Predicts the next byte. Only attention looks at other tokens, so nothing else knows of the ranks."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.group = group
        self.embed = nn.Embedding(256, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.predict = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map this rank's (B, T) bytes to (B, T, 256) logits."""
        hidden = self.embed(tokens)
        q, k, v = self.project(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = skd.attention(q, k, v, causal=True, layout="zigzag", group=self.group)
        logits: Tensor = self.predict(hidden + mixed.transpose(1, 2).flatten(2))
        return logits


def train(length: int, steps: int, device: str, group: dist.ProcessGroup | None = None) -> Iterator[float]:
    """Yield the loss over the whole text at each step."""
    text = torch.tensor([[TEXT[index % len(TEXT)] for index in range(length + 1)]], device=device)
    # The labels are shifted before they are sharded, because a token's successor may lie on another rank.
    tokens, labels = (skd.shard(part, dim=1, layout="zigzag", group=group) for part in (text[:, :-1], text[:, 1:]))
    torch.manual_seed(0)  # The same weights on every rank.
    model = Model(group).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum") / length
        loss.backward()
        # Each rank has its own tokens' share of the loss, and of every weight's gradient.
        for share in (loss.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)):
            dist.all_reduce(share, group=group)
        optimizer.step()
        yield loss.item()


def main() -> None:
    """Join the other ranks that torchrun has started, and train."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if arguments.device == "cuda" else "gloo")
    for step, loss in enumerate(train(arguments.tokens, arguments.steps, arguments.device)):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f} on {arguments.tokens} tokens and {dist.get_world_size()} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
