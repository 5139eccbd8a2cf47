"""Times transformers' `generate_batch` on seqkern and on "sdpa", from the call to its return, with random weights."""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers as hf

import seqkern.transformers  # noqa: F401  (registers attn_implementation="seqkern")
from seqkern.cli._operators.models.models import LLAMA, SMOLLM

MODELS = {model.name: model for model in (LLAMA, SMOLLM)}


def seconds_of(model: Any, prompts: list[list[int]], tokens: int, settings: dict[str, Any]) -> float:
    """Include making the cache and capturing graphs, which each call does anew."""
    generation = hf.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    start = time.perf_counter()
    results = model.generate_batch(prompts, generation, hf.ContinuousBatchingConfig(**settings), progress_bar=False)
    seconds = time.perf_counter() - start
    if [len(result.generated_tokens) for result in results.values()] != [tokens] * len(prompts):
        raise RuntimeError(f"generate_batch failed on {model.config._attn_implementation}")
    return seconds


def main() -> None:
    """Let the two take turns, after a short call of each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=LLAMA.name)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--longest", type=int, default=1024, help="lengths are uniform from a sixteenth of this")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--pages", type=int, help="of the cache; by default transformers fills the free memory")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    model = MODELS[arguments.model].build(arguments.device, "f32" if arguments.device == "cpu" else "bf16")
    model._supports_flash_attn = False  # Or transformers would put FlashAttention in the place of "sdpa", if it could.
    lengths = torch.randint(arguments.longest // 16, arguments.longest + 1, (arguments.prompts,)).tolist()
    prompts = [torch.randint(3, model.config.vocab_size, (length,)).tolist() for length in lengths]

    times: dict[str, list[float]] = {"seqkern": [], "sdpa": []}
    for name in times:
        model.set_attn_implementation(name)
        seconds_of(model, [prompts[0][:16]], 2, {"num_blocks": 4, "max_batch_tokens": 256})
    for _ in range(arguments.rounds):
        for name, samples in times.items():
            model.set_attn_implementation(name)
            samples.append(seconds_of(model, prompts, arguments.tokens, {"num_blocks": arguments.pages}))
            rate = len(prompts) * arguments.tokens / samples[-1]
            print(f"{name}: {samples[-1]:.2f} s, {rate:.0f} tokens/s", flush=True)
    ratios = [theirs / ours for ours, theirs in zip(*times.values(), strict=True)]
    print(
        f"{sum(lengths)} prompt tokens; ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
