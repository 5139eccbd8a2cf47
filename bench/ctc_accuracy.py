"""Prints the errors of seqkern's and PyTorch's float32 CTC against PyTorch's float64, as a Markdown table.

python bench/ctc_accuracy.py [--device cuda]
"""

import argparse

import torch
from torch import Tensor

import seqkern as sk

# Frames, classes, labels, and the standard deviation of the logits.
PROBLEMS = ((500, 32, 150, 1), (400, 1024, 80, 1), (3000, 32, 900, 1), (3000, 32, 900, 10), (3000, 32, 900, 10_000))


def pytorch(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of one item, and its gradient."""
    leaf = logits.detach().requires_grad_()
    frames, count = torch.tensor([[len(leaf)], [labels.size(1)]])
    loss = torch.nn.functional.ctc_loss(leaf.log_softmax(2), labels, frames, count, reduction="none")
    return loss.detach(), torch.autograd.grad(loss, leaf)[0]


def main() -> None:
    """Print the loss's relative error and the gradient's largest absolute error for each problem."""
    parser = argparse.ArgumentParser(description="Compare the accuracy of seqkern's CTC and PyTorch's.")
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("| Frames | Classes | Labels | Deviation | Loss, ours | PyTorch | Gradient, ours | PyTorch |")
    print("| --- " * 8 + "|")
    torch.manual_seed(0)
    for frames, classes, count, scale in PROBLEMS:
        logits, labels = (scale * torch.randn(frames, 1, classes)).to(device), torch.randint(1, classes, (1, count))
        true_loss, true_grad = pytorch(logits.double(), labels.to(device))
        results = sk.ctc_loss(logits, labels, blank=0, return_grad=True), pytorch(logits, labels.to(device))
        errors = [loss / true_loss - 1 for loss, _ in results] + [grad - true_grad for _, grad in results]
        cells = (frames, classes, count, scale, *(f"{error.abs().max():.0e}" for error in errors))
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
