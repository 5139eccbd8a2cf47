"""Transcribes English speech with wav2vec2 on seqkern's attention, and says when each word is spoken.

    pip install '.[speech]'
    espeak-ng -s 140 -w speech.wav "We have come to dedicate a portion of that field"
    python examples/transcribe.py speech.wav --plot alignment.png

The model, about 380 MB, comes from huggingface.co. With --text it finds the times of a known transcript.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCTC, AutoProcessor

import seqkern as sk
import seqkern.transformers

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000


class Word(NamedTuple):
    """A word, and the seconds at which it starts and ends."""

    text: str
    start: float
    end: float


def read_audio(path: Path) -> Any:
    """Return one channel of samples at the model's rate."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), rate, RATE)


def words_along(path: list[int], tokenizer: Any, frame_seconds: float) -> list[Word]:
    """Return the words that a path emits, each from the first frame of its letters to the last."""
    words = []
    gap, blank = tokenizer.word_delimiter_token_id, tokenizer.pad_token_id
    for is_gap, frames in itertools.groupby(range(len(path)), lambda frame: path[frame] == gap):
        spoken = [frame for frame in frames if path[frame] != blank]
        if spoken and not is_gap:
            first, end = spoken[0], spoken[-1] + 1
            letters = [label for label, _ in itertools.groupby(path[first:end]) if label != blank]
            text = "".join(tokenizer.convert_ids_to_tokens(letters))
            words.append(Word(text, first * frame_seconds, end * frame_seconds))
    return words


def plot(file: Path, samples: Any, probabilities: Any, path: Any, words: list[Word], tokenizer: Any) -> None:
    """Draw the words over the waveform, and the path over each frame's probabilities."""
    seconds, (frames, classes) = len(samples) / RATE, probabilities.shape
    figure = Figure((min(4 + 2 * seconds, 60), 7), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(1, 3))
    above.plot(np.arange(len(samples)) / RATE, samples, color="gray", linewidth=0.4)
    for text, start, end in words:
        above.axvspan(start, end, alpha=0.25)
        above.text((start + end) / 2, 1.03, text, ha="center", size=8, transform=above.get_xaxis_transform())
    below.imshow(probabilities.T, "Greys", aspect="auto", origin="lower", extent=(0, seconds, -0.5, classes - 0.5))
    below.plot((np.arange(frames) + 0.5) * seconds / frames, path, "r.", markersize=3, label="alignment")
    below.set_yticks(range(classes), tokenizer.convert_ids_to_tokens(range(classes)), size=7)
    below.set_xlabel("seconds")
    below.legend()
    figure.savefig(file)


@torch.no_grad()
def main() -> None:
    """Print the transcript, and then each word with its start and end."""
    parser = argparse.ArgumentParser(description="Transcribe English speech, with the times of its words.")
    parser.add_argument("audio", type=Path, help="a WAV file")
    parser.add_argument("--text", help="align this transcript in place of the model's own")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the alignment")
    arguments = parser.parse_args()
    try:
        samples = read_audio(arguments.audio)
    except soundfile.LibsndfileError as error:
        parser.error(str(error))
    if len(samples) < RATE // 10:
        parser.error(f"{arguments.audio} has {len(samples) / RATE:.3f} s of sound, expected at least 0.1")

    processor = AutoProcessor.from_pretrained(MODEL)
    tokenizer, blank = processor.tokenizer, processor.tokenizer.pad_token_id
    model = seqkern.transformers.patch(AutoModelForCTC.from_pretrained(MODEL))
    logits = model(**processor(audio=samples, sampling_rate=RATE, return_tensors="pt")).logits.transpose(0, 1)
    if arguments.text:
        labels = tokenizer(arguments.text.upper(), return_tensors="pt").input_ids
    else:
        labels, _ = sk.ctc_greedy_decode(logits, blank=blank)
    paths, scores = sk.ctc_align(logits, labels, blank=blank)
    if scores[0] == -torch.inf:
        parser.error(f"--text does not fit in the {len(logits)} frames of {arguments.audio}")

    words = words_along(paths[0].tolist(), tokenizer, model.config.inputs_to_logits_ratio / RATE)
    print(*(word.text for word in words))
    for text, start, end in words:
        print(f"{start:7.2f} {end:7.2f}  {text}")
    if arguments.plot:
        plot(arguments.plot, samples, logits[:, 0].softmax(1).numpy(), paths[0].numpy(), words, tokenizer)


if __name__ == "__main__":
    main()
