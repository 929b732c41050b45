"""Holds a module's sampled tokens to the definition of each option, in float64."""

from collections.abc import Iterator, Sequence

import numpy as np

from kilnlm_runtime.bundle.abi import SamplingField
from kilnlm_runtime.engine.engine import Engine, Row
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler

LIMIT = 1e-3  # of the probability, for float32 sums over a whole vocabulary
_DRAWS = 8  # for each case
_CASES = (
    Options(temperature=1.0, seed=1),
    Options(temperature=0.8, top_k=40, seed=2),
    Options(temperature=1.2, top_p=0.9, seed=3),
    Options(temperature=1.0, min_p=0.05, repetition_penalty=1.3, seed=4),
)


def misses(engine: Engine, tokens: Sequence[int]) -> Iterator[float]:
    """For each sampled token, how far its draw lay outside its share of the probability.

    One slot gives the logits, and its twin the token, so that no position is run twice.
    """
    engine.reserve(2)
    for options in _CASES:
        sampler = Sampler(options, tokens[:1])
        for position, token in enumerate(tokens[:_DRAWS]):
            if position:
                sampler.observe(token)
            (logits,), record = engine.logits([Row(token, 0, position)]), sampler.record(1)
            chosen = engine.decode([Row(token, 1, position)], records=[record])[0, 0]
            draw = float(record.view(np.float32)[len(SamplingField)])
            start, end = _share(logits.astype(np.float64), tokens[: position + 1], options, chosen)
            yield max(start - draw, draw - end, 0.0)


def _share(logits: np.ndarray, history: Sequence[int], options: Options, token: int) -> tuple[float, float]:
    """The draws that choose `token`. Tokens lie in order of id, or with top-p, of probability."""
    seen, penalty = list(set(history)), options.repetition_penalty
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    weights = np.exp((logits - logits.max()) / options.temperature)
    order = np.argsort(-weights, kind="stable")
    ranked = weights[order]
    kept = (ranked >= options.min_p) & (ranked >= ranked[min(options.top_k, len(ranked)) - 1])
    kept &= ranked.cumsum() - ranked < options.top_p * ranked.sum() + (options.top_p == 1)
    order = order[kept] if options.top_p < 1 else np.sort(order[kept])
    if token not in order:
        return np.inf, np.inf
    end = weights[order[: np.flatnonzero(order == token)[0] + 1]].sum()
    return float((end - weights[token]) / weights[order].sum()), float(end / weights[order].sum())
