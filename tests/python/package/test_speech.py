"""The pretrained wav2vec2 on speech that espeak-ng makes. The model is downloaded on first use."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from transformers import AutoModelForCTC, AutoProcessor

import seqkern.transformers
from support.beam_reference import BackoffModel
from support.checkout import load_script

example = load_script("examples/transcribe.py")
SENTENCES = ["the world will little note", "it is for us the living"]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    files = [tmp_path_factory.mktemp("speech") / "speech.wav" for _ in SENTENCES]
    for file, sentence in zip(files, SENTENCES, strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", file, sentence], check=True)
    return files


def test_the_example_hears_what_transformers_does(recordings, tmp_path, monkeypatch, capfd):
    processor, model = AutoProcessor.from_pretrained(example.MODEL), AutoModelForCTC.from_pretrained(example.MODEL)
    batch = processor(audio=example.read_audio(recordings[1]), sampling_rate=example.RATE, return_tensors="pt")
    with torch.no_grad():
        expected = processor.tokenizer.decode(model(**batch).logits[0].argmax(1), output_word_offsets=True)
    monkeypatch.setenv("SEQKERN_VERBOSE", "1")
    monkeypatch.setattr("sys.argv", ["transcribe.py", str(recordings[1]), "--plot", str(tmp_path / "a.png")])
    example.main()
    printed, traced = capfd.readouterr()
    transcript, *lines = printed.splitlines()
    assert transcript == expected.text
    assert "LIVING" in transcript
    assert [(start, end, word) for start, end, _, word in map(str.split, lines)] == [
        (f"{word['start_offset'] / 50:.2f}", f"{word['end_offset'] / 50:.2f}", word["word"])
        for word in expected.word_offsets
    ]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert [traced.count(f"seqkern: {name} ") for name in ("attention", "ctc_greedy_decode", "ctc_align")] == [12, 1, 1]


def test_the_example_puts_a_known_text_on_both_sides_of_a_pause(recordings, tmp_path, monkeypatch, capsys):
    (first, rate), (second, _) = map(soundfile.read, recordings)
    samples = np.concatenate([first, np.zeros(rate), second])
    soundfile.write(tmp_path / "stereo.wav", np.stack([samples, samples], 1), rate)
    (tmp_path / "text").write_text("The world will\tlittle note,\r\nit is 4 us, the living.\r\n", "utf-8-sig")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["", "stereo.wav", "--text-file", "text", "--srt", "srt", "--json", "json"])
    example.main()
    printed, warned = capsys.readouterr()
    transcript, *lines = printed.splitlines()
    assert transcript == "The world will little note, it is 4 us, the living."
    assert "cannot spell , 4 ." in warned
    assert "does not fit" not in warned
    assert (tmp_path / "srt").read_text().splitlines()[2::4] == [
        "The world will little note,",
        "it is 4 us, the living.",
    ]
    words = json.loads((tmp_path / "json").read_text())["words"]
    assert [word["text"] for word in words] == transcript.split()
    assert words[7]["confidence"] is None
    assert words[-1]["confidence"] > 0.5
    times = [float(time) for line in lines for time in line.split()[:2]]
    assert times == sorted(times)
    assert times[9] < len(first) / rate < times[10] - 0.9 < times[-1] < len(samples) / rate


def test_the_example_searches_with_a_language_model(recordings, tmp_path, monkeypatch, capsys):
    words = ["it", "is", "for", "us", "the", "livving"]
    model = BackoffModel({("<unk>",): (-50, 0)} | {(word,): (-1, 0) for word in words})
    monkeypatch.setattr("sys.argv", ["", str(recordings[1]), "--lm", str(model.save(tmp_path))])
    with pytest.raises(SystemExit, match="letter case"):
        example.main()
    sys.argv.append("--lowercase-lm")
    example.main()
    assert set(capsys.readouterr().out.splitlines()[0].lower().split()) <= set(words)


def test_fine_tuning_follows_the_loss_curve_of_pytorch(recordings, native_calls):
    processor = AutoProcessor.from_pretrained(example.MODEL)
    audio = [example.read_audio(file) for file in recordings]
    batch = processor(audio=audio, sampling_rate=example.RATE, padding=True, return_tensors="pt")
    # Not quite what is said, so that there is something to learn.
    texts = processor.tokenizer(["THE WORD WILL NOT NOTE", "IT IS FOR THE GIVING"], padding=True, return_tensors="pt")
    labels = texts.input_ids.masked_fill(texts.attention_mask == 0, -100)

    def curve(model):
        model.requires_grad_(False)
        trained = torch.nn.ModuleList([model.wav2vec2.encoder.layers[-1], model.lm_head]).requires_grad_()
        # Larger steps amplify rounding: at 1e-4, PyTorch's own float32 strays 3e-4 from its float64.
        optimizer, losses = torch.optim.SGD(trained.parameters(), lr=3e-5), []
        for _ in range(4):
            loss = model(**batch.to(model.dtype), labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    ours = curve(seqkern.transformers.patch(AutoModelForCTC.from_pretrained(example.MODEL)))
    theirs = curve(AutoModelForCTC.from_pretrained(example.MODEL).double())
    assert theirs[-1] < 0.8 * theirs[0]
    np.testing.assert_allclose(ours, theirs, 1e-4)
    assert sum(call.startswith("ctc_loss") for call in native_calls()) == 4
