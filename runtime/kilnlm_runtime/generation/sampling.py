"""Chooses a token from logits: bias and penalties, then temperature, top-k, top-p and min-p.

Custom kernels make the choice in the module, from `Sampler.record`. Stock kernels leave it to the host.
"""

import math
import struct
from array import array
from collections import deque
from collections.abc import Sequence
from itertools import islice

import numpy as np

from kilnlm_runtime.bundle.abi import COLDEST
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.results import TokenLogprob

_LAST_DRAW = 1 - 2**-24  # the largest float32 under 1


class Sampler:
    """For one sequence: it is told of each token that is chosen, here or in the module."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._random = np.random.default_rng(None if options.seed is None else options.seed % (1 << 64))
        self._draws: deque[float] = deque()  # for the coming tokens: the same, wherever they are chosen
        self._history, self._prompt_length = array("i", prompt), len(prompt)
        self._penalises = any(
            (options.repetition_penalty != 1, options.presence_penalty, options.frequency_penalty)
        )
        self.forgets = self._penalises and bool(options.penalty_window)  # which a module's steps cannot

    def __call__(self, logits: np.ndarray) -> int:
        options, logits = self._options, self._penalised(logits)
        if options.temperature < COLDEST:
            return int(logits.argmax())
        tokens = np.arange(len(logits))
        if 0 < options.top_k < len(logits):
            tokens = tokens[logits >= np.partition(logits, -options.top_k)[-options.top_k]]
        weights = np.exp((logits[tokens] - logits.max()) * (1 / options.temperature))
        kept = weights >= options.min_p
        # A module counts the draw from the likeliest token if it has ranked them, and else in order of id.
        if options.top_p < 1 or (options.min_p and options.top_k):
            order = np.argsort(-weights, kind="stable")
            tokens, weights = tokens[order], weights[order]
            totals = weights.cumsum(dtype=np.float64)
            kept = kept[order] & (np.arange(len(order)) <= totals.searchsorted(options.top_p * totals[-1]))
        totals = weights[kept].cumsum(dtype=np.float64)
        return int(tokens[kept][totals.searchsorted(self._coming_draws(1)[0] * totals[-1], "right")])

    def record(self, steps: int, ahead: Sequence[int] = ()) -> np.ndarray:
        """What a module needs to choose the next `steps` tokens, as `abi.SamplingField` lays it out.

        They follow the tokens `ahead`, as if those had been observed.
        """
        options, biases = self._options, self._options.logit_bias
        history, prompt_length = self._recent(ahead) if self._penalises else (array("i"), 0)
        amounts = (options.temperature, options.top_p, options.min_p, options.repetition_penalty)
        penalties = (options.presence_penalty, options.frequency_penalty)
        counts = (min(options.top_k, 1 << 30), prompt_length, len(history), len(biases))
        draws = (min(draw, _LAST_DRAW) for draw in self._coming_draws(len(ahead) + steps)[-steps:])
        words = struct.pack(f"<6f4i{steps}f", *amounts, *penalties, *counts, *draws) + history.tobytes()
        return np.frombuffer(words + b"".join(struct.pack("<if", *bias) for bias in biases.items()), np.int32)

    def observe(self, token: int) -> None:
        self._coming_draws(1)
        self._draws.popleft()
        self._history.append(token)

    def _recent(self, ahead: Sequence[int] = ()) -> tuple[array, int]:
        """The tokens that the penalties see, and how many of them are the prompt's."""
        history = self._history + array("i", ahead)
        start = max(len(history) - (self._options.penalty_window or len(history)), 0)
        return history[start:], max(self._prompt_length - start, 0)

    def _coming_draws(self, count: int) -> list[float]:
        self._draws.extend(self._random.random(max(count - len(self._draws), 0)).tolist())
        return list(islice(self._draws, count))

    def _penalised(self, logits: np.ndarray) -> np.ndarray:
        recent, prompt_length = self._recent()
        options, history, logits = self._options, np.array(recent, int), logits.copy()
        seen, penalty = logits[history], options.repetition_penalty
        logits[history] = np.where(seen > 0, seen / penalty, seen * penalty)
        chosen, counts = np.unique(history[prompt_length:], return_counts=True)
        logits[chosen] -= options.frequency_penalty * counts + options.presence_penalty
        logits[list(options.logit_bias)] += list(options.logit_bias.values())
        return logits


def log_probabilities(logits: np.ndarray, token: int, alternatives: int) -> TokenLogprob:
    best, count = float(logits.max()), min(alternatives, len(logits))
    log_total = best + math.log(np.exp(logits - best).sum())
    top = (logits >= np.partition(logits, -count)[-count]).nonzero()[0] if count else np.empty(0, int)
    top = top[np.argsort(-logits[top], kind="stable")[:count]]
    pairs = zip(top.tolist(), logits[top].tolist(), strict=True)
    return TokenLogprob(token, float(logits[token]) - log_total, tuple((t, v - log_total) for t, v in pairs))
