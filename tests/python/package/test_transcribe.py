"""The parts of examples/transcribe.py, on made-up scores. test_speech.py runs it with its model."""

import os
import re
import string
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
import torch

import seqkern as sk
from support.checkout import load_script

example = load_script("examples/transcribe.py")
Word = example.Word
TOKENS = ["<pad>", "<unk>", "|", "'", *string.ascii_uppercase]
NOT_AS_ROOT = pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")


def scores_of(frames):
    """A frame for each character, where _ is the blank."""
    path = [0 if character == "_" else TOKENS.index(character) for character in frames]
    return sk.log_softmax(12 * np.eye(len(TOKENS), dtype=np.float32)[path])


def aligned(text, frames):
    scores = scores_of(frames)
    words, *path = example.align(example.spell(text, TOKENS), scores, TOKENS)
    return words, example.misfits(scores, *path)


@pytest.mark.parametrize("frames", [1, 800, 801, 1400, 1401, 5000])
def test_each_frame_comes_from_a_window_of_bounded_size_with_context_on_both_sides(frames):
    def model(window):
        heard = window.unfold(0, example.REACH, example.HOP)[:, 0]
        assert len(heard) == min(frames, example.WINDOW)
        return SimpleNamespace(logits=torch.stack([0 * heard, heard, heard - heard[0], heard[-1] - heard], 1)[None])

    model.config = SimpleNamespace(vocab_size=4)
    samples = np.arange((frames - 1) * example.HOP + example.REACH + 99, dtype=np.float32) // example.HOP
    scores = example.listen(samples, lambda audio, **_: {"window": torch.tensor(audio)}, model)
    _, frame, before, after = np.round(scores - scores[:, :1]).T
    np.testing.assert_array_equal(frame, np.arange(frames))
    assert (before >= np.minimum(frame, example.CONTEXT)).all()
    assert (after >= np.minimum(frame[::-1], example.CONTEXT)).all()


def test_sound_is_resampled_across_its_blocks(tmp_path):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (600_000, 2)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", samples, 44_100, "FLOAT")
    expected = soxr.resample(samples.mean(1), 44_100, example.RATE)
    np.testing.assert_allclose(example.read_audio(tmp_path / "a.wav"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "expected", "lacking"),
    [
        ("one\ntwo\t\u00a0three\r\n", {"one": "ONE", "two": "TWO", "three": "THREE"}, None),
        ("\ufeff'Don\u2019t' ca\u00adf\u00e9\x1b", {"'Don\u2019t'": "DON'T", "ca\u00adf\u00e9": "CAFE"}, None),
        ('- "well-known," \u2014 yes,no', {'- "well-known," \u2014': "WELL|KNOWN", "yes,no": "YES|NO"}, '- " , \u2014'),
        ("in 1863 R&D \u732b", {"in": "IN", "1863": "*", "R&D": "R*D", "\u732b": "*"}, "1 8 6 3 & \u732b"),
        ("<unk> a|b", {"<unk>": "*UNK*", "a|b": "A*B"}, "< > |"),
    ],
    ids=ascii,
)
def test_a_transcript_is_taken_as_typed(text, expected, lacking, capsys):
    found = example.spell(text, TOKENS)
    assert {word: "".join([*TOKENS, "*"][label] for label in labels) for word, labels in found} == expected
    assert re.findall(r"cannot spell (.*) \(", capsys.readouterr().err) == [lacking] * bool(lacking)


def test_words_have_times_and_confidences():
    words, misfits = aligned("All 21 cats, hats!", "_|_AL_L|_TWE_NTY|ONE_|CAATS_|_|BATS__|_")
    assert words[0] == ("All", 0.06, 0.14, 1)
    assert words[1] == ("21", 0.18, 0.4, None)
    assert words[2] == ("cats,", 0.44, 0.54, 1)
    assert words[3].confidence == pytest.approx(np.exp(-12 / 4), abs=1e-3)
    assert not misfits
    assert example.align([], scores_of("__|_"), TOKENS)[0] == []


