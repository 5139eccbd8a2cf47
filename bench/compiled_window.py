"""Times a small Mistral with a sliding window on the CPU: as it is, compiled and exported."""

import argparse
import statistics
import time

import torch
import transformers as hf

import seqkern.transformers  # noqa: F401  (registers attn_implementation="seqkern")


@torch.no_grad()
def main() -> None:
    """Let the three take turns, after a call of each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--padding", type=int, default=0, help="tokens on the left; without any there is no mask")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    config = hf.MistralConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=arguments.window,
        use_cache=False,
    )
    model = hf.AutoModel.from_config(config, attn_implementation="seqkern").eval()
    ids = torch.randint(config.vocab_size, (1, arguments.tokens))
    inputs = (ids, torch.arange(arguments.tokens)[None] >= arguments.padding) if arguments.padding else (ids,)
    forms = {
        "uncompiled": model,
        "compiled": torch.compile(model, fullgraph=True),
        "exported": torch.export.export(model, inputs).module(),
    }
    for form in forms.values():
        torch.testing.assert_close(form(*inputs)[0], model(*inputs)[0], atol=1e-3, rtol=0)

    times: dict[str, list[float]] = {name: [] for name in forms}
    for _ in range(arguments.rounds):
        for name, form in forms.items():
            start = time.perf_counter()
            form(*inputs)
            times[name].append(time.perf_counter() - start)
    for name, samples in times.items():
        ratios = [plain / own for plain, own in zip(times["uncompiled"], samples, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {1000 * statistics.median(samples):.0f} ms, ratio {spread}")


if __name__ == "__main__":
    main()
