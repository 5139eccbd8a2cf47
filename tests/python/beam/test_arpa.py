"""Reading ARPA files."""

import bz2
import gzip
import itertools
import lzma
import math
import re

import numpy as np
import pytest

import seqkern as sk
from support.beam_reference import BackoffModel
from support.targets import TARGETS

TOKENS = [*"abcdefghijklmnopqrstuvwxyz|", ""]
TEXT = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.5
-1\t</s>
-0.75\tthe\t-0.25
-1.5\tcat

\\2-grams:
-0.5\t<s> the\t-0.125
-0.25\tthe cat
-0.125\tcat </s>

\\3-grams:
-0.0625\t<s> the cat

\\end\\
"""
SENTENCES = {"the cat": [-0.5, -0.0625, -0.125], "the the dog": [-0.5, -1.125, -2.25, -1], "": [-1.5]}


@pytest.fixture
def load(tmp_path):
    def load(contents, tokens=TOKENS):
        (tmp_path / "model.arpa").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return sk.NgramModel(tmp_path / "model.arpa", tokens)

    return load


def log10(lm, sentence):
    return pytest.approx([log / math.log(10) for log in lm.log_probabilities(sentence.split())])


def edited(*pairs):
    text = TEXT
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


SAME_MODEL = {
    "plain": TEXT,
    "gzip": gzip.compress(TEXT.encode()),
    "gzip in two members": gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    "text first": "# Input file: my \\data\\ set\nngram 1=7\n\\1-grams:\n\n" + TEXT,
    "blank lines everywhere": edited("\n", "\n \t\n\n"),
    "no blank lines": edited("\n\n", "\n"),
    "no last line feed": TEXT.rstrip(),
    "spaces": edited("\t", "   ", "\n", " \n  "),
    "tabs": edited(" ", "\t"),
    "CRLF": edited("\n", "\r\n"),
    "byte-order mark": "\ufeff" + TEXT,
    "IRSTLM's header": "\n" + edited("ngram 1=", "ngram  1=      ", "ngram 2=", "ngram 2 = "),
    "zero back-offs": edited("cat\n", "cat\t0\n", "</s>\n", "</s>\t+0.000000\n"),
    "exponents": edited("-0.0625", "-6.25e-02", "-0.5", "-.5", "-2\t", "-2.\t", "-1.5", "-0.15E+1"),
    "long numbers": edited("-0.25", "-0.25000000000000000000000001"),
    "-inf": edited("-99", "-inf"),
    "marks in capitals": edited("<unk>", "<UNK>", "s>", "S>"),
    "an empty order": edited("ngram 3=1", "ngram 3=1\nngram 4=0", "\\end", "\\4-grams:\n\n\\end"),
    "an empty order without a section": edited("ngram 3=1", "ngram 3=1\nngram 4=0"),
    "a very long word": edited("1=5", "1=6", "-1.5", f"-9 {'x' * 500_000}\n-1.5"),
    "a word in Latin-1": edited("1=5", "1=6", "-1.5", "-9 caf\xe9\n-1.5").encode("latin-1"),
}


@pytest.mark.parametrize("form", SAME_MODEL)
def test_the_ways_to_save_one_model(load, form):
    lm = load(SAME_MODEL[form])
    assert {sentence: log10(lm, sentence) for sentence in SENTENCES} == SENTENCES


@pytest.mark.parametrize(
    "word", ["кот", "猫", "قطة", "🐈", "a\u00a0b", "a\u3000b", "a\x0cb", "\\end\\", "-1.5", "x" * 255]
)
def test_a_word_may_be_anything_without_a_space(load, word):
    lm = load(edited("cat", word), [*TOKENS, word])
    assert lm.log_probabilities(["the", word]) == pytest.approx(math.log(10) * np.array(SENTENCES["the cat"]))


def test_what_a_model_may_lack(load):
    assert log10(load(edited("1=5", "1=4", "-2\t<unk>\n", "")), "dog") == [-100.5, -1]
    assert log10(load("\\data\\\nngram 1=1\n\\1-grams:\n-1 cat\n\\end\\"), "cat") == [-1, 0]


def test_numbers_of_any_length_are_read_to_the_nearest_float(load):
    rng = np.random.default_rng(0)
    numbers = [f"{-(10 ** rng.uniform(-3, 2)):.{rng.integers(12)}f}" for _ in range(2000)]
    words = ["".join(letters) for letters in itertools.product("abcdefg", repeat=4)][: len(numbers)]
    lm = load(BackoffModel({(word,): (number, 0) for word, number in zip(words, numbers, strict=True)}).text())
    np.testing.assert_allclose(
        lm.log_probabilities(words)[:-1], np.float32(numbers).astype(float) * math.log(10), 1e-15
    )


def test_a_probability_that_was_rounded_above_one_is_one(load):
    assert log10(load(edited("-0.0625", "3.009e-08")), "the cat") == [-0.5, 0, -0.125]


@pytest.mark.parametrize(("order", "closed"), [(1, True), (2, True), (3, False), (5, True), (5, False), (64, True)])
def test_backing_off_at_any_order(load, order, closed):
    rng = np.random.default_rng(order)
    words = ["a", "b", "abcdefgh", "abcdefghi", "abcdefghabcdefgh"]
    model = BackoffModel.random(rng, words, order, 200 if order < 9 else 1, closed=closed)
    lm = load(model.text())
    assert lm.order == order
    longest = [word for word in max(model.entries, key=len) if "s>" not in word]
    for sentence in longest, list(map(str, rng.choice([*words, "abc"], 300))):
        assert lm.log_probabilities(sentence) == pytest.approx(model.log_probabilities(sentence), 1e-6, 1e-6)


def test_every_ngram_of_a_model_that_spans_many_chunks(load):
    words = ["".join(letters) for letters in itertools.product("abcdefg", repeat=3)][:200]
    pairs = {pair: (-index / 1024, 0) for index, pair in enumerate(itertools.product(words, repeat=2))}
    lm = load(BackoffModel({(word,): (-99, 0) for word in words} | pairs).text())
    found = lm.log_probabilities([word for pair in pairs for word in pair])[1::2]
    np.testing.assert_allclose(found, -math.log(10) * np.arange(len(pairs)) / 1024)


BAD = {
    "line 1: the file ends, expected \\data\\": "",
    "line 2: the file ends, expected \\data\\": "the cat sat\non the mat\n",
    "has lines that end in CR alone": TEXT.replace("\n", "\r"),
    "line 3: it is '\\1-grams:', expected 'ngram 1='": "\\data\\\n\n\\1-grams:\n",
    "line 3: it is 'ngram 3=3', expected 'ngram 2='": edited("2=3", "3=3"),
    "line 2: it is 'ngram 1=-5', expected 'ngram 1=' and a count": edited("=5", "=-5"),
    "line 2: it is 'ngram 1=5,000', expected": edited("=5", "=5,000"),
    "line 11: there are more 1-grams, expected the header's 4": edited("=5", "=4"),
    "line 18: the 2-grams end after 3, expected the header's 4": edited("=3", "=4"),
    "line 13: it is '\\3-grams:', expected \\2-grams:": edited("\\2-", "\\3-"),
    "line 17: it is '\\3-grams:', expected \\end\\": edited("ngram 3=1\n", ""),
    "line 22: it is '\\data\\', expected nothing after \\end\\": TEXT + TEXT,
    "line 11: the word 'the' is there twice": edited("-1.5\tcat", "-1.5\tthe"),
    "line 18: this 2-gram is there twice": edited("-0.125\tcat </s>", "\n\n-0.125\tthe cat"),
    "line 15: it has the word 'dog', expected one of the 1-grams": edited("\tthe cat", "\tthe dog"),
    "line 15: it has the word 'caf\ufffd'": edited("\tthe cat", "\tthe caf\xe9").encode("latin-1"),
    "line 15: it is '-0.25 the', expected a log-probability of at most 0, 2 words": edited("\tthe cat", "\tthe"),
    "line 15: it is '-0.25 the cat cat', expected": edited("\tthe cat", "\tthe cat cat"),
    "line 15: it is '-0.25 the cat 0 0', expected": edited("\tthe cat", "\tthe cat 0 0"),
    "line 11: it is '-1,5 cat', expected": edited("-1.5", "-1,5"),
    "line 11: it is '-1.5: cat', expected": edited("-1.5", "-1.5:"),
    "line 11: it is '- cat', expected": edited("-1.5", "-"),
    "line 11: it is 'nan cat', expected": edited("-1.5", "nan"),
    "line 11: it is '0.5 cat', expected": edited("-1.5", "0.5"),
    "line 10: it is '-0.75 the inf', expected": edited("the\t-0.25", "the\tinf"),
    "line 11: it is '\\x00\\x1b cat', expected": edited("-1.5", "\0\x1b"),
    "has no words": "\\data\\\nngram 1=0\n\\end\\\n",
    "is a KenLM binary file": b"mmap lm http://kheafield.com/code format version 5\n\0\0\0",
    "line 1: this is IRSTLM's iARPA format": "iARPA\n\n" + TEXT,
    "is compressed with bzip2": bz2.compress(TEXT.encode()),
    "is compressed with xz": lzma.compress(TEXT.encode()),
    "is in UTF-16": TEXT.encode("utf-16"),
    "line 22: the gzip data is damaged or cut short (CRC": gzip.compress(TEXT.encode())[:-8] + bytes(8),
    "line 2: it is 'ngram 1=50000001', expected at most 50000000 words": edited("=5", "=50000001"),
    "line 3: it is 'ngram 2=99999999999999999999999', expected at most": edited("=3", "=" + "9" * 23),
    "line 66: the order is above 64": "\\data\\\n" + "".join(f"ngram {order}=1\n" for order in range(1, 66)),
}


@pytest.mark.parametrize("message", BAD, ids=ascii)
def test_a_bad_file_is_refused_with_its_line(load, message):
    with pytest.raises(ValueError, match=rf"^NgramModel: \S+model.arpa,? {re.escape(message)}"):
        load(BAD[message])


@pytest.mark.parametrize("form", ["plain", "gzip"])
def test_a_file_that_is_cut_anywhere_is_refused(load, form):
    contents = SAME_MODEL[form] if form == "gzip" else TEXT.rstrip()
    for size in range(len(contents)):
        with pytest.raises(ValueError, match=r"model.arpa, line \d+: "):
            load(contents[:size])


@pytest.mark.parametrize(
    ("start", "filling", "message"),
    [
        ("", "\0", "line 1: it is longer than 1 MiB"),
        ("", "chatter\n", "before it are longer than 1 MiB"),
        (TEXT.split("-99")[0], "\n", "before it are longer than 1 MiB"),
        (TEXT, " \r\n", "before it are longer than 1 MiB"),
        (edited("=3", "=9000000000").split("-0.25\tthe cat")[0], "-1 the cat\n-1 cat the\n", "line 17: this 2-gram is"),
    ],
    ids=["one line", "text first", "blank lines", "after the end", "repeats"],
)
def test_a_file_that_unpacks_to_gigabytes_is_refused_at_once(load, start, filling, message):
    bomb = gzip.compress(start.encode()) + gzip.compress(filling.encode() * (2**20 // len(filling))) * 4096

    def attempt():
        with pytest.raises(ValueError, match=message):
            load(bomb)

    assert TARGETS[0].peak_memory(attempt)[1] < 16 << 20


def test_tokens_that_cannot_spell_the_words(load):
    with pytest.raises(ValueError, match=r"the tokens spell 0 of the 2 likeliest words .* not 'the', .* letter case"):
        load(TEXT, [token.upper() for token in TOKENS])
    with pytest.raises(ValueError, match="the tokens spell 0 of the 2"):
        load(TEXT, ["▁t", "▁he", "▁cats"])
    with pytest.warns(UserWarning, match="the tokens spell 1 of the 3 likeliest words"):
        load(edited("1=5", "1=6", "-1.5", "-1 I\n-1.5"), [token.upper() for token in TOKENS])
    with pytest.warns(UserWarning, match=r"no token is the word_delimiter, '\|'"):
        load(TEXT, [*"thecat "])


def test_bad_arguments(load, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        sk.NgramModel(tmp_path / "absent.arpa", TOKENS)
    with pytest.raises(TypeError, match="tokens is of type dict, expected a list of strings"):
        load(TEXT, {"a": 1, "|": 0})
    with pytest.raises(TypeError, match="an item of tokens is of type int"):
        load(TEXT, [0, 1])
    with pytest.raises(TypeError, match="words is of type str"):
        load(TEXT).log_probabilities("the cat")
