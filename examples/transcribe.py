"""Transcribes English speech of any length with wav2vec2 on seqkern, and says when each word is spoken.

    pip install '.[speech]'
    espeak-ng -s 140 -w speech.wav "We have come to dedicate a portion of that field"
    python examples/transcribe.py speech.wav --plot alignment.png
    python examples/transcribe.py lecture.mp3 --lm 3-gram.arpa.gz --srt lecture.srt
    python examples/transcribe.py lecture.mp3 --text-file lecture.txt --json words.json

The model, about 380 MB, comes from huggingface.co.
"""

import argparse
import itertools
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import soundfile
import soxr
import torch
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from tqdm import tqdm
from transformers import AutoModelForCTC, AutoProcessor

import seqkern as sk
import seqkern.transformers

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000
BLANK, DELIMITER = 0, "|"
HOP, REACH = 320, 400  # The samples between the model's frames, and under one.
FRAME_SECONDS = HOP / RATE
WINDOW, CONTEXT = 800, 100  # The frames that the model hears at once, and those at either end that only help.
WILDCARD_COST = 1.0  # Below each frame's best class, so that it takes no frame that a letter or a blank explains.
CHARACTER_SECONDS, SPARE_SECONDS = 1.0, 2.0  # The most that a word with a wildcard should take.
# In nats for each spoken frame. The right text stays below 1.2 even in heavy noise, and another one is above 2.
MOST_MISFIT, MISFIT_FRAMES = 1.75, 250
CUE_CHARACTERS, CUE_SECONDS, CUE_PAUSE = 42, 6.0, 1.0
PLOT_FRAMES = 1500


class Word(NamedTuple):
    """A word, the seconds at which it starts and ends, and its letters' probability, if it has any."""

    text: str
    start: float
    end: float
    confidence: float | None


# Each word with its labels.
Transcript = list[tuple[str, list[int]]]


def fail(message: str) -> NoReturn:
    """End with one line."""
    sys.exit(f"transcribe.py: {message}")


def warn(message: str) -> None:
    """Keep it apart from the results."""
    print(f"transcribe.py: warning: {message}", file=sys.stderr)


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turn what goes wrong with a file into one line."""
    try:
        yield
    except OSError as error:
        fail(f"{path}: {error.strerror or error}")
    except soundfile.LibsndfileError:
        fail(f"{path} is damaged, or in no format that can be read, such as WAV, FLAC, Ogg or MP3")
    except UnicodeDecodeError as error:
        fail(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8")
    except ValueError as error:
        fail(f"{error}")


def read_audio(path: Path) -> Any:
    """Return one channel of samples at the model's rate, without ever holding the file's own."""
    samples = bytearray()
    with path.open("rb") as file, soundfile.SoundFile(file) as sound:
        resampler = soxr.ResampleStream(sound.samplerate, RATE, 1)
        is_last = False
        while not is_last:
            block = sound.read(1 << 18, "float32", always_2d=True).mean(1)
            if not np.isfinite(block).all():
                raise ValueError(f"{path} has samples that are NaN or infinite")
            is_last = len(block) == 0
            samples += resampler.resample_chunk(block, is_last).tobytes()
    if (count := len(samples) // 4) < RATE // 10:
        raise ValueError(f"{path} has {count / RATE:.3f} s of sound, expected at least 0.1")
    return np.frombuffer(samples, np.float32)


@torch.no_grad()
def listen(samples: Any, processor: Any, model: Any) -> Any:
    """Return each frame's log-probabilities, from windows that overlap."""
    frames = (len(samples) - REACH) // HOP + 1
    scores, done = np.empty((frames, model.config.vocab_size), np.float32), 0
    with tqdm(total=frames, unit="s", unit_scale=FRAME_SECONDS, leave=False, disable=frames <= WINDOW) as progress:
        while done < frames:
            first = max(0, min(done - CONTEXT, frames - WINDOW))
            end = frames if first + WINDOW >= frames else first + WINDOW - CONTEXT
            window = samples[first * HOP : (first + WINDOW - 1) * HOP + REACH]
            logits = model(**processor(audio=window, sampling_rate=RATE, return_tensors="pt")).logits[0]
            scores[done:end] = sk.log_softmax(logits[done - first : end - first])
            progress.update(end - done)
            done = end
    return scores


