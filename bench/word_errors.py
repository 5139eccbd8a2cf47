"""Prints wav2vec2's word error rate on noisy speech: greedily, by beam search, and by pyctcdecode.

    python bench/word_errors.py model.arpa sentences.txt

espeak-ng speaks the sentences, one on each line. They and the model are in capitals, and the model must not have been
made from them. It needs the peers of beam_search.py, and keeps the logits beside the sentences.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyctcdecode
import soundfile
import soxr
import torch
from beam_search import BEAM, LM_WEIGHT, WORD_BONUS, word_errors
from transformers import AutoModelForCTC, AutoProcessor

import seqkern as sk

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000
SIGNAL_TO_NOISE = 15  # In decibels.
# What pyctcdecode's default `unk_score_offset` comes to.
UNKNOWN_PENALTY = 10 * np.log(10) * LM_WEIGHT


@torch.no_grad()
def hear(sentences: list[str], processor: Any) -> list[Any]:
    """Return the logits of each sentence, spoken in white noise."""
    model, rng, heard = AutoModelForCTC.from_pretrained(MODEL), np.random.default_rng(0), []
    for sentence in sentences:
        with tempfile.NamedTemporaryFile() as file:
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", file.name, sentence.lower()], check=True)
            samples = soxr.resample(*soundfile.read(file.name), RATE)
        samples += rng.normal(0, samples.std() * 10 ** (-SIGNAL_TO_NOISE / 20), len(samples))
        heard.append(model(**processor(audio=samples, sampling_rate=RATE, return_tensors="pt")).logits[0].numpy())
    return heard


def main() -> None:
    """Print a row for each decoder, on the sentences one by one and joined into one recording."""
    parser = argparse.ArgumentParser(description="Measure what a language model does to the word error rate.")
    parser.add_argument("model", type=Path)
    parser.add_argument("sentences", type=Path)
    arguments = parser.parse_args()
    sentences = arguments.sentences.read_text("utf-8").splitlines()
    processor, cache = AutoProcessor.from_pretrained(MODEL), arguments.sentences.with_suffix(".npz")
    if not cache.exists():
        np.savez(cache, *hear(sentences, processor))
    heard = list(np.load(cache).values())
    tokens = processor.tokenizer.convert_ids_to_tokens(range(heard[0].shape[1]))
    lm = sk.NgramModel(arguments.model, tokens)

    def spelled(labels: Any) -> str:
        return "".join(tokens[label] for label in labels if label > 0).replace("|", " ")

    def search(logits: Any, **options: Any) -> str:
        return spelled(sk.ctc_beam_search(logits[:, None], blank=0, beam=BEAM, **options)[0][0].labels)

    def peer(**options: float) -> Callable[[Any], str]:
        built = pyctcdecode.build_ctcdecoder(tokens, str(arguments.model), alpha=LM_WEIGHT, beta=WORD_BONUS, **options)
        return partial(built.decode, beam_width=BEAM)

    decoders: dict[str, Callable[[Any], str]] = {
        "Greedy": lambda logits: spelled(sk.ctc_greedy_decode(logits[:, None], blank=0)[0][0]),
        "Beam search without the model": search,
        "With the model": partial(search, lm=lm),
        "With the model, `margin=math.inf`": partial(search, lm=lm, margin=np.inf),
        "pyctcdecode, `unk_score_offset=0`": peer(unk_score_offset=0.0),
        f"With the model, `unknown_penalty={UNKNOWN_PENALTY:.1f}`": partial(
            search, lm=lm, unknown_penalty=UNKNOWN_PENALTY
        ),
        "pyctcdecode, whose default is that penalty": peer(),
    }
    words = " ".join(sentences).split()
    print(f"{len(sentences)} sentences, {len(words)} words, {sum(map(len, heard))} frames\n")
    print("| Decoder | Wrong words | Time | Wrong words, joined |\n| --- | --- | --- | --- |")
    for name, decode in decoders.items():
        start = time.process_time()
        texts = list(map(decode, heard))
        seconds = time.process_time() - start
        errors = sum(word_errors(text.split(), right.split()) for text, right in zip(texts, sentences, strict=True))
        joined = word_errors(decode(np.concatenate(heard)).split(), words)
        print(f"| {name} | {errors / len(words):.1%} | {1e3 * seconds:.0f} ms | {joined / len(words):.1%} |")


if __name__ == "__main__":
    main()
