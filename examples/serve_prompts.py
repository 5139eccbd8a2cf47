"""Serves a queue of prompts with transformers' continuous batching, on seqkern's paged attention.

    pip install '.[transformers]' psutil
    python examples/serve_prompts.py [--prompts FILE] [--tokens 48] [--batch 16] [--model NAME]

A file has one prompt on each line. Each is continued greedily, and gives its place in the batch to the next one as
soon as it ends. The default model, about 270 MB, comes from huggingface.co.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from seqkern.transformers import patch

MODEL = "HuggingFaceTB/SmolLM2-135M"
OPENINGS = (
    "Here is a short history of {}.",
    "The most surprising thing about {} is",
    "A child once asked me about {},",
)
SUBJECTS = ("the bicycle", "tea", "the Moon", "chess", "lighthouses", "bread", "the violin", "volcanoes")
PROMPTS = [opening.format(subject) for subject in SUBJECTS for opening in OPENINGS]


def read_prompts(path: Path) -> list[str]:
    """Return a file's lines that have text. End with one line if there are none."""
    try:
        prompts = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"serve_prompts.py: cannot read {path} as UTF-8 text: {error}")
    return prompts or sys.exit(f"serve_prompts.py: {path} has no prompts")


def serve(manager: Any, tokenizer: Any, prompts: list[str]) -> None:
    """Queue all prompts, and print each text when it is finished."""
    start, tokens = time.perf_counter(), 0
    for prompt in prompts:
        manager.add_request(tokenizer(prompt).input_ids)
    with tqdm(total=len(prompts), unit="prompt") as bar:
        while bar.n < len(prompts):
            result = manager.get_result(timeout=1)
            if result is None and manager.is_running():
                continue
            if result is None or result.error:
                sys.exit(f"serve_prompts.py: {result.error if result else 'generation has stopped'}")
            tokens += len(result.generated_tokens)
            bar.write(repr(tokenizer.decode(result.prompt_ids + result.generated_tokens)))
            bar.set_postfix_str(f"{tokens / (time.perf_counter() - start):.0f} tokens/s", refresh=False)
            bar.update()
    seconds = time.perf_counter() - start
    print(f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.0f} tokens a second")


def main() -> None:
    """Load the model, and start the thread that runs its batches."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=Path, help="a text file with one prompt on each line")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=48, help="the most that are added to a prompt")
    parser.add_argument("--batch", type=int, default=16, help="the most prompts in one step")
    parser.add_argument("--cache-pages", type=int, default=64, help="of 256 tokens")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.batch, arguments.cache_pages) < 1:
        parser.error("--tokens, --batch and --cache-pages must be positive")

    prompts = read_prompts(arguments.prompts) if arguments.prompts else PROMPTS
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    model: Any = patch(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype))
    generation = GenerationConfig(max_new_tokens=arguments.tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    batching = ContinuousBatchingConfig(
        num_blocks=arguments.cache_pages, max_batch_tokens=1024, max_requests_per_batch=arguments.batch
    )
    model.to(arguments.device)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:
        serve(manager, tokenizer, prompts)


if __name__ == "__main__":
    main()
