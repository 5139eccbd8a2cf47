"""Philox-4x32-10 and the dropout rule, in NumPy."""

import math

import numpy as np

LOW = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)


def philox(counter, key):
    """The four output words for four counter words (numbers or arrays) and two key words."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for step in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        key_low = np.uint64((key[0] + step * 0x9E3779B9) % 2**32)
        key_high = np.uint64((key[1] + step * 0xBB67AE85) % 2**32)
        a, b, c, d = (second >> HALF) ^ b ^ key_low, second & LOW, (first >> HALF) ^ d ^ key_high, first & LOW
    return np.stack([a, b, c, d], axis=-1)


def numbers_of(dropout):
    """p rounded to f32, and the seed and the offset as unsigned numbers."""
    p, seed, offset = (np.asarray(value).item() for value in (dropout.p, dropout.seed, dropout.offset))
    return float(np.float32(p)), seed % 2**64, offset % 2**64


def kept(dropout, starts, count):
    """Whether each of `count` elements from each of `starts` on is kept. The starts are multiples of 4."""
    p, seed, offset = numbers_of(dropout)
    blocks = np.asarray(starts, np.uint64)[..., None] + np.arange(0, count, 4, dtype=np.uint64)
    words = philox((offset % 2**32, offset >> 32, blocks & LOW, blocks >> HALF), (seed % 2**32, seed >> 32))
    words = words.reshape(*blocks.shape[:-1], 4 * blocks.shape[-1])[..., :count]
    return (words > math.floor(p * (2**32 - 1))) | (p == 0)


def kept_weights(dropout, shape, first_item=0):
    """The mask of attention weights of shape (B, Hq, Tq, Tk)."""
    batch, heads, queries, keys = shape
    head = np.arange(first_item * heads, (first_item + batch) * heads, dtype=np.uint64).reshape(batch, heads, 1)
    return kept(dropout, (head * np.uint64(2**22) + np.arange(queries, dtype=np.uint64)) * np.uint64(2**22), keys)