def recognise(scores: Any, tokens: list[str], lm: sk.NgramModel | None) -> Transcript:
    """Return what the model hears."""
    if lm:
        found = sk.ctc_beam_search(scores[:, None], blank=BLANK, beam=100, lm=lm, unknown_penalty=10)[0]
        labels = found[0].labels if found else fail("the language model allows no text that fits the sound")
    else:
        padded, counts = sk.ctc_greedy_decode(scores[:, None], blank=BLANK)
        labels = padded[0, : counts[0]].tolist()
    runs = itertools.groupby(labels, lambda label: tokens[label] == DELIMITER)
    words = [list(run) for is_gap, run in runs if not is_gap]
    return [("".join(tokens[label] for label in word), word) for word in words]


def spell(text: str, tokens: list[str]) -> Transcript:
    """Return the words as typed. One more label, a wildcard, stands for what is spoken but has no letters."""
    letters = {token: label for label, token in enumerate(tokens) if len(token) == 1 and token != DELIMITER}
    gap, wildcard = tokens.index(DELIMITER), len(tokens)
    transcript: Transcript = []
    lacking: dict[str, None] = {}
    opening = ""
    for typed in text.split():
        word = "".join(each for each in typed if unicodedata.category(each) not in ("Cc", "Cs") and each != "\ufeff")
        plain = unicodedata.normalize("NFKD", word.replace("\u2019", "'")).upper()
        labels: list[int] = []
        for character in re.sub(r"(?<!\w)'|'(?!\w)", "", plain):
            kind = unicodedata.category(character)[0]
            if character in letters:
                labels.append(letters[character])
            elif kind not in "MC":  # Accents and soft hyphens leave a word whole.
                lacking[character] = None
                label = wildcard if kind in "LNS" or character in "&%@#" else gap
                labels += [label] if labels[-1:] != [label] and (labels or label != gap) else []
        if labels:
            transcript.append((opening + word, labels[:-1] if labels[-1] == gap else labels))
            opening = ""
        elif word and transcript:
            transcript[-1] = f"{transcript[-1][0]} {word}", transcript[-1][1]
        elif word:
            opening += f"{word} "
    if not any(label not in (gap, wildcard) for _, labels in transcript for label in labels):
        fail("the transcript has no letter that the model can spell, expected English")
    if lacking:
        warn(f"the model cannot spell {' '.join(lacking)} (punctuation is skipped, and the rest matches any sound)")
    return transcript


def align(transcript: Transcript, scores: Any, tokens: list[str]) -> tuple[list[Word], Any, Any]:
    """Return the words with their times, and each frame's class and score."""
    gap, wildcard = tokens.index(DELIMITER), len(tokens)
    labels = [label for _, word in transcript for label in (gap, *word)][1:]
    scores = np.column_stack([scores, scores.max(1) - WILDCARD_COST])
    # The model may or may not mark the ends of the speech and long pauses with more delimiters.
    scores[:, BLANK] = np.maximum(scores[:, BLANK], scores[:, gap])
    paths, totals, shares = sk.ctc_align(
        scores[:, None], [labels], blank=BLANK, normalize=False, return_frame_scores=True
    )
    if totals[0] == -np.inf:
        fail(f"the transcript's {len(labels)} characters do not fit in {len(scores) * FRAME_SECONDS:.1f} s of sound")
    path, path_scores = paths[0], shares[0]
    spoken = np.flatnonzero(path != BLANK)
    label_indices = np.cumsum(np.diff(path, prepend=BLANK)[spoken] != 0) - 1
    words, first = [], 0
    for text, word in transcript:
        frames = spoken[slice(*np.searchsorted(label_indices, [first, first + len(word)]))]
        of_letters = path_scores[frames[~np.isin(path[frames], (gap, wildcard))]]
        confidence = round(float(np.exp(of_letters.mean())), 3) if len(of_letters) else None
        start, end = (round(int(frame) * FRAME_SECONDS, 2) for frame in (frames[0], frames[-1] + 1))
        words.append(Word(text, start, end, confidence))
        first += len(word) + 1
    return words, path, path_scores


