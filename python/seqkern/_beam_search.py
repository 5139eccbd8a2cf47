"""CTC beam search, with an n-gram model and hotwords. docs/beam-search.md defines what is computed."""

import gzip
import io
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from seqkern import _native
from seqkern._libraries import is_tensor
from seqkern._types import Array, Integers, Options

_Hotwords: TypeAlias = Mapping[tuple[int, ...], float]
_GZIP_SIGNATURE = b"\x1f\x8b"


class CtcHypothesis(NamedTuple):
    """A text that the search found.

    Attributes:
        labels: Its classes.
        frames: Where each label starts, on the likeliest path that was kept.
        score: The log of the summed probability of the paths kept, plus what `lm` and `hotwords` add.
    """

    labels: list[int]
    frames: list[int]
    score: float


class NgramModel:
    """A word-level language model. It never changes, so threads and streams may share one."""

    def __init__(self, path: str | os.PathLike[str], tokens: Sequence[str], *, word_delimiter: str = "|") -> None:
        """Read a model.

        Args:
            path: An ARPA file in UTF-8, plain or gzipped.
            tokens: Each class's text, the blank's included, in the model's letter case.
            word_delimiter: The token that ends a word. So does the start of a token that starts with "▁".
        """
        name = os.fsdecode(path)
        # A tokenizer's vocabulary is a dict, whose order need not be that of the classes.
        if isinstance(tokens, Mapping | set) or not isinstance(tokens, Iterable):
            raise TypeError(f"NgramModel: tokens is of type {type(tokens).__name__}, expected a list of strings")
        with open(path, "rb") as file:
            text = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_SIGNATURE) else file
            self._model = _native.read_ngram_model(lambda size: _read(text, size), name, [*tokens], word_delimiter)
        if warning := self._model.warning():
            warnings.warn(f"NgramModel: {warning.decode(errors='replace')}", stacklevel=2)

    @property
    def order(self) -> int:
        """How many words its longest n-grams have."""
        return self._model.order()

    def log_probabilities(self, words: Sequence[str]) -> list[float]:
        """Return the natural-log probability of each word of a sentence, and then that of its end."""
        if isinstance(words, str):
            raise TypeError("NgramModel: words is of type str, expected a list of strings")
        return self._model.log_probabilities([*words])


def ctc_beam_search(
    logits: Array,
    input_lengths: Integers | None = None,
    *,
    blank: int = -1,
    beam: int = 32,
    best: int = 1,
    prune: float | None = 10.0,
    normalize: bool = True,
    lm: NgramModel | None = None,
    lm_weight: float = 0.5,
    word_bonus: float = 1.0,
    hotwords: _Hotwords | None = None,
    unknown_penalty: float = 0.0,
    margin: float | None = None,
) -> list[list[CtcHypothesis]]:
    """Find each item's likeliest texts by prefix beam search, on the CPU's threads.

    Args:
        logits: (T, B, C), in float64, float32, float16 or bfloat16, on any device.
        input_lengths: (B). The frames of each item. The default is T.
        blank: The blank's class, counted from the end when negative.
        beam: The most texts that are kept after each frame.
        best: The most hypotheses that an item gives.
        prune: Classes more than this below a frame's best are left out. None leaves out none.
        normalize: Whether to take each frame's log-softmax, or its scores as they are.
        lm: Adds `lm_weight` times the natural-log probability of each word and of the sentence's end.
        lm_weight: 0 or more.
        word_bonus: With `lm`, added for each word.
        hotwords: Maps a tuple of labels to a bonus, which is added wherever they occur.
        unknown_penalty: Subtracted for each word that `lm` does not have. Infinity allows only its words.
        margin: Texts more than this below the `best` likeliest leave the beam. Infinity keeps them. None means 7 or
            more with `lm`, by its weights, and infinity without `lm` or without `prune`.

    Returns:
        For each item a list of different hypotheses, likeliest first.
    """
    search = (blank, beam, best, prune, margin, bool(normalize))
    options = search + _text_options("ctc_beam_search", lm, lm_weight, word_bonus, unknown_penalty, hotwords)
    return _named(_native.ctc_beam_search(_on_host(logits), _on_host(input_lengths), options))


class CtcBeamStream:
    """`ctc_beam_search` over frames that arrive in chunks, with the same options and the same results."""

    def __init__(
        self,
        *,
        blank: int = -1,
        beam: int = 32,
        best: int = 1,
        prune: float | None = 10.0,
        normalize: bool = True,
        lm: NgramModel | None = None,
        lm_weight: float = 0.5,
        word_bonus: float = 1.0,
        hotwords: _Hotwords | None = None,
        unknown_penalty: float = 0.0,
        margin: float | None = None,
    ) -> None:
        search = (blank, beam, best, prune, margin, bool(normalize))
        options = search + _text_options("CtcBeamStream", lm, lm_weight, word_bonus, unknown_penalty, hotwords)
        self._stream = _native.CtcBeamStream(options)

    def feed(self, logits: Array, input_lengths: Integers | None = None) -> None:
        """Take each item's next frames: (T, B, C) with the B and C of the first chunk, and how many of them count."""
        self._stream.feed(_on_host(logits), _on_host(input_lengths))

    def hypotheses(self) -> list[list[CtcHypothesis]]:
        """Return what `ctc_beam_search` gives for all frames so far. More may follow."""
        return _named(self._stream.hypotheses())


def _read(file: io.BufferedIOBase, size: int) -> bytes:
    try:
        return file.read1(size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"the gzip data is damaged or cut short ({error})") from None


def _text_options(operator: str, lm: Any, weight: float, bonus: float, penalty: float, hotwords: Any) -> Options:
    if not isinstance(lm, NgramModel | None):
        raise TypeError(f"{operator}: lm is of type {type(lm).__name__}, expected a seqkern.NgramModel or None")
    if not isinstance(hotwords, Mapping | None):
        raise TypeError(f"{operator}: hotwords is of type {type(hotwords).__name__}, expected a dict or None")
    return lm and lm._model, weight, bonus, penalty, list(hotwords.items()) if hotwords else []


def _on_host(array: Any) -> Any:
    """Let PyTorch make the copy of its own tensors, as DLPack takes none that needs a gradient."""
    return array.detach().cpu().resolve_neg() if is_tensor(array) else array


def _named(items: list[list[Any]]) -> list[list[CtcHypothesis]]:
    return [[CtcHypothesis(*found) for found in item] for item in items]
