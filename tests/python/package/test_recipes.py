"""Each result and picture of docs/recipes.md, against its pattern as a dense matrix in float64."""

import math
import re

import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from support.checkout import CHECKOUT
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, plain_attention

PAGE = CHECKOUT / "docs" / "recipes.md"
QUERY, KEY = torch.meshgrid(*[torch.arange(768)] * 2, indexing="ij")
CAUSAL, RECENT = KEY <= QUERY, (KEY <= QUERY) & (QUERY - KEY < 256)
BUCKET = T5Attention._relative_position_bucket(KEY - QUERY, bidirectional=True, num_buckets=32, max_distance=128)


def same_document():
    number = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([288, 96, 384]))
    return number[QUERY] == number[KEY]


def big_bird():
    chosen = torch.randperm(12, generator=torch.Generator().manual_seed(0))
    ours, theirs = QUERY // 64, KEY // 64
    return ((ours - theirs).abs() < 2) | (ours * theirs == 0) | (chosen[ours] == theirs)


def neighbourhood():
    patches = torch.cartesian_prod(torch.arange(24.0), torch.arange(32.0))
    return torch.cdist(patches, patches, math.inf) < 3


def sampled(step):
    return lambda visible: visible[::step, ::step]


# What is visible, and what the picture shows of that.
PATTERNS = {
    "ALiBi": (CAUSAL, lambda visible: torch.where(visible, KEY - QUERY, math.nan)[:6, :6]),
    "T5": (torch.ones_like(CAUSAL), lambda _: BUCKET[:4, :16]),
    "Documents": (CAUSAL & same_document(), sampled(96)),
    "Prefix-LM": (CAUSAL | (KEY < 288), sampled(96)),
    "Chunks": ((KEY >= (QUERY // 192 - 1) * 192) & (KEY < (QUERY // 192 + 1) * 192), sampled(96)),
    "Dilation": (((KEY - QUERY).abs() <= 96) & (KEY % 3 == QUERY % 3), lambda visible: visible[:6, :16]),
    "BigBird's blocks": (big_bird(), sampled(64)),
    "2-D neighbourhoods": (neighbourhood(), lambda visible: visible[3 * 32 + 6].view(24, 32)[:7, :12]),
    "Streaming with sinks": (RECENT | (CAUSAL & (KEY < 4)), sampled(96)),
}


def picture_of(title):
    def mark(x):
        return "·■"[x] if isinstance(x, bool) else "·" if math.isnan(x) else str(int(x))

    visible, crop = PATTERNS[title]
    rows = [[mark(x) for x in row] for row in crop(visible).tolist()]
    width = max(len(cell) for row in rows for cell in row)
    return "".join(" ".join(cell.rjust(width) for cell in row) + "\n" for row in rows)


def sections():
    """The fenced blocks under each heading."""
    parts = re.split(r"^##? (.*)\n", PAGE.read_text(), flags=re.MULTILINE)[1:]
    found = (re.findall(r"^```\w*\n(.*?)^```$", text, re.DOTALL | re.MULTILINE) for text in parts[1::2])
    return dict(zip(parts[::2], found, strict=True))


def dense(names, visible, bias=0, scale=None):
    mask = torch.where(visible, 0.0, -math.inf).double() + bias
    return plain_attention(*(names[name].double() for name in "qkv"), mask, scale)


def test_every_recipe_has_its_pattern():
    assert list(sections())[1:] == list(PATTERNS)


@pytest.mark.parametrize("title", PATTERNS)
def test_a_recipe(title):
    (setup,), (code, picture), names = next(iter(sections().values())), sections()[title], {}
    torch.manual_seed(0)
    exec(setup + code, names)
    assert picture == picture_of(title)

    visible, bound = PATTERNS[title][0], RESULT_BOUND[torch.float32]
    if title == "T5":
        weight = names["embedding"].weight
        expected, _ = dense(names, visible, weight.double()[BUCKET].permute(2, 0, 1), scale=1)
        gradients = (torch.autograd.grad(out.sum(), weight)[0] for out in (names["out"], expected))
        assert_within(*gradients, GRADIENT_BOUND[torch.float32])
    else:
        slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256]).view(4, 1, 1)
        expected, _ = dense(names, visible, slopes * (KEY - QUERY) if title == "ALiBi" else 0)
    assert_within(names["out"], expected, bound)
    if title == "Prefix-LM":
        assert_within(names["same"], expected, bound)
    if title == "Streaming with sinks":
        out, lse = dense(names, RECENT)
        share = lse.exp() / (lse.exp() + names["sinks"].view(4, 1).exp())
        assert_within(names["learned"], out * share.unsqueeze(3), bound)
