"""A table of embeddings that is indexed by hashes of a row's last tokens, and is too large to load."""

from typing import Literal, get_args

import msgspec
import numpy as np

from kilnlm_runtime.bundle.state import Count, Positive

NGramType = Literal["F32", "F16", "BF16", "Q8_0", "Q4_0", "IQ4_NL"]
NGRAM_TYPES = get_args(NGramType)
_BYTES_OF_32 = {"F32": 128, "F16": 64, "BF16": 64, "Q8_0": 34, "Q4_0": 18, "IQ4_NL": 18}


class NGrams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Its rows are in GGML's encoding. Each head has a range of them, and gives a token one.

    The heads are shared evenly among the n-grams of 2 tokens, of 3, and so on. An n-gram's hash is the
    exclusive or of each token times its multiplier, which is below 2**63.
    """

    name: str  # of the source's tensor
    rows: Positive
    columns: Positive
    type: NGramType
    multipliers: tuple[int, ...]  # for the newest token first
    starts: tuple[Count, ...]
    sizes: tuple[Positive, ...]

    @property
    def row_bytes(self) -> int:
        return self.columns * _BYTES_OF_32[self.type] // 32

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def length(self, head: int) -> int:
        """Of that head's n-grams."""
        return 2 + head * (len(self.multipliers) - 1) // len(self.sizes)

    def indices(self, recent: np.ndarray) -> np.ndarray:
        """From [row][its last tokens, newest first] to [row][head]."""
        hashes = np.bitwise_xor.accumulate(recent.astype(np.int64) * self.multipliers, axis=1)[:, 1:]
        return hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1) % self.sizes + self.starts
