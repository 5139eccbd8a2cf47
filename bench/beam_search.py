"""Races ctc_beam_search against pyctcdecode and flashlight, and NgramModel against KenLM, on one thread.

    pip install --no-deps pyctcdecode pygtrie flashlight-text kenlm
    python bench/beam_search.py [--only search|load] [--folder DIR]

It makes up two 3-gram models, of 1 and 10 million n-grams, and keeps them in the folder (0.4 GB). Times are the
process's CPU time.
"""

import argparse
import itertools
import multiprocessing
import re
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kenlm
import numpy as np
import pyctcdecode
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

import seqkern as sk

FRAMES, BEAM = 1000, 100
LM_WEIGHT, WORD_BONUS = 0.5, 1.0
LETTERS = "etaoinshrdlcumwfgypbvkjxqz"
Decode = Callable[[], list[str]]


def zipf(rng: np.random.Generator, choices: int, count: int) -> Any:
    """Draw numbers below `choices` as often as a language has its words."""
    return np.exp(rng.uniform(0, np.log(choices + 1), count)).astype(np.int64) - 1


class Language:
    """Made-up words, a text of them, and the file of its 3-gram model."""

    def __init__(self, folder: Path, words: int, length: int) -> None:
        rng = np.random.default_rng(0)
        letters = "".join(np.array(list(LETTERS))[zipf(rng, len(LETTERS), 40 * words)])
        sizes = 2 + np.log2(np.arange(3 * words) + 2) * rng.uniform(0.1, 0.6, 3 * words)
        ends = np.cumsum(sizes.astype(int))
        self.words = list(dict.fromkeys(letters[a:b] for a, b in itertools.pairwise(ends)))[:words]
        self.text = zipf(rng, words, length)
        self.path = folder / f"{words}-words-{length}.arpa"
        if not self.path.exists():
            self._write_model(self.path.with_suffix(".part"))
            self.path.with_suffix(".part").rename(self.path)

    def _write_model(self, path: Path) -> None:
        """Give half of each context's probability to the words that follow it in the text."""
        size, words = len(self.words), np.array(self.words, object)
        pairs = self.text[:-1] * size + self.text[1:]
        tables = [(np.arange(size), 1 + np.bincount(self.text, minlength=size))]
        tables += [np.unique(keys, return_counts=True) for keys in (pairs, pairs[:-1] * size + self.text[2:])]
        with path.open("w") as file:
            file.write(f"\\data\\\nngram 1={size + 3}\nngram 2={len(tables[1][0])}\nngram 3={len(tables[2][0])}\n")
            for order, (keys, counts) in enumerate(tables, 1):
                file.write(f"\n\\{order}-grams:\n" + "-7\t<unk>\n-99\t<s>\n-1.3\t</s>\n" * (order == 1))
                _, contexts = np.unique(keys // size, return_inverse=True)
                logs = np.log10(counts / np.bincount(contexts, counts)[contexts] / 2)
                columns = (words[keys // size**place % size] for place in reversed(range(order)))
                line = "%.7f\t" + " ".join(["%s"] * order) + "\t-0.3010300" * (order < 3) + "\n"
                file.writelines(line % entry for entry in zip(logs.tolist(), *columns, strict=True))
            file.write("\n\\end\\\n")


class Utterance:
    """Logits as a trained model gives them: a peak for each label among blanks, in noise that wins at times."""

    def __init__(self, language: Language, classes: int) -> None:
        if classes == 32:
            self.tokens = ["", "|", *string.ascii_lowercase, *"'-.,"]
        else:
            pairs = map("".join, itertools.product(LETTERS, repeat=2))
            pieces = [mark + piece for piece in (*LETTERS, *pairs) for mark in ("▁", "")]
            self.tokens = ["", *pieces[: classes - 1]]
        self.classes = {token: label for label, token in enumerate(self.tokens)}
        self.words = [language.words[word] for word in language.text[:55]]
        labels = [label for word in self.words for label in self.spell(word)]
        rng = np.random.default_rng(1)
        path = np.zeros(FRAMES, int)
        path[2 * np.sort(rng.choice(FRAMES // 2, len(labels), replace=False))] = labels
        logits = 2 * rng.standard_normal((FRAMES, classes), np.float32)
        logits[np.arange(FRAMES), path] += np.log(classes) + np.where(path == 0, 8, 5)
        self.scores = sk.log_softmax(logits)

    def spell(self, word: str) -> list[int]:
        """Return the labels of a word: its letters and a delimiter, or the longest pieces."""
        rest, labels = word + "|" if "|" in self.classes else "▁" + word, []
        while rest:
            piece = next(rest[:size] for size in (3, 2, 1) if rest[:size] in self.classes)
            labels.append(self.classes[piece])
            rest = rest[len(piece) :]
        return labels

    def read(self, labels: list[int]) -> list[str]:
        """Return the words that labels spell."""
        return re.sub("[|▁]", " ", "".join(self.tokens[label] for label in labels)).split()


def our_decoder(utterance: Utterance, language: Language | None, **pruning: Any) -> Decode:
    """Take the default weights."""
    lm = sk.NgramModel(language.path, utterance.tokens) if language else None
    logits = utterance.scores[:, None]
    return lambda: utterance.read(sk.ctc_beam_search(logits, blank=0, beam=BEAM, lm=lm, **pruning)[0][0].labels)


def pyctcdecode_decoder(utterance: Utterance, language: Language | None) -> Decode:
    """Take its default pruning: classes of a log-probability below -5, and texts 10 below the best."""
    tokens = [token.replace("|", " ") for token in utterance.tokens]
    model = (str(language.path), language.words, LM_WEIGHT, WORD_BONUS) if language else ()
    decoder = pyctcdecode.build_ctcdecoder(tokens, *model)
    return lambda: decoder.decode(utterance.scores, beam_width=BEAM).split()


def flashlight_decoder(utterance: Utterance, language: Language | None, classes: int, margin: float) -> Decode:
    """Build it as torchaudio does, whose defaults are slower: all classes, and a margin of 50."""
    shared = {"beam_size": BEAM, "beam_size_token": classes, "beam_threshold": margin, "sil_score": 0, "log_add": False}
    shared |= {"lm_weight": LM_WEIGHT * np.log(10), "criterion_type": flashlight.CriterionType.CTC}
    silence = utterance.classes.get("|", 0)
    if language:
        lm = KenLM(str(language.path), Dictionary([*language.words, "<unk>"]))
        trie, start = flashlight.Trie(len(utterance.tokens), silence), lm.start(False)
        for index, word in enumerate(language.words):
            trie.insert(utterance.spell(word), index, lm.score(start, index)[1])
        trie.smear(flashlight.SmearingMode.MAX)
        options = flashlight.LexiconDecoderOptions(**shared, word_score=WORD_BONUS, unk_score=-np.inf)
        decoder = flashlight.LexiconDecoder(options, trie, lm, silence, 0, len(language.words), [], False)
    else:
        options = flashlight.LexiconFreeDecoderOptions(**shared)
        decoder = flashlight.LexiconFreeDecoder(options, flashlight.ZeroLM(), silence, 0, [])

    def decode() -> list[str]:
        found = decoder.decode(utterance.scores.ctypes.data, *utterance.scores.shape)
        path = max(found, key=lambda hypothesis: hypothesis.score).tokens
        return utterance.read([label for label, _ in itertools.groupby(path)])

    return decode


def word_errors(found: list[str], right: list[str]) -> int:
    """Count the words to replace, add and remove."""
    row = list(range(len(right) + 1))
    for count, word in enumerate(found, 1):
        above, row = row, [count]
        for place, expected in enumerate(right):
            row.append(min(above[place] + (word != expected), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def seconds_of(work: Callable[[], object]) -> float:
    """Return the CPU time of one call."""
    start = time.process_time()
    work()
    return time.process_time() - start


def ratio(theirs: Any, ours: Any) -> str:
    """Give the median of the paired ratios, and their quartiles."""
    return "{1:.1f} ({0:.1f} to {2:.1f})".format(*np.percentile(theirs / ours, [25, 50, 75]))


def race_peer(folder: Path, repeats: int, classes: int, has_model: bool, peer: str) -> dict[str, tuple[Any, ...]]:
    """Return, for each way to prune, our times and the peer's in turns, and the wrong words of both."""
    language = Language(folder, 20_000, 720_000)
    utterance, model = Utterance(language, classes), language if has_model else None
    if peer == "pyctcdecode":
        tight = wide = pyctcdecode_decoder(utterance, model)
    else:
        tight, wide = (flashlight_decoder(utterance, model, *pruning) for pruning in ((8, 10), (16, 25)))
    pairs = {
        "alike": (our_decoder(utterance, model, prune=5, margin=10), tight),
        "our default": (our_decoder(utterance, model), wide),
    }
    if model:
        pairs["no margin"] = (our_decoder(utterance, model, margin=np.inf), wide)
    results = {}
    for pruning, pair in pairs.items():
        errors = [word_errors(decode(), utterance.words) for decode in pair]
        results[pruning] = (*np.array([list(map(seconds_of, pair)) for _ in range(repeats)]).T, *errors)
    return results


def race_searches(folder: Path, repeats: int) -> None:
    """Race each peer in a new process: pyctcdecode takes half as long again on a heap that flashlight has used."""
    print("| Classes | Model | Pruning | Time | pyctcdecode | flashlight | Wrong words: ours and theirs |")
    print("| --- " * 7 + "|")
    for classes, has_model in itertools.product((32, 1024), (False, True)):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            first, second = (
                pool.apply(race_peer, (folder, repeats, classes, has_model, peer))
                for peer in ("pyctcdecode", "flashlight")
            )
        for pruning, (ours, theirs, *errors) in first.items():
            ours_again, flashlights, _, flashlight_errors = second[pruning]
            cells = [classes, "3-gram" if has_model else "none", pruning, f"{1e3 * np.median(ours):.2f} ms"]
            cells += [ratio(theirs, ours), ratio(flashlights, ours_again)]
            print("|", " | ".join(map(str, cells)), "|", ", ".join(map(str, [*errors, flashlight_errors])), "|")


def load(library: str, path: Path) -> tuple[float, float]:
    """Return the seconds and the peak MiB that a new process takes to load a model."""

    def mebibytes(name: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1024

    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    before, start = mebibytes("VmRSS"), time.process_time()
    model = kenlm.Model(str(path), config) if library == "kenlm" else sk.NgramModel(path, [*LETTERS, "|"])
    assert model.order == 3
    return time.process_time() - start, mebibytes("VmHWM") - before


def race_loading(folder: Path, repeats: int) -> None:
    """Print the row of the large model."""
    path = Language(folder, 200_000, 6_300_000).path
    with path.open() as file:
        ngrams = sum(map(int, re.findall(r"=(\d+)", file.read(100))))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = [[pool.apply(load, (library, path)) for library in ("seqkern", "kenlm")] for _ in range(repeats)]
    (our_seconds, their_seconds), (our_memory, their_memory) = np.array(runs).T
    print("| N-grams | File | Time | KenLM | Ratio | Peak MiB | KenLM | Ratio |\n" + "| --- " * 8 + "|")
    cells = [f"{ngrams:,}", f"{path.stat().st_size / 1e6:.0f} MB"]
    cells += [f"{np.median(our_seconds):.2f} s", f"{np.median(their_seconds):.2f} s", ratio(their_seconds, our_seconds)]
    cells += [f"{our_memory.max():.0f}", f"{their_memory.max():.0f}", f"{their_memory.max() / our_memory.max():.2f}"]
    print("|", " | ".join(cells), "|")


def main() -> None:
    """Print the tables in Markdown."""
    races = {"search": race_searches, "load": race_loading}
    parser = argparse.ArgumentParser(description="Race the beam search and the ARPA reader against their peers.")
    parser.add_argument("--only", choices=races)
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where to keep the models")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in [arguments.only] if arguments.only else races:
        races[name](arguments.folder, arguments.repeats)


if __name__ == "__main__":
    main()