def test_a_stretch_that_the_transcript_gets_wrong_or_leaves_out_is_found():
    def five_seconds(word):
        return f"{word}|_____" * 25

    frames = five_seconds("THIS") + five_seconds("WORD") * 2 + five_seconds("THAT")
    assert aligned("this " * 25 + "word " * 50 + "that " * 25, frames)[1] == []
    assert aligned("this " * 25 + "jump " * 50 + "that " * 25, frames)[1] == [(5, 15)]
    assert aligned("this " * 25 + "word " * 50, frames)[1] == [(15, 20)]
    with pytest.raises(SystemExit, match=r"14 characters do not fit in 0\.1 s"):
        aligned("this that word", "THIS_")


@pytest.mark.parametrize(("missing", "expected"), [(0, []), (100, ["5"])])
def test_a_wildcard_does_not_hide_missing_text(missing, expected):
    frames = "I_N|FIVE|__" + "THIS|WORD|IS|NOT|THERE|_____" * missing + "WE|G" + "O" * 300 + "|___"
    transcript = example.spell("in 5 we go", TOKENS)
    words = example.align(transcript, scores_of(frames), TOKENS)[0]
    assert [word.text for word in example.overlong(transcript, words, TOKENS)] == expected


def test_subtitles_break_at_sentences_pauses_and_the_width():
    times = [(0, 0.5), (0.5, 1), (1.1, 2), (3661, 3661.5), (3661.5, 3662.25)]
    words = [Word(text, *span, 1) for text, span in zip(["It", "is.", "So", "x" * 40, "on"], times, strict=True)]
    assert example.subtitles(words) == (
        "1\n00:00:00,000 --> 00:00:01,000\nIt is.\n\n2\n00:00:01,100 --> 00:00:02,000\nSo\n\n"
        f"3\n01:01:01,000 --> 01:01:01,500\n{'x' * 40}\n\n4\n01:01:01,500 --> 01:01:02,250\non\n\n"
    )


def test_text_stays_text_in_subtitles_and_plots(tmp_path):
    text = r"<i>a</i> {\an8} --> &lt; R&D $\x$"
    line = example.subtitles([Word(text, 0, 0.02, 1)]).splitlines()[2]
    assert line.replace("\u2060", "") == text
    assert not re.search(r"</?i|\{\\|\\a|-->|&lt", line)
    example.plot(tmp_path / "a.png", np.zeros(999), scores_of("AB"), [4, 5], [Word(text, 0, 0.02, 1)], TOKENS)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.wav", "absent.wav: No such file or directory"),
        (".", ".: Is a directory"),
        ("wide.txt", "wide.txt is damaged, or in no format that can be read"),
        ("short.wav", "short.wav has 0.050 s of sound"),
        ("nan.wav", "nan.wav has samples that are NaN"),
        ("a.wav --text-file absent.txt", "absent.txt: No such file or directory"),
        ("a.wav --text-file wide.txt", "wide.txt is not UTF-8 text"),
        ("a.wav --text 1863?", "the transcript has no letter"),
        ("a.wav --text=", "the transcript has no letter"),
        ("a.wav --lm absent.arpa", "absent.arpa: No such file or directory"),
        ("a.wav --lm wide.txt", "wide.txt is in UTF-16"),
        ("a.wav --srt absent/a.srt", "there is no folder absent"),
        ("absent.wav --srt .", ". is a folder"),
        ("absent.wav --plot a.xyz", "a.xyz names no format of picture"),
        ("absent.wav --plot a.PNG --srt wide.txt", "absent.wav: No such file or directory"),
        pytest.param("absent.wav --json locked/a.json", "locked is read-only", marks=NOT_AS_ROOT),
    ],
)
def test_a_bad_file_gets_one_line(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "locked").mkdir(0o555)
    (tmp_path / "wide.txt").write_text("It is for us the living, rather, to be dedicated here", "utf-16")
    for name, samples in ("a", np.zeros(8000)), ("short", np.zeros(400)), ("nan", np.full(8000, np.nan)):
        soundfile.write(f"{name}.wav", samples, 8000, "FLOAT")
    monkeypatch.setattr("sys.argv", ["transcribe.py", *arguments.split()])
    with pytest.raises(SystemExit, match=rf"^transcribe.py: .*{re.escape(message)}.*\Z"):
        example.main()
