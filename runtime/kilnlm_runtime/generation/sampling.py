"""Chooses a token from logits: bias and penalties, then temperature, top-k, top-p and min-p.

A small model's whole step takes about as long as one argsort of its logits, so nothing here sorts more than
a few candidates, and `exp` runs over the whole vocabulary only when every token's weight matters.
A module makes the same choices itself, from `Sampler.record`.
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
_BLOCK = 256  # tokens whose weights are summed together, to spare a running sum over all of them


class Sampler:
    """For one sequence: it is told of each token that is chosen, here or in the module."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._random = np.random.default_rng(None if options.seed is None else options.seed % (1 << 64))
        self._draws: deque[float] = deque()  # for the coming tokens: the same, wherever they are chosen
        self._history, self._prompt_length = array("i", prompt), len(prompt)
        self._repeated = _Tally() if options.repetition_penalty != 1 else None
        self._counts_tokens = bool(options.presence_penalty or options.frequency_penalty)
        self._chosen: set[int] = set()
        self._offsets = _Tally()
        for token, bias in options.logit_bias.items():
            self._offsets.add(token, bias)
        if self._repeated is not None:
            for token in set(prompt):
                self._repeated.add(token, 0)

    def __call__(self, logits: np.ndarray) -> int:
        logits = self._penalised(logits)
        if self._options.temperature < COLDEST:
            return int(logits.argmax())
        return self._sample(logits, self._coming_draws(1)[0])

    def record(self, steps: int, ahead: Sequence[int] = ()) -> np.ndarray:
        """What a module needs to choose the next `steps` tokens, as `abi.SamplingField` lays it out.

        They follow the tokens `ahead`, as if those had been observed.
        """
        options, biases = self._options, self._options.logit_bias
        penalised = self._repeated is not None or self._counts_tokens
        history = self._history + array("i", ahead) if penalised else array("i")
        amounts = (options.temperature, options.top_p, options.min_p, options.repetition_penalty)
        penalties = (options.presence_penalty, options.frequency_penalty)
        counts = (min(options.top_k, 1 << 30), self._prompt_length, len(history), len(biases))
        draws = (min(draw, _LAST_DRAW) for draw in self._coming_draws(len(ahead) + steps)[-steps:])
        words = struct.pack(f"<6f4i{steps}f", *amounts, *penalties, *counts, *draws) + history.tobytes()
        return np.frombuffer(words + b"".join(struct.pack("<if", *bias) for bias in biases.items()), np.int32)

    def observe(self, token: int) -> None:
        options = self._options
        self._coming_draws(1)
        self._draws.popleft()
        self._history.append(token)
        if self._repeated is not None:
            self._repeated.add(token, 0)
        if self._counts_tokens:
            first_time = token not in self._chosen
            self._offsets.add(token, -options.frequency_penalty - options.presence_penalty * first_time)
            self._chosen.add(token)

    def _coming_draws(self, count: int) -> list[float]:
        self._draws.extend(self._random.random(max(count - len(self._draws), 0)).tolist())
        return list(islice(self._draws, count))

    def _penalised(self, logits: np.ndarray) -> np.ndarray:
        if not self._repeated and not self._offsets:
            return logits
        logits = logits.copy()
        if self._repeated:
            tokens, penalty = self._repeated.tokens, self._options.repetition_penalty
            seen = logits[tokens]
            logits[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self._offsets:
            logits[self._offsets.tokens] += self._offsets.amounts
        return logits

    def _sample(self, logits: np.ndarray, draw: float) -> int:
        options = self._options
        temperature, best = options.temperature, float(logits.max())
        tokens = None  # those still in play, if not all
        if 0 < options.top_k < len(logits):
            tokens = _at_least_kth(logits, options.top_k)
        elif options.min_p and options.top_p == 1:
            tokens = (logits >= best + temperature * math.log(options.min_p)).nonzero()[0]
        weights = (logits if tokens is None else logits[tokens]) - best
        weights *= 1 / temperature
        np.exp(weights, out=weights)
        if options.top_p < 1 or (options.min_p and options.top_k):
            choice = _draw_from_top(weights, options.top_p, options.min_p, draw)
        else:
            choice = _draw(weights, draw)
        return int(choice if tokens is None else tokens[choice])


def log_probabilities(logits: np.ndarray, token: int, alternatives: int) -> TokenLogprob:
    best = float(logits.max())
    log_total = best + math.log(np.exp(logits - best).sum())
    top = _at_least_kth(logits, min(alternatives, len(logits))) if alternatives else np.empty(0, int)
    top = top[np.argsort(-logits[top], kind="stable")[:alternatives]]
    pairs = zip(top.tolist(), logits[top].tolist(), strict=True)
    return TokenLogprob(token, float(logits[token]) - log_total, tuple((t, v - log_total) for t, v in pairs))


class _Tally:
    """A number for each of a growing set of tokens, in arrays that index logits directly."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._tokens, self._amounts = np.zeros(64, np.intp), np.zeros(64, np.float32)

    def __len__(self) -> int:
        return len(self._places)

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens[: len(self)]

    @property
    def amounts(self) -> np.ndarray:
        return self._amounts[: len(self)]

    def add(self, token: int, amount: float) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._tokens):
            self._tokens, self._amounts = np.pad(self._tokens, (0, place)), np.pad(self._amounts, (0, place))
        self._tokens[place] = token
        self._amounts[place] += amount


def _at_least_kth(logits: np.ndarray, k: int) -> np.ndarray:
    """The tokens of the k largest logits, and any that tie with the last."""
    # The kth largest of a sample is a floor for the true one, and few logits lie above it.
    sample = logits[: max(len(logits) // 16, k)]
    tokens = (logits >= np.partition(sample, -k)[-k]).nonzero()[0]
    candidates = logits[tokens]
    return tokens[candidates >= np.partition(candidates, -k)[-k]]


def _draw(weights: np.ndarray, draw: float) -> int:
    """The index in whose share of the total weight `draw`, from [0, 1), falls."""
    start = 0
    if len(weights) > 8 * _BLOCK:
        block, draw = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), draw)
        start = block * _BLOCK
        weights = weights[start : start + _BLOCK]
    return start + _locate(weights, draw)[0]


def _locate(weights: np.ndarray, draw: float) -> tuple[int, float]:
    """As `_draw`, and also how far into that index's share the draw fell."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(draw, 1 - 1e-12) * totals[-1]
    index = int(totals.searchsorted(target, "right"))
    return index, 1 - (totals[index] - target) / weights[index]


def _draw_from_top(weights: np.ndarray, top_p: float, min_p: float, draw: float) -> int:
    """Draws among the fewest heaviest weights that hold `top_p` of the total. The heaviest of all is 1."""
    total = float(weights.sum())
    # All the weights under the last floor together hold less than 1 - top_p. The first usually suffices.
    surely_out = (1 - top_p) * total / len(weights)
    for floor in (64 * surely_out, surely_out):
        indices = (weights >= max(min(floor, 1), min_p, 1e-30)).nonzero()[0]
        kept = weights[indices]
        ranked = np.sort(kept)[::-1]
        totals = ranked.cumsum(dtype=np.float64)
        if totals[-1] >= top_p * total or floor <= min_p:
            break
    last = min(int(totals.searchsorted(top_p * total)), len(totals) - 1)
    rank = min(int(totals.searchsorted(draw * totals[last], "right")), last)
    # Equal weights take their ranks in order of index.
    equals = indices[kept == ranked[rank]]
    return int(equals[0] if len(equals) == 1 else equals[rank - np.count_nonzero(kept > ranked[rank])])
