"""Fine-tunes a language model on packed documents, with transformers' Trainer and seqkern's attention.

    pip install '.[training]'
    python examples/packed_finetuning.py [--text FILE] [--model NAME] [--steps 10] [--output FOLDER]

Each paragraph of the text is a document. A step's documents lie end to end in one row, with no padding and no mask, and
none sees another. The default model, about 270 MB, comes from huggingface.co. The default text is Abraham Lincoln's
Gettysburg Address of 1863, which is in the public domain.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

import seqkern.transformers  # noqa: F401  (registers attn_implementation="seqkern")

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).with_name("gettysburg.txt")


def read_paragraphs(path: Path) -> list[str]:
    """Split a text at its blank lines. End with one line if it cannot be read."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        sys.exit(f"packed_finetuning.py: {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"packed_finetuning.py: {path} is not UTF-8 text (byte {error.start}): save it as UTF-8")
    paragraphs = ["\n".join(run) for has_text, run in itertools.groupby(map(str.rstrip, lines), bool) if has_text]
    if not paragraphs:
        sys.exit(f"packed_finetuning.py: {path} has no text")
    return paragraphs


def tokenize(tokenizer: Any, paragraphs: list[str], longest: int) -> list[dict[str, list[int]]]:
    """Make a document of each paragraph, or several of one that has more than `longest` tokens."""
    texts = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(paragraphs, verbose=False).input_ids]
    # A last token that stood alone would have nothing to be predicted from.
    return [{"input_ids": ids[start : start + longest]} for ids in texts for start in range(0, len(ids) - 1, longest)]


def fine_tune(model: Any, documents: Any, steps: int, per_step: int, learning_rate: float) -> list[float]:
    """Train the model in place, and return each step's loss."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=per_step,
            learning_rate=learning_rate,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        # Most models need only the position_ids, but some show attention nothing but these further arguments.
        trainer = Trainer(model, settings, DataCollatorWithFlattening(return_flash_attn_kwargs=True), documents)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description="Fine-tune a language model on packed documents.")
    parser.add_argument("--text", type=Path, default=TEXT, help="a text in UTF-8, with blank lines between documents")
    parser.add_argument("--model", default=MODEL, help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=10, help="how many steps to train for")
    parser.add_argument("--documents", type=int, default=8, help="how many documents a step packs")
    parser.add_argument("--tokens", type=int, default=512, help="the length at which a document is split")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="that of the first step")
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    arguments = parser.parse_args()
    for name, bound in (("steps", 0), ("documents", 0), ("tokens", 1), ("learning_rate", 0)):
        if not getattr(arguments, name) > bound:
            parser.error(f"--{name.replace('_', '-')} is {getattr(arguments, name)}, expected more than {bound}")
    return arguments


def main() -> None:
    """Train, and print how the loss fell."""
    arguments = parse_arguments()
    paragraphs = read_paragraphs(arguments.text)
    try:
        if arguments.output:  # Before the training, which would otherwise be lost.
            arguments.output.mkdir(parents=True, exist_ok=True)
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, attn_implementation="seqkern", dtype=torch.float32
        )
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except OSError as error:
        sys.exit(f"packed_finetuning.py: {str(error).splitlines()[0]}")
    documents = tokenize(tokenizer, paragraphs, arguments.tokens)
    print(f"{len(documents)} documents of {sum(len(document['input_ids']) for document in documents)} tokens in all")

    losses = fine_tune(model, documents, arguments.steps, arguments.documents, arguments.learning_rate)
    print(f"loss {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
