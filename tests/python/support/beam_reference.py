"""Beam search for one item in float64: all paths, the textbook search, and back-off models held in a dict."""

import functools
import itertools
import math
from collections import defaultdict

import numpy as np

from support.ctc_reference import emitted


def all_texts(scores, blank):
    """Maps each text of any probability to the log of its paths' sum, and where its best path starts the labels."""
    paths = defaultdict(list)
    for path in itertools.product(range(scores.shape[1]), repeat=len(scores)):
        if (score := sum(scores[frame, label] for frame, label in enumerate(path))) > -np.inf:
            paths[tuple(emitted(path, blank))].append((score, path))
    return {
        text: (np.logaddexp.reduce([score for score, _ in found]), starts(max(found)[1], blank))
        for text, found in paths.items()
    }


def starts(path, blank):
    return [frame for frame, label in enumerate(path) if label != blank and (frame == 0 or label != path[frame - 1])]


def textbook_search(scores, blank, beam, prune=np.inf, text_scores=None, margin=np.inf, best=1):
    """Maps each text that is left in the end to the log of the sum of its paths that were kept."""
    estimate, final = (text_scores.estimate, text_scores.final) if text_scores else (lambda *_: 0, lambda _: 0)

    def step(kept, row, prune, margin):
        found = defaultdict(lambda: [-np.inf, -np.inf])
        for (text, (in_blank, in_label)), label in itertools.product(kept.items(), range(len(row))):
            if row[label] < row.max() - prune:
                continue
            if label == blank:
                moves = [(text, 0, np.logaddexp(in_blank, in_label))]
            elif text[-1:] == (label,):
                moves = [(text, 1, in_label), ((*text, label), 1, in_blank)]
            else:
                moves = [((*text, label), 1, np.logaddexp(in_blank, in_label))]
            for target, ending, score in moves:
                found[target][ending] = np.logaddexp(found[target][ending], score + row[label])
        ranks = {text: np.logaddexp(*sums) + estimate(text, text in kept) for text, sums in found.items()}
        if np.delete(row, blank).max(initial=-np.inf) < row[blank] - prune:
            margin = np.inf  # A frame that is surely blank drops nothing.
        last_result = sorted(ranks.values())[-best] if len(ranks) >= best else -np.inf
        least = max(np.finfo(float).min, last_result - margin)
        return {text: found[text] for text in sorted(ranks, key=ranks.get)[-beam:] if ranks[text] >= least}

    kept, results = {(): (0.0, -np.inf)}, {(): 0.0}  # The first has those that end in a blank, and in a label.
    for row in scores:
        kept = step(kept, row, prune, margin) or step(kept, row, np.inf, np.inf)
        likeliest = max(results, key=lambda text: results[text] + final(text))
        can_end = {text: np.logaddexp(*sums) for text, sums in kept.items() if final(text) > -np.inf}
        results = can_end or {likeliest: results[likeliest] + row[blank]}
    return results


def words_of(text, tokens):
    """The last one is empty unless a word is under way."""
    return "".join(tokens[label] for label in text).replace("▁", "|").split("|")


def occurrences(phrase, text):
    return sum(text[start : start + len(phrase)] == phrase for start in range(len(text)))


class BackoffModel:
    """`entries` maps a tuple of words to its probability and back-off, as logarithms to base 10."""

    def __init__(self, entries):
        self.entries = entries
        self.order = max(map(len, entries))
        self.words = [ngram[0] for ngram in entries if len(ngram) == 1 and not ngram[0].startswith("<")]

    @classmethod
    def random(cls, rng, words, order, per_order=40, *, closed=True):
        """A closed model has the shorter n-grams of each of its own, as KenLM requires."""
        ngrams = {(word,) for word in ("<unk>", "<s>", "</s>", *words)}
        for size, _ in itertools.product(range(2, order + 1), range(per_order)):
            first, last = (str(rng.choice([mark, *words])) for mark in ("<s>", "</s>"))
            ngram = (first, *map(str, rng.choice(["<unk>", *words], size - 2)), last)
            ngrams |= {ngram[a:b] for a, b in itertools.combinations(range(size + 1), 2)} if closed else {ngram}

        def weights(ngram):
            has_backoff = len(ngram) < order and ngram[-1] != "</s>" and rng.random() < 0.8
            return round(rng.uniform(-3, -0.5), 4), round(rng.uniform(-1, 0.1), 4) * has_backoff

        return cls({ngram: weights(ngram) for ngram in sorted(ngrams)})

    def text(self):
        sections = [[] for _ in range(self.order)]
        for ngram, (probability, backoff) in self.entries.items():
            sections[len(ngram) - 1].append(f"{probability}\t{' '.join(ngram)}" + f"\t{backoff}" * (backoff != 0))
        lines = ["\\data\\", *(f"ngram {size}={len(section)}" for size, section in enumerate(sections, 1))]
        for size, section in enumerate(sections, 1):
            lines += ["", f"\\{size}-grams:", *section]
        return "\n".join([*lines, "", "\\end\\", ""])

    def save(self, folder):
        (folder / "model.arpa").write_text(self.text(), "utf-8")
        return folder / "model.arpa"

    def log_probabilities(self, words):
        known = ["<s>", *(word if word in self.words else "<unk>" for word in words), "</s>"]
        return [
            math.log(10) * self._log10(tuple(known[max(0, end - self.order) : end])) for end in range(2, len(known) + 1)
        ]

    def _log10(self, ngram):
        if ngram in self.entries:
            return self.entries[ngram][0]
        return self.entries.get(ngram[:-1], (0, 0))[1] + self._log10(ngram[1:])


class TextScores:
    """What docs/beam-search.md says that a model and hotwords add to a text: in the end, and on the way."""

    def __init__(self, model, tokens, lm_weight=0.5, word_bonus=1.0, hotwords=None, unknown_penalty=0.0):
        self.model, self.tokens, self.hotwords = model, tokens, hotwords or {}
        self.weight, self.bonus, self.penalty = lm_weight, word_bonus, unknown_penalty
        self.estimate = functools.cache(self._estimate)

    def final(self, text):
        return self._hotwords(text) + (self._words(words_of(text, self.tokens), ended=True) if self.model else 0)

    def _estimate(self, text, is_in_beam):
        credits = [
            bonus * size / len(phrase)
            for phrase, bonus in self.hotwords.items()
            for size in range(1, len(phrase))
            if text[-size:] == phrase[:size]
        ]
        score = self._hotwords(text) + max([0, *credits])
        if not self.model:
            return score
        *words, start = words_of(text, self.tokens)
        estimate = self._words(words, ended=False)
        if start:
            unigrams = [(word, 0) for word in self.model.words if word.startswith(start)] + [("<unk>", self.penalty)]
            scale = self.weight * math.log(10)
            estimate += self.bonus + max(scale * self.model.entries[word,][0] - penalty for word, penalty in unigrams)
        return score + max(estimate, self._words([*words, start], ended=False) if is_in_beam else -np.inf)

    def _hotwords(self, text):
        return sum(bonus for phrase, bonus in self.hotwords.items() for _ in range(occurrences(phrase, text)))

    def _words(self, words, ended):
        words = [word for word in words if word]
        penalties = sum(self.penalty for word in words if word not in self.model.words)
        logs = self.model.log_probabilities(words)[: len(words) + ended]
        return self.weight * sum(logs) + self.bonus * len(words) - penalties
