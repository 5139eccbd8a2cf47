"""Which keys travel in each step of ring attention, and which queries meet them.

In the step of distance d, each rank takes from the rank d before it the keys that its own queries see. They come
straight from their owner, so no rank passes on keys that are hidden from it. All ranks find the same steps.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from seqkern.distributed._layouts import Chunk, Layout, chunks_by_rank, overlap, shifted


class Visibility(NamedTuple):
    """Query i sees the keys from i + lowest to i + highest that are before its item's length, if it has one."""

    lowest: int
    highest: int
    kv_lengths: tuple[int, ...] | None
    shifts: tuple[int, ...] = (0,)
    """Added to both ends and to `offset`: one for all items, or one for each."""
    offset: int | None = None
    """Query i stands at i + offset, if that matters to the scores."""


class Block(NamedTuple):
    """One call of single-process attention."""

    rows: range
    keys: range
    options: dict[str, Any]
    """What hides keys within the block, and where its queries stand."""


class Span(NamedTuple):
    """Keys that are adjacent in their owner's slice, and travel as one message."""

    keys: range
    blocks: list[Block]
    """With their keys counted from the span's first."""


class Step(NamedTuple):
    """What one rank takes from `source`, and gives to `target`. In the first step both are the rank itself."""

    source: int
    taken: list[Span]
    target: int
    given: list[Span]


@lru_cache(maxsize=64)
def schedule(
    rank: int, q_lengths: tuple[int, ...], k_lengths: tuple[int, ...], layout: Layout, visibility: Visibility
) -> list[Step]:
    """Return a rank's steps.

    A step is left out only if it is idle on all ranks. Were each to skip its own idle steps, two ranks could start
    their transfers in different orders, which NCCL would never finish.
    """
    queries, keys = chunks_by_rank(q_lengths, layout), chunks_by_rank(k_lengths, layout)
    size = len(queries)

    def spans(reader: int, owner: int) -> list[Span]:
        return _spans(_blocks(queries[reader % size], keys[owner % size], visibility))

    return [
        Step(
            (rank - distance) % size,
            spans(rank, rank - distance),
            (rank + distance) % size,
            spans(rank + distance, rank),
        )
        for distance in range(size)
        if distance == 0 or any(spans(reader, reader - distance) for reader in range(size))
    ]


def _blocks(queries: list[Chunk], keys: list[Chunk], visibility: Visibility) -> list[Block]:
    """Cover what one rank's queries see of one rank's keys."""
    blocks = _joined([block for rows in queries for chunk in keys if (block := _block(rows, chunk, visibility))])
    if visibility.kv_lengths is not None:
        # A slice keeps the order of the sequence, so the keys that an item has come first in it too.
        counts = [sum(len(overlap(chunk.positions, range(end))) for chunk in keys) for end in visibility.kv_lengths]
        for block in blocks:
            block.options["kv_lengths"] = [len(overlap(block.keys, range(count))) for count in counts]
    return blocks


def _block(queries: Chunk, keys: Chunk, visibility: Visibility) -> Block | None:
    """Trim two chunks to the queries that see a key and the keys that are seen."""
    lowest, highest, kv_lengths, shifts, offset = visibility
    back, ahead = lowest + min(shifts), highest + max(shifts)
    seen = overlap(keys.positions, range(queries.positions.start + back, queries.positions.stop + ahead))
    if kv_lengths is not None:
        seen = overlap(seen, range(max(kv_lengths, default=0)))
    rows = overlap(queries.positions, range(seen.start - ahead, seen.stop - back))
    if not (seen and rows):
        return None
    hides_early, hides_late = seen[0] < rows[-1] + lowest + max(shifts), seen[-1] > rows[0] + highest + min(shifts)
    options: dict[str, Any] = {}
    if hides_early or hides_late or offset is not None:
        offset = highest if offset is None else offset  # Any place within the band would do.
        window = (offset - lowest if hides_early else None, highest - offset if hides_late else None)
        offsets = [rows[0] + offset + shift - seen[0] for shift in shifts]
        options = {"q_offset": offsets if len(offsets) > 1 else offsets[0], "window": window}
    return Block(queries.local(rows), keys.local(seen), options)


def _joined(blocks: list[Block]) -> list[Block]:
    """Make one call of blocks that hide nothing and tile a rectangle, as the halves of a zigzag mostly do."""
    if not blocks or any(block.options for block in blocks):
        return blocks
    rows, keys = _hull([block.rows for block in blocks]), _hull([block.keys for block in blocks])
    is_tiled = sum(len(block.rows) * len(block.keys) for block in blocks) == len(rows) * len(keys)
    return [Block(rows, keys, {})] if is_tiled else blocks


def _spans(blocks: list[Block]) -> list[Span]:
    """Group the blocks whose keys overlap or touch, so that no key travels twice."""
    groups: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: block.keys.start):
        if not groups or all(other.keys.stop < block.keys.start for other in groups[-1]):
            groups.append([])
        groups[-1].append(block)
    hulls = [_hull([block.keys for block in group]) for group in groups]
    return [
        Span(keys, [block._replace(keys=shifted(block.keys, -keys.start)) for block in group])
        for keys, group in zip(hulls, groups, strict=True)
    ]


def _hull(ranges: list[range]) -> range:
    return range(min(part.start for part in ranges), max(part.stop for part in ranges))
