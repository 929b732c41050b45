"""The IQ1, IQ2 and IQ3 types, widened without loss to 4.3 bits a weight.

Their blocks hold indices into large codebooks, which a kernel could only gather. But every weight is
`scale * unit * (2 * step + 1) * level`, with at most 16 levels, and those fit one byte shuffle.

    block of 256: [scale f16][for each slice, the step of each half as a nibble][for each slice, 16 bytes]

Byte j of a slice has the indices of the levels of its columns j and j + 16.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np

from kilnlm_toolchain.ir.tensors import dequantize

_ONE = np.float16(1).view(np.uint16)
_QUARTERS = np.arange(0, 16, 4, dtype=np.uint16)


def _leading_scale(words: np.ndarray) -> np.ndarray:
    """Returns each block's scale, and puts 1 in its place."""
    scales, words[:, 0] = words[:, 0].copy(), _ONE
    return scales


def _spread_scale(words: np.ndarray) -> np.ndarray:
    """The same, for a scale in the top nibbles of the last four words."""
    scales = np.bitwise_or.reduce(words[:, -4:] >> 12 << _QUARTERS, axis=1)
    words[:, -4:] = words[:, -4:] & 0x0FFF | _ONE >> _QUARTERS << 12
    return scales


@dataclass(frozen=True)
class Codebook:
    name: str
    magnitudes: tuple[int, ...]
    unit: float
    steps: Callable[[np.ndarray], np.ndarray]  # from blocks as 16-bit words
    scales: int  # steps in a slice
    take_scale: Callable[[np.ndarray], np.ndarray] = _leading_scale

    @property
    def zero(self) -> int:
        return max(self.magnitudes)

    @property
    def table(self) -> list[int]:
        """The levels, plus `zero`."""
        levels = [self.zero + sign * magnitude for sign in (-1, 1) for magnitude in self.magnitudes]
        return levels + [0] * (16 - len(levels))

    def widen(self, raw: np.ndarray) -> np.ndarray:
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]]
        words = raw.reshape(-1, block_bytes).copy().view(np.uint16)
        steps = self.steps(words).reshape(-1, 8, self.scales).repeat(2 // self.scales, 2).astype(np.uint8)
        scales = self.take_scale(words)
        values = dequantize(words.view(np.uint8), self.name).reshape(-1, 8, 2, 16)
        values /= (2 * steps[..., None] + 1) * np.float32(self.unit)
        index_of = np.zeros(2 * self.zero + 1, np.uint8)
        index_of[self.table[::-1]] = range(16)[::-1]
        indices = index_of[(values + self.zero).astype(np.uint8)]
        fields = [
            scales[:, None].view(np.uint8),
            steps[..., 0] | steps[..., 1] << 4,
            (indices[:, :, 0] | indices[:, :, 1] << 4).reshape(len(words), -1),
        ]
        return np.concatenate(fields, 1).reshape(len(raw), -1)


def _last_nibbles(count: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda words: words[:, -count // 4 :, None] >> _QUARTERS & 15


_IQ1, _IQ2 = (1, 7, 9), (8, 25, 43)
CODEBOOKS = (
    Codebook("IQ1_S", _IQ1, 1 / 8, lambda words: words[:, -8:] >> 12 & 7, 1),
    Codebook(
        "IQ1_M", _IQ1, 1 / 8, lambda words: words[:, -4:, None] >> np.arange(0, 12, 3) & 7, 2, _spread_scale
    ),
    Codebook("IQ2_XXS", _IQ2, 1 / 8, lambda words: words[:, 4::4] >> 12, 1),
    Codebook("IQ2_XS", _IQ2, 1 / 8, _last_nibbles(16), 2),
    Codebook("IQ2_S", _IQ2, 1 / 8, _last_nibbles(16), 2),
    Codebook("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, lambda words: words[:, 34::2] >> 12, 1),
    Codebook("IQ3_S", (1, 3, 5, 7, 9, 11, 13, 15), 1, _last_nibbles(8), 1),
)
