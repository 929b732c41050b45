"""Quants of 3, 5 and 6 bits, stored so that they take few instructions to unpack.

A word holds four quants, one in each byte. With 5 or 6 bits, the first words of a group lie in the low
bits of the stored words, and need only a mask. The rest are spread over the top bits. Each of those is the
XOR of some shifted stored words, under one mask: packing cancels whatever else the shifts bring in.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import xor
from typing import Any

import numpy as np

from kilnlm_toolchain.weights.blocks import EACH_BYTE

_STORED = {5: 5, 6: 3}  # words in a group
# For each word that is spread: the stored word, its shift, and which of the quant's bits it settles.
_SPREAD = {
    5: (
        ((0, 5, 0b00111), (1, 2, 0b11000)),
        ((2, 5, 0b00111), (3, 2, 0b11000)),
        ((4, 5, 0b00111), (1, 4, 0b01000), (3, 3, 0b10000)),
    ),
    6: (((0, 6, 0b000011), (1, 4, 0b001100), (2, 2, 0b110000)),),
}


def unpack(bits: int, stored: Callable[[int], Any], word: int) -> Any:
    """`stored` gives words by their index: a kernel's values, or numpy's."""
    count = _STORED[bits]
    group, word = divmod(word, count + len(_SPREAD[bits]))
    if word < count:
        mixed = stored(group * count + word)
    else:
        pieces = _SPREAD[bits][word - count]
        mixed = reduce(xor, (stored(group * count + index) >> shift for index, shift, _ in pieces))
    return mixed & (2**bits - 1) * EACH_BYTE


def pack(bits: int, words: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The stored words for any number of whole groups."""
    if bits == 3:
        return [word for at in range(0, len(words), 8) for word in _pack_threes(words[at : at + 8])]
    count, result = _STORED[bits], []
    for first in range(0, len(words), count + len(_SPREAD[bits])):
        stored = list(words[first : first + count])
        for word, pieces in enumerate(_SPREAD[bits], count):
            wrong = unpack(bits, stored.__getitem__, word) ^ words[first + word]
            for index, shift, settled in pieces:
                stored[index] = stored[index] | (wrong & settled * EACH_BYTE) << shift
        result += stored
    return result


def unpack_threes(stored: Callable[[int], Any], word: int) -> Any:
    """Each of three stored words holds two words of 3-bit quants. The last two lie in the top bits."""
    if word < 6:
        return stored(word % 3) >> word // 3 * 3 & 7 * EACH_BYTE
    return stored(word - 6) >> 6 & 3 * EACH_BYTE | stored(2) >> word - 2 & 4 * EACH_BYTE


def _pack_threes(words: Sequence[np.ndarray]) -> list[np.ndarray]:
    tops = [(word & 3 * EACH_BYTE) << 6 for word in words[6:]]
    tops.append((words[6] & 4 * EACH_BYTE) << 4 | (words[7] & 4 * EACH_BYTE) << 5)
    return [words[index] | words[3 + index] << 3 | top for index, top in enumerate(tops)]
