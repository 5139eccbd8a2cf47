"""A Longformer on seqkern's kernel fills in masked words in a document of 4,096 tokens.

    pip install '.[transformers]'
    python examples/long_document.py [--text FILE] [--model allenai/longformer-base-4096]

By default the text is the "Special method names" section of the language reference that comes with Python, and the
model is made from FacebookAI/roberta-base (500 MB, from huggingface.co) as the original Longformer was before its
training: the position embeddings are repeated, and the global projections copy the ordinary ones.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, LongformerConfig, LongformerForMaskedLM

from seqkern.transformers import patch

ROBERTA = "FacebookAI/roberta-base"
TOKENS = 4096
TEXT = topics["specialnames"]


def longformer_from_roberta() -> Any:
    """Make a Longformer with a window of 512 tokens from RoBERTa's weights."""
    roberta = AutoModelForMaskedLM.from_pretrained(ROBERTA)
    state = {name.replace("roberta.", "longformer.", 1): value for name, value in roberta.state_dict().items()}
    for name, value in list(state.items()):
        if ".attention.self." in name:
            projection, kind = name.rsplit(".", 1)
            state[f"{projection}_global.{kind}"] = value
    # RoBERTa's positions start at 2.
    name = "longformer.embeddings.position_embeddings.weight"
    state[name] = torch.cat([state[name][:2], state[name][2:].repeat(TOKENS // 512, 1)])
    settings = roberta.config.to_dict() | {"max_position_embeddings": TOKENS + 2, "attention_window": 512}
    del settings["model_type"]
    model = LongformerForMaskedLM(LongformerConfig(**settings))
    model.load_state_dict(state)
    return model.eval()


@torch.no_grad()
def fill_masks(model: Any, tokenizer: Any, text: str, count: int = 40) -> list[tuple[int, str, str]]:
    """Hide `count` words spread over the text, and return each one's position, itself and the model's guess."""
    ids = tokenizer(" ".join(text.split()), truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    pieces = tokenizer.batch_decode(ids.T)
    words = [place for place, piece in enumerate(pieces) if piece[:1] == " " and len(piece) > 4 and piece[1:].isalpha()]
    hidden = words[:: max(len(words) // count, 1)][:count]
    ids[0, hidden] = tokenizer.mask_token_id
    is_global = torch.zeros_like(ids)
    is_global[0, 0] = 1
    states = model.longformer(input_ids=ids, global_attention_mask=is_global).last_hidden_state
    guesses = tokenizer.batch_decode(model.lm_head(states[0, hidden]).argmax(1, keepdim=True))
    return [(place, pieces[place].strip(), guess.strip()) for place, guess in zip(hidden, guesses, strict=True)]


def read_text(path: Path) -> str:
    """End with one line if it cannot be read."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"long_document.py: {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"long_document.py: {path} is not UTF-8 text (byte {error.start}): save it as UTF-8")


def main() -> None:
    """Fill in the words on transformers' attention and on ours, and print ours."""
    parser = argparse.ArgumentParser(description="Fill in masked words in a long document.")
    parser.add_argument("--text", type=Path, help="a text file to read, in UTF-8")
    parser.add_argument("--model", help="a Longformer checkpoint to load")
    arguments = parser.parse_args()
    text = read_text(arguments.text) if arguments.text else TEXT
    model = LongformerForMaskedLM.from_pretrained(arguments.model) if arguments.model else longformer_from_roberta()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model or ROBERTA)

    start = time.perf_counter()
    theirs = fill_masks(model, tokenizer, text)
    middle = time.perf_counter()
    ours = fill_masks(patch(model), tokenizer, text)
    end = time.perf_counter()

    for place, word, guess in ours:
        print(f"{place:5} {word:16} {guess}")
    print(f"{sum(word == guess for _, word, guess in ours)} of {len(ours)} words are right")
    print(f"{len(set(ours) & set(theirs))} of {len(ours)} guesses are those of the unpatched model")
    print(f"unpatched {middle - start:.1f} s, patched {end - middle:.1f} s")


if __name__ == "__main__":
    main()
