"""What a module should give for some tokens, and how far a correct one may stray from that.

Rounding moves some models a thousand times more than others, so no fixed limit both passes honest bundles and
catches faults. The limits are multiples of the reference's error when it rounds as the backend does.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import msgspec
import numpy as np

from kilnlm_exporter.bundling.precision import StoredSource
from kilnlm_exporter.models.architectures import SourceModel
from kilnlm_exporter.verify.reference import Reference
from kilnlm_exporter.verify.rounding import round_inputs
from kilnlm_toolchain.backends.interface import Rounding
from kilnlm_toolchain.ir.step import CacheType, Index, Route
from kilnlm_toolchain.ir.tensors import WeightSource

_LEADERS = 5  # the tokens at each position whose order rounding could plausibly change
# A near-tie in a router or an indexer can fall either way, in two implementations that are both right.
_REROUTED_SHARE = 0.25


class Errors(msgspec.Struct, frozen=True):
    """Of logits."""

    typical: float  # the deviation of one position's errors, as the median over positions
    largest: float  # of any logit


class Comparison(msgspec.Struct, frozen=True):
    positions: int
    found: Errors
    limit: Errors

    @property
    def share(self) -> float:
        """Of the nearer limit."""
        return max(self.found.typical / self.limit.typical, self.found.largest / self.limit.largest)

    def __str__(self) -> str:
        return (
            f"typical error {self.found.typical:.2g} (limit {self.limit.typical:.2g}), "
            f"largest {self.found.largest:.2g} (limit {self.limit.largest:.2g})"
        )


class Expectation:
    """For the given `positions` of `tokens`. `stored` has the tensors in the types that the bundle holds."""

    def __init__(
        self,
        model: SourceModel,
        stored: WeightSource,
        cache_type: CacheType,
        rounding: Rounding,
        tokens: list[int],
        positions: Sequence[int],
        drafts: Sequence[range] = (),
    ) -> None:
        self._model, self._slack, self.tokens, self.positions = model, rounding.slack, tokens, positions
        self.drafts = drafts
        chooses = any(isinstance(op, Route | Index) for op in model.ops)
        self._quantile = 1 - _REROUTED_SHARE if chooses else 1.0
        if rounding.exact_types:
            stored = StoredSource(stored, rounding.exact_types, expand=rounding.expand)
        self._exact = Reference(model.config, model.source).trace(tokens, positions, drafts=drafts)
        noisy = Reference(
            model.config, stored, rounding=cache_type, round_input=partial(round_inputs, rounding)
        )
        self._rounded = noisy.trace(tokens, positions, drafts=drafts)
        self._noise = self._rounded.logits - self._exact.logits

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self._exact.logits).all())

    def logits(self, positions: Sequence[int]) -> np.ndarray:
        return self._exact.logits[self._rows(positions)]

    def allow_for_peer(self) -> None:
        """Add llama.cpp's own rounding. The constant is for its f16 attention and its GELU table."""
        theirs = Reference(self._model.config, self._model.source, rounding="f16")
        noise = theirs.trace(self.tokens, self.positions).logits - self._exact.logits
        self._noise = self._noise + noise + 3e-3 * self._exact.logits

    def compare(
        self, positions: Sequence[int], logits: np.ndarray, wanted: np.ndarray | None = None
    ) -> Comparison:
        """With the reference's logits, unless others are `wanted`."""
        errors = logits - (self.logits(positions) if wanted is None else wanted)
        return self._compared(errors, self._noise[self._rows(positions)], self._noise, len(positions))

    def compare_drafts(self, logits: np.ndarray) -> Comparison:
        """The rows of one draft err together, so they count as one."""
        noise = self._rounded.drafts - self._exact.drafts
        return self._compared(logits - self._exact.drafts, noise, noise, len(self.drafts))

    def near_ties(self, gaps: np.ndarray) -> tuple[bool, str]:
        """Whether tokens that lie `gaps` below the best could win by rounding; and the same in words."""
        runs = self._exact.logits, self._rounded.logits  # rounding can lift a token from far below
        leaders = np.hstack([np.argpartition(logits, -_LEADERS)[:, -_LEADERS:] for logits in runs])
        limit = 1.25 * self._slack * np.ptp(np.take_along_axis(self._noise, leaders, 1), axis=1).max()
        gap = np.quantile(gaps, self._quantile, method="lower")
        name = "largest gap" if self._quantile == 1 else "largest gap outside the worst quarter"
        return bool(gap <= limit), f"{name} {gap:.2g} (limit {limit:.2g})"

    def first_departure(self, residuals: Iterable[np.ndarray]) -> str:
        """The first part of the model whose output, in `residuals`, is further off than rounding explains."""
        for part, exact, rounded, found in zip(
            self._exact.parts, self._exact.residuals, self._rounded.residuals, residuals, strict=True
        ):
            with np.errstate(all="ignore"):
                error, noise = (
                    np.linalg.norm(each - exact, axis=1) / (np.linalg.norm(exact, axis=1) + 1e-30)
                    for each in (found, rounded)
                )
            typical = np.median(error) <= 1.2 * self._slack * np.median(noise) + 1e-5
            largest = np.quantile(error, self._quantile) <= 3 * self._slack * noise.max() + 1e-5
            if not (typical and largest):  # NaN departs too
                return part
        return "the output head"

    def _compared(
        self, errors: np.ndarray, noise: np.ndarray, all_noise: np.ndarray, count: int
    ) -> Comparison:
        typical = self._errors(noise).typical
        typical *= self._slack * (1 + 2 / np.sqrt(count))  # a median of few positions varies more
        largest = 3 * self._slack * self._errors(all_noise).largest
        floor = 1e-7 * float(np.abs(self._exact.logits).max()) + 1e-30
        return Comparison(len(errors), self._errors(errors), Errors(float(typical) + floor, largest + floor))

    def _rows(self, positions: Sequence[int]) -> np.ndarray:
        return np.searchsorted(self.positions, positions)

    def _errors(self, errors: np.ndarray) -> Errors:
        largest = np.quantile(np.abs(errors).max(1), self._quantile, method="lower")
        return Errors(float(np.median(errors.std(1))), float(largest))
