"""Fine-tunes a pretrained language model on a text, patched and as it comes, and prints both losses at each step."""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from seqkern.transformers import patch, report


def losses(model: Any, batches: torch.Tensor) -> list[float]:
    """Take one step of AdamW on each batch."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    curve = []
    for ids in batches:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> None:
    """Go twice through the text's first tokens, so that the second half shows what was learnt."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--batches", type=int, default=5, help="of 2 x 128 tokens")
    arguments = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text(), return_tensors="pt").input_ids
    batches = ids[0, : arguments.batches * 256].view(arguments.batches, 2, 128).repeat(2, 1, 1)
    theirs = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    ours = patch(copy.deepcopy(theirs))
    curves = losses(ours, batches), losses(theirs, batches)
    print(report(ours), "\n\nstep   patched  unpatched")
    for step, (our_loss, their_loss) in enumerate(zip(*curves, strict=True), 1):
        print(f"{step:4} {our_loss:9.6f} {their_loss:10.6f}")


if __name__ == "__main__":
    main()
