"""What a job makes of the model's output at each of its prompt's positions."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from kilnlm_runtime.generation.results import TokenLogprob
from kilnlm_runtime.generation.sampling import log_probabilities


class Scores:
    """The log-probability of each token but the first."""

    reads: Literal["logits"] = "logits"

    def __init__(self, prompt: Sequence[int], alternatives: int) -> None:
        self._prompt, self._alternatives = prompt, alternatives
        self.logprobs: list[TokenLogprob] = []

    def add(self, start: int, logits: np.ndarray) -> None:
        for row, token in zip(logits, self._prompt[start + 1 :], strict=False):
            self.logprobs.append(log_probabilities(row, token, self._alternatives))


class Embedding:
    reads: Literal["hidden"] = "hidden"

    def __init__(self, length: int, pooling: str) -> None:
        self._pooled = {"mean": range(length), "cls": range(1), "last": range(length - 1, length)}[pooling]
        self._sum = np.zeros(1)

    def add(self, start: int, hidden: np.ndarray) -> None:
        rows = hidden[max(self._pooled.start - start, 0) : max(self._pooled.stop - start, 0)]
        self._sum = self._sum + rows.sum(0, np.float64)

    def vector(self, dimensions: int | None = None) -> np.ndarray:
        """Float32, of unit length."""
        kept = self._sum[:dimensions]
        return (kept / (np.linalg.norm(kept) or 1)).astype(np.float32)


class Encoded(Embedding):
    """An encoder's module does the pooling, and gives one row."""

    def __init__(self, second: int) -> None:
        """So many of the last tokens are of the second segment."""
        super().__init__(1, "cls")
        self.second = second

    @property
    def score(self) -> float:
        return float(self._sum[0])
