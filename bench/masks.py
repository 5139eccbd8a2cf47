"""Time attention under masks and biases beside our own call without them.

    python bench/masks.py --backend cpu
    python bench/masks.py --backend cuda --rows BlockMask decoding

The method is that of `seqkern bench`, and the time includes looking through the mask. A ratio is the yardstick's time
over that of the row: the median over paired turns, and then its quartiles. Heads have 128 channels.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import paged
import torch
from yardstick import Bind, Comparison, parser_for

import seqkern as sk
from seqkern.cli._problems import Call, Inputs

BLOCK, CHANNELS, T5_REACH = 128, 128, 128


class Sizes(NamedTuple):
    """Items, heads and tokens for each kind of row, and for decoding the keys that are shown and all of them."""

    masks: tuple[int, int, int]
    long: tuple[int, int, int]
    biases: tuple[int, int, int]
    cache: tuple[int, int]
    pages: tuple[int, int, int]


SIZES = {
    "cpu": Sizes((1, 8, 4096), (1, 4, 5120), (1, 4, 1024), (256, 8192), (2, 1, 4096)),
    "cuda": Sizes((1, 16, 8192), (1, 16, 32_768), (4, 16, 4096), (1024, 16_384), (32, 1, 4096)),
    "opencl": Sizes((1, 16, 4096), (1, 4, 16_384), (1, 16, 2048), (1024, 16_384), (32, 1, 4096)),
}


class Row(NamedTuple):
    """A call and its yardstick. Where the ratio is for each visible pair, `work` is the share of those."""

    name: str
    make: Callable[[], Inputs]
    bind: Bind
    bind_yardstick: Bind
    yardstick: str = "without it"
    agree: bool = False
    work: float = 1


def make_inputs(items: int, heads: int, tokens: int, **kind: Any) -> Inputs:
    """Make the arrays of a training step."""
    return {name: torch.randn(items, heads, tokens, CHANNELS, **kind) for name in ("q", "k", "v", "dout")}


def random_blocks(tokens: int, one_in: int) -> torch.Tensor:
    """Show each row of blocks equally many."""
    count = tokens // BLOCK
    return torch.rand(count, count, generator=torch.Generator().manual_seed(0)).argsort() < count // one_in


def by_element(blocks: torch.Tensor) -> torch.Tensor:
    """Expand blocks to a dense mask."""
    return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


def biases(heads: int, keys: int) -> dict[str, tuple[str, torch.Tensor]]:
    """Return the option and the array of each bias."""
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads)
    return {
        "ALiBi": ("distance_bias", -slopes[:, None] * torch.arange(1 - keys, keys).abs()),
        "T5": ("distance_bias", torch.randn(heads, 2 * T5_REACH + 1)),
        "sinks": ("sinks", torch.randn(heads)),
    }


def adding(make: Callable[[], Inputs], **arrays: torch.Tensor) -> Callable[[], Inputs]:
    """Give each set of inputs its own copy of some more arrays."""

    def make_all() -> Inputs:
        inputs = make()
        return inputs | {name: array.to(inputs["q"].device, copy=True) for name, array in arrays.items()}

    return make_all


def bind(option: str | None, inputs: Inputs, *, trains: bool = False, block: int = 0) -> Call:
    """Pass the input of this name as an option. Training takes the gradient of a bias too."""
    options: dict[str, Any] = (
        {option: sk.BlockMask(inputs[option], block) if block else inputs[option]} if option else {}
    )
    qkv = inputs["q"], inputs["k"], inputs["v"]
    if not trains:
        return partial(sk.attention, *qkv, **options)
    wanted = ("q", "k", "v", *options.keys() - {"mask"})
    # An f32 result spares the backward a pass, as autograd's remainder does.
    forward = partial(sk.attention, *qkv, out=inputs["out"], return_lse=True, **options)
    return lambda: sk.attention_backward(inputs["dout"], *qkv, *forward(), wanted=wanted, **options)[:3]


def both_passes(
    name: str, shape: tuple[int, int, int], kind: dict[str, Any], option: str, array: torch.Tensor, block: int = 0
) -> Iterator[Row]:
    """Yield an option's forward and its training."""
    for trains in (False, True):
        arrays = {option: array} | ({"out": torch.empty(*shape, CHANNELS)} if trains else {})
        yield Row(
            "{}, {} x {} heads x {:,}, {}".format(name, *shape, "training" if trains else "forward"),
            adding(partial(make_inputs, *shape, **kind), **arrays),
            partial(bind, option, trains=trains, block=block),
            partial(bind, None, trains=trains),
        )


def rows(sizes: Sizes, kind: dict[str, Any]) -> Iterator[Row]:
    """Yield all rows."""
    tokens = sizes.masks[2]
    yield from both_passes("an eighth of the blocks", sizes.masks, kind, "mask", by_element(random_blocks(tokens, 8)))
    yield from both_passes("a mask that hides nothing", sizes.masks, kind, "mask", by_element(random_blocks(tokens, 1)))
    blocks = random_blocks(sizes.long[2], 10)
    for row in both_passes("BlockMask, a tenth", sizes.long, kind, "mask", blocks, BLOCK):
        yield row._replace(yardstick="without it, for each visible pair", work=blocks.float().mean().item())
    for name, (option, array) in biases(*sizes.biases[1:]).items():
        yield from both_passes(name, sizes.biases, kind, option, array)

    pool = partial(paged.make_inputs, sizes.pages, 16, False, **kind)
    for name, (option, array) in biases(paged.HEADS, sizes.pages[2]).items():
        own, plain = (partial(paged.bind, "_pool", ("pages", "kv_lengths", *extra)) for extra in ([option], []))
        yield Row(
            f"paged decoding, {sizes.pages[0]} x {sizes.pages[2]:,}, {name}",
            adding(pool, **{option: array}),
            own,
            plain,
        )
    shown, keys = sizes.cache
    for items in (1, 8):
        lengths = torch.full((items,), shown, dtype=torch.int32)
        mask = torch.arange(keys) < lengths.view(-1, 1, 1, 1)
        make = adding(partial(paged.make_inputs, (items, 1, keys), 0, True, **kind), mask=mask, kv_lengths=lengths)
        name = f"decoding, {items} x {shown:,} of {keys:,} keys"
        yield Row(name, make, partial(bind, "mask"), partial(bind, "kv_lengths"), "kv_lengths", agree=True)


def main() -> None:
    """Print a Markdown table."""
    parser = parser_for(__doc__)
    parser.add_argument("--rows", nargs="+", default=[""], help="only the rows whose names contain one of these")
    parser.add_argument("--sizes", choices=SIZES, help="take the shapes of another back end")
    arguments = parser.parse_args()
    table = Comparison(arguments, "Case", "Yardstick")
    for row in rows(SIZES[arguments.sizes or arguments.backend], table.kind):
        if any(part in row.name for part in arguments.rows):
            cells = f"{row.name} | {row.yardstick}"
            table.add(cells, row.make, row.bind, row.bind_yardstick, agree=row.agree, work=row.work)


if __name__ == "__main__":
    main()
