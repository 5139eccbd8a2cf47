"""Trains a small speech recogniser on five of the operators, with utterances that it synthesises itself.

    pip install '.[torch]'
    python examples/speech_training.py [--steps 150] [--device cuda]

An utterance is a few vowels, each a pair of formants, from a speaker of random pitch in a noisy room. The model is told
which vowels were said, but not when.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import seqkern as sk

VOWELS = "aeiou"  # The class after these is CTC's blank.
FORMANTS = torch.tensor([[850, 1600], [400, 2200], [250, 2700], [450, 850], [250, 600], [0, 0]])  # Hz. Last, silence.
RATE, HOP, FFT = 8000, 64, 128
FRAMES, MOST_VOWELS = 64, 8
HEADS, WIDTH, EXPERTS, WINDOW = 2, 32, 2, 3


class Batch(NamedTuple):
    """Utterances, and what is said in them."""

    spectra: Tensor  # (B, T, frequencies)
    lengths: Tensor  # (B) frames
    labels: Tensor  # (B, L), padded with -1


def synthesise(size: int, device: str) -> Batch:
    """Draw a batch from PyTorch's generator."""
    labels, lengths = torch.full((size, MOST_VOWELS), -1), torch.zeros(size, dtype=torch.int64)
    spoken = torch.full((size, FRAMES), len(VOWELS))
    for item, count in enumerate(torch.randint(3, MOST_VOWELS + 1, (size,)).tolist()):
        labels[item, :count] = torch.randint(len(VOWELS), (count,))
        start = 0
        for vowel, duration in zip(labels[item], torch.randint(3, 6, (count,)).tolist(), strict=False):
            spoken[item, start : start + duration] = vowel
            start += duration + 3
        lengths[item] = start
    hertz = FORMANTS[spoken].repeat_interleave(HOP, 1) * torch.empty(size, 1, 1).uniform_(0.93, 1.07)
    seconds = torch.arange(FRAMES * HOP)[:, None] / RATE
    sound = torch.sin(2 * torch.pi * hertz * seconds).sum(2) + 0.3 * torch.randn(size, FRAMES * HOP)
    spectra = torch.stft(sound, FFT, HOP, window=torch.hann_window(FFT), return_complex=True)
    loudness = spectra.abs().log1p().mT[:, :FRAMES]
    return Batch((loudness - loudness.mean()).to(device), lengths.to(device), labels.to(device))


def weights(*shape: int) -> nn.Parameter:
    """Make matrices that keep the variance of what they multiply."""
    return nn.Parameter(torch.randn(shape) / shape[-2] ** 0.5)


def normalised(hidden: Tensor) -> Tensor:
    """Give each frame a mean of 0 and a variance of 1."""
    return nn.functional.layer_norm(hidden, hidden.shape[-1:])


def project_heads(hidden: Tensor, matrices: Tensor) -> Tensor:
    """Multiply (B, T, WIDTH) by (3, 1, H, WIDTH, D), for queries, keys and values. Neither side is expanded."""
    heads: Tensor = sk.matmul(normalised(hidden)[:, None], matrices)
    return heads


class Recogniser(nn.Module):
    """A layer that hears its neighbours, one that hears the whole utterance, and a mixture of experts."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = weights(FFT // 2 + 1, WIDTH)
        self.near, self.far = (weights(3, 1, HEADS, WIDTH, WIDTH // HEADS) for _ in range(2))
        self.gate, self.experts = weights(WIDTH, EXPERTS), weights(EXPERTS, WIDTH, WIDTH)
        self.classify = weights(WIDTH, len(VOWELS) + 1)

    def forward(self, batch: Batch) -> Tensor:
        """Return (T, B, classes) logits."""
        frames = torch.arange(FRAMES, device=batch.lengths.device).expand(len(batch.lengths), -1)
        hidden: Tensor = sk.matmul(batch.spectra, self.embed)

        q, k, v = project_heads(hidden, self.near)
        mask = frames < batch.lengths[:, None]
        heard = sk.longformer_attention(q, k, v, window=WINDOW, is_global=frames == 0, mask=mask)
        hidden = hidden + heard.transpose(1, 2).flatten(2)

        q, k, v = project_heads(hidden, self.far)
        heard = sk.attention(q, k, v, kv_lengths=batch.lengths)
        hidden = normalised(hidden + heard.transpose(1, 2).flatten(2))

        shares = sk.softmax(sk.matmul(hidden, self.gate))  # (B, T, experts)
        opinions = sk.matmul(hidden[:, None], self.experts).tanh()  # (B, experts, T, WIDTH)
        hidden = hidden + (shares.mT[..., None] * opinions).sum(1)
        logits: Tensor = sk.matmul(hidden, self.classify)
        return logits.transpose(0, 1)


def train(model: Recogniser, steps: int, device: str) -> Iterator[float]:
    """Yield the mean loss at each step, each on new utterances."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        batch = synthesise(8, device)
        loss = sk.ctc_loss(model(batch), batch.labels, batch.lengths).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@torch.no_grad()
def transcribe(model: Recogniser, batch: Batch) -> list[tuple[str, str]]:
    """Return what was said in each utterance, and what the model heard."""

    def spell(labels: Tensor) -> str:
        return "".join(VOWELS[label] for label in labels.tolist() if label >= 0)

    decoded, _ = sk.ctc_greedy_decode(model(batch), batch.lengths)
    return [(spell(said), spell(heard)) for said, heard in zip(batch.labels, decoded, strict=True)]


def main() -> None:
    """Train, then transcribe utterances that the model has not heard."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Recogniser().to(arguments.device)
    for step, loss in enumerate(train(model, arguments.steps, arguments.device)):
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")
    pairs = transcribe(model, synthesise(100, arguments.device))
    for said, heard in pairs[:5]:
        print(f"said {said:{MOST_VOWELS}}  heard {heard}")
    print(f"{sum(said == heard for said, heard in pairs)} of {len(pairs)} utterances are right")


if __name__ == "__main__":
    main()
