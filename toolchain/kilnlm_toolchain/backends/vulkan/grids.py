"""IQ1, IQ2 and IQ3, in as many bits as their files have. `weights.grids` says what the parts mean.

block of 32, as bits: [the index of each point in the type's grid][flags][a step, or one for each half]
"""

import numpy as np

from kilnlm_toolchain.weights.grids import GRIDS, Parts, points


def words(type: str) -> list[int]:
    """Two points in each. Byte i has coordinate i of each of their quads, the first lowest."""
    width = GRIDS[type].coordinate_bits
    quads = points(type).reshape(-1, 8 // width, 4)
    return (quads << np.arange(0, 8, width)[:, None] + np.arange(0, 32, 8)).sum((1, 2)).tolist()


def block_bits(type: str, parts: Parts) -> np.ndarray:
    """As [256 weights, block, bit]."""
    grid, flags = GRIDS[type], np.unpackbits(parts.flags, axis=2, bitorder="little")
    flags = flags[..., np.arange(32) % 8 < 7] if grid.flags == 28 else flags[..., :: 32 // grid.flags]
    return np.concatenate(
        [_bits(parts.indices, grid.index_bits), flags, _bits(parts.steps, grid.step_bits)], 2
    )


def _bits(values: np.ndarray, width: int) -> np.ndarray:
    bits = np.unpackbits(values[..., None].view(np.uint8), axis=3, count=width, bitorder="little")
    return bits.reshape(*values.shape[:2], -1)
