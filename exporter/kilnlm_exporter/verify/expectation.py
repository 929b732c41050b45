"""What a module should give for some tokens, and how far a correct one may stray from that.

Rounding moves some models a thousand times more than others, so no fixed limit both passes honest bundles and
catches faults. The limits are multiples of the error that the reference itself has when it rounds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kilnlm_exporter.models.architectures import SourceModel
from kilnlm_exporter.verify.reference import Reference
from kilnlm_toolchain.agreement import Agreement, compare_logits, shortfalls
from kilnlm_toolchain.step import CacheType
from kilnlm_toolchain.tensors import WeightSource

_LEADERS = 5  # the tokens at each position whose order rounding could plausibly change


@dataclass(frozen=True)
class Limits:
    kl: float
    logit_error: float
    near_tie: float  # the gap in logits within which either token may win

    def allow(self, found: Agreement) -> bool:
        return found.kl <= self.kl and found.largest_error <= self.logit_error

    def describe(self, found: Agreement) -> str:
        return (
            f"KL {found.kl:.2g} (limit {self.kl:.2g}), top-1 {found.top1:.1%}, "
            f"largest error {found.largest_error:.2g} (limit {self.logit_error:.2g})"
        )

    def judge_tokens(self, logits: np.ndarray, tokens: Sequence[int] | np.ndarray) -> tuple[bool, str]:
        """Whether each token is the argmax of its logits, or nearly tied with it; and the same in words."""
        gaps, best = shortfalls(logits, tokens), logits.argmax(-1)
        differing = np.flatnonzero(best != tokens)
        if not differing.size:
            return True, f"all {len(tokens)} tokens agree"
        first, limit = differing[0], self.near_tie
        return bool(gaps.max() <= limit), (
            f"{len(tokens) - differing.size} of {len(tokens)} tokens agree; "
            f"the first to differ is token {first} ({tokens[first]}, not {best[first]}); "
            f"largest gap {gaps.max():.2g} (limit {limit:.2g})"
        )


class Expectation:
    """`stored` has the model's tensors in the types that the bundle holds."""

    def __init__(
        self, model: SourceModel, stored: WeightSource, cache_type: CacheType, tokens: list[int]
    ) -> None:
        self._model, self._tokens = model, tokens
        self.exact = Reference(model.config, model.source).trace(tokens)
        self._rounded = Reference(model.config, stored, rounding=cache_type).trace(tokens)

    def limits(self) -> Limits:
        # The floor is for float32 sums in another order.
        floor = 3e-4 * float(np.abs(self.exact.logits).max())
        return self._widened(Limits(1e-6, floor, floor), self._rounded.logits)

    def limits_beside_peer(self) -> Limits:
        """Widened by llama.cpp's rounding. The constants are for its f16 attention and its GELU table."""
        rounded = Reference(self._model.config, self._model.source, rounding="f16").logits(self._tokens)
        own = self._widened(self.limits(), rounded)
        return Limits(own.kl + 1e-3, own.logit_error + 0.3, own.near_tie + 0.1)

    def _widened(self, limits: Limits, rounded: np.ndarray) -> Limits:
        exact = self.exact.logits
        noise = compare_logits(exact, rounded)
        leaders = np.array([row.argsort()[-_LEADERS:] for row in exact])
        reordering = float(np.ptp(np.take_along_axis(rounded - exact, leaders, 1), axis=1).max())
        return Limits(
            limits.kl + 8 * noise.kl,
            limits.logit_error + 6 * noise.largest_error,
            limits.near_tie + 2 * reordering,
        )

    def first_departure(self, residuals: Iterable[np.ndarray]) -> str:
        """The first part of the model whose output, in `residuals`, is further off than rounding explains."""
        layers = range(len(self._model.config.layers))
        parts = ["the embedding"] + [
            f"layer {n} ({half})" for n in layers for half in ("attention", "feed-forward")
        ]
        for part, exact, rounded, found in zip(
            parts, self.exact.residuals, self._rounded.residuals, residuals, strict=True
        ):
            if (
                not _relative_error(exact, found) <= 2.5 * _relative_error(exact, rounded) + 1e-4
            ):  # NaN departs
                return part
        return "the output head"


def _relative_error(exact: np.ndarray, found: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.mean(np.linalg.norm(found - exact, axis=1) / (np.linalg.norm(exact, axis=1) + 1e-30)))
