"""How closely one set of logits follows another."""

from collections.abc import Sequence

import msgspec
import numpy as np


class Agreement(msgspec.Struct, frozen=True):
    kl: float  # KL(reference || other) in nats, as a mean over positions
    top1: float  # the share of positions with the same argmax
    largest_error: float  # of any logit

    def __str__(self) -> str:
        return f"KL {self.kl:.2g}, top-1 {self.top1:.1%}, largest logit error {self.largest_error:.2g}"


def compare_logits(reference: np.ndarray, logits: np.ndarray) -> Agreement:
    """Both are [positions, vocab]."""
    divergences, errors = [], []
    for expected, actual in zip(reference, logits, strict=True):
        p, q = _log_softmax(expected), _log_softmax(actual)
        divergences.append(np.sum(np.exp(p) * (p - q)))
        errors.append(np.abs(expected - actual).max())
    top1 = np.mean(reference.argmax(-1) == logits.argmax(-1))
    return Agreement(float(np.maximum(np.mean(divergences), 0)), float(top1), float(np.max(errors)))


def shortfalls(reference: np.ndarray, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
    """How far each position's token lies below the best: 0 for the best, small in a near-tie."""
    return reference.max(-1) - reference[np.arange(len(reference)), tokens]


def perplexity(logits: np.ndarray, successors: Sequence[int]) -> float:
    losses = [-_log_softmax(row)[token] for row, token in zip(logits, successors, strict=True)]
    return float(np.exp(min(np.mean(losses), 700)))  # beyond which a float overflows


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
