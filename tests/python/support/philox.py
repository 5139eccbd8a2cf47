"""Philox-4x32 and the two dropout rules, in NumPy."""

import math

import numpy as np

LOW = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)


def philox(counter, key, rounds=10):
    """The four output words for four counter words (numbers or arrays) and two key words."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for step in range(rounds):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        key_low = np.uint64((key[0] + step * 0x9E3779B9) % 2**32)
        key_high = np.uint64((key[1] + step * 0xBB67AE85) % 2**32)
        a, b, c, d = (second >> HALF) ^ b ^ key_low, second & LOW, (first >> HALF) ^ d ^ key_high, first & LOW
    return np.stack([a, b, c, d], axis=-1)


def numbers_of(dropout):
    """p rounded to f32, and the seed and the offset as unsigned numbers."""
    p, seed, offset = (np.asarray(value).item() for value in (dropout.p, dropout.seed, dropout.offset))
    return float(np.float32(p)), seed % 2**64, offset % 2**64


def words_at(dropout, indices, rounds):
    _, seed, offset = numbers_of(dropout)
    return philox((offset % 2**32, offset >> 32, indices & LOW, indices >> HALF), (seed % 2**32, seed >> 32), rounds)


def kept(dropout, starts, count):
    """Whether softmax keeps each of `count` elements from each of `starts` on. The starts are multiples of 4."""
    p = numbers_of(dropout)[0]
    blocks = np.asarray(starts, np.uint64)[..., None] + np.arange(0, count, 4, dtype=np.uint64)
    words = words_at(dropout, blocks, 10)
    words = words.reshape(*blocks.shape[:-1], 4 * blocks.shape[-1])[..., :count]
    return (words > math.floor(p * (2**32 - 1))) | (p == 0)


def weight_rate(dropout):
    """The probability with which attention drops a weight."""
    p = numbers_of(dropout)[0]
    if 1 / 32 <= p <= 31 / 32:
        return math.floor(256 * p + 0.5) / 256
    return p if p in (0, 1) else min(max(math.floor(65536 * p + 0.5), 1), 65535) / 65536


def drawn_bytes(dropout, blocks):
    """The 16 bytes of each block. Bit m of byte n is bit 16 m + n of its four words."""
    bits = np.unpackbits(words_at(dropout, blocks, 7).astype("<u4").view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(bits.reshape(*blocks.shape, 8, 16), axis=-2, bitorder="little")[..., 0, :].astype(np.int32)


def weight_factors(dropout, shape, first_item=0):
    """What dropout multiplies attention's weights by."""
    rate = weight_rate(dropout)
    return kept_weights(dropout, shape, first_item) * (1 / (1 - rate) if rate < 1 else 0)


def kept_weights(dropout, shape, first_item=0):
    """The mask of attention weights of shape (B, Hq, Tq, Tk)."""
    batch, heads, queries, keys = shape
    head = np.arange(first_item * heads, (first_item + batch) * heads, dtype=np.uint64).reshape(batch, heads, 1)
    rows = (head * np.uint64(2**22) + np.arange(queries, dtype=np.uint64)) * np.uint64(2**22)
    blocks = rows[..., None] + np.arange(0, keys, 16, dtype=np.uint64)
    draws = 256 * drawn_bytes(dropout, blocks) + drawn_bytes(dropout, blocks + np.uint64(1))
    return draws.reshape(*rows.shape, 16 * blocks.shape[-1])[..., :keys] >= 65536 * weight_rate(dropout)