def misfits(scores: Any, path: Any, path_scores: Any) -> list[tuple[float, float]]:
    """Return the stretches, in seconds, where the path is far less likely than what the model hears."""
    edges = np.linspace(0, len(path), max(len(path) // MISFIT_FRAMES, 1) + 1).astype(int)
    shortfalls = np.add.reduceat(scores.max(1) - path_scores, edges[:-1])
    spoken = np.add.reduceat((path != BLANK) | (scores.argmax(1) != BLANK), edges[:-1])
    changes = np.diff(shortfalls > MOST_MISFIT * np.maximum(spoken, 5), prepend=False, append=False)
    return [(start, end) for start, end in edges[changes].reshape(-1, 2) * FRAME_SECONDS]


def overlong(transcript: Transcript, words: list[Word], tokens: list[str]) -> list[Word]:
    """Return the words whose wildcard, which fits any sound, has taken more than their characters can stand for."""
    return [
        word
        for (text, labels), word in zip(transcript, words, strict=True)
        if len(tokens) in labels and word.end - word.start > CHARACTER_SECONDS * len(text) + SPARE_SECONDS
    ]


def subtitles(words: list[Word]) -> str:
    """Return SRT, with a line to a cue."""

    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"

    cues: list[Word] = []
    for word in words:
        if cues and not cues[-1].text.endswith((".", "?", "!")) and word.start - cues[-1].end < CUE_PAUSE:
            joined = cues[-1]._replace(text=f"{cues[-1].text} {word.text}", end=word.end)
            if len(joined.text) <= CUE_CHARACTERS and joined.end - joined.start <= CUE_SECONDS:
                cues[-1] = joined
                continue
        cues.append(word)
    # SRT has no escapes. An invisible word joiner keeps players from taking text for tags, entities or times.
    markup = re.compile(r"[<{\\]|&(?=#?\w+;)|--(?=>)")
    texts = [markup.sub("\\g<0>\u2060", cue.text) for cue in cues]
    return "".join(
        f"{number}\n{clock(cue.start)} --> {clock(cue.end)}\n{text}\n\n"
        for number, (cue, text) in enumerate(zip(cues, texts, strict=True), 1)
    )


def plot(file: Path, samples: Any, scores: Any, path: Any, words: list[Word], tokens: list[str]) -> None:
    """Draw the words over the waveform, and the path over each frame's probabilities."""
    samples, scores, path = samples[: PLOT_FRAMES * HOP], scores[:PLOT_FRAMES], path[:PLOT_FRAMES]
    seconds = len(path) * FRAME_SECONDS
    figure = Figure((4 + 2 * seconds, 7), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(1, 3))
    above.plot(np.arange(len(samples)) / RATE, samples, color="gray", linewidth=0.4)
    for text, start, end, _ in itertools.takewhile(lambda word: word.end <= seconds, words):
        above.axvspan(start, end, alpha=0.25)
        place = {"x": (start + end) / 2, "y": 1.03, "transform": above.get_xaxis_transform()}
        above.text(s=text, ha="center", size=8, parse_math=False, **place)
    below.imshow(np.exp(scores).T, "Greys", aspect="auto", origin="lower", extent=(0, seconds, -0.5, len(tokens) - 0.5))
    below.plot((np.arange(len(path)) + 0.5) * FRAME_SECONDS, path, "r.", markersize=3, label="alignment")
    below.set_yticks(range(len(tokens) + 1), [*tokens, "any"], size=7)
    below.set_xlabel("seconds")
    below.legend()
    figure.savefig(file)


def parse_arguments() -> argparse.Namespace:
    """Also refuse now a result that could not be written after the work."""
    parser = argparse.ArgumentParser(description="Transcribe English speech, with the times of its words.")
    parser.add_argument("audio", type=Path, help="a WAV, FLAC, Ogg or MP3 file")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", help="align this transcript in place of the model's own")
    source.add_argument("--text-file", type=Path, metavar="FILE", help="the same, from a file in UTF-8")
    source.add_argument("--lm", type=Path, metavar="FILE", help="search with this ARPA model, plain or gzipped")
    parser.add_argument("--lowercase-lm", action="store_true", help="its words are not in capitals")
    parser.add_argument("--srt", type=Path, metavar="FILE", help="write subtitles")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the words with times and confidences")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the alignment of the first 30 seconds")
    arguments = parser.parse_args()
    for path in filter(None, (arguments.srt, arguments.json, arguments.plot)):
        with reporting(path):
            if not path.parent.is_dir():
                fail(f"{path}: there is no folder {path.parent}")
            if path.is_dir():
                fail(f"{path} is a folder, expected a file")
            if not os.access(place := path if path.exists() else path.parent, os.W_OK):
                fail(f"{path}: {place.absolute()} is read-only")
    formats = FigureCanvasBase.get_supported_filetypes()
    if arguments.plot and arguments.plot.suffix and arguments.plot.suffix[1:].lower() not in formats:
        fail(f"{arguments.plot} names no format of picture, expected one of {', '.join(formats)}")
    return arguments


def main() -> None:
    """Print the transcript, and then each word with its start, end and confidence."""
    arguments = parse_arguments()
    text, lm = arguments.text, None
    if arguments.text_file:
        with reporting(arguments.text_file):
            text = arguments.text_file.read_text("utf-8-sig")
    with reporting(arguments.audio):
        samples = read_audio(arguments.audio)
    processor = AutoProcessor.from_pretrained(MODEL)
    tokens = processor.tokenizer.convert_ids_to_tokens(range(processor.tokenizer.vocab_size))
    if arguments.lm:
        with reporting(arguments.lm):
            lm = sk.NgramModel(arguments.lm, [token.lower() for token in tokens] if arguments.lowercase_lm else tokens)
    typed = None if text is None else spell(text, tokens)

    scores = listen(samples, processor, seqkern.transformers.patch(AutoModelForCTC.from_pretrained(MODEL)))
    words, path, path_scores = align(typed or recognise(scores, tokens, lm), scores, tokens)
    for start, end in misfits(scores, path, path_scores) if typed else []:
        warn(f"the transcript does not fit the sound from {start:.1f} to {end:.1f} s")
    for word in overlong(typed, words, tokens) if typed else []:
        warn(f"the transcript may lack words from {word.start:.1f} to {word.end:.1f} s, where it has only {word.text}")

    heard = " ".join(word.text for word in words)
    print(heard)
    for word in words:
        confidence = "" if word.confidence is None else f"{word.confidence:.2f}"
        print(f"{word.start:7.2f} {word.end:7.2f}  {confidence:4}  {word.text}")
    if arguments.srt:
        with reporting(arguments.srt):
            arguments.srt.write_text(subtitles(words), "utf-8")
    if arguments.json:
        with reporting(arguments.json):
            result = {"text": heard, "words": [word._asdict() for word in words]}
            arguments.json.write_text(json.dumps(result, ensure_ascii=False, indent=1) + "\n", "utf-8")
    if arguments.plot:
        with reporting(arguments.plot):
            plot(arguments.plot, samples, scores, path, words, tokens)


if __name__ == "__main__":
    main()
