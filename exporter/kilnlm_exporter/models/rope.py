"""RoPE's frequencies, with each kind of scaling folded in."""

import math

import numpy as np

from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.hyperparameters import Hyperparameters

DEFAULT_BASE = 10000.0
# YaRN keeps the pairs that turn more than 32 times in the original context, and fully slows those below 1.
_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32.0, 1.0


def plain_frequencies(base: float, rotated: int) -> np.ndarray:
    """Radians per position, for each pair among the `rotated` elements of a head."""
    return base ** (-np.arange(0, rotated, 2) / rotated)


def scaled_frequencies(values: Hyperparameters, rotated: int, context: int) -> tuple[np.ndarray, float]:
    """The frequencies that the metadata asks for, and the factor that its scaling puts on cos and sin."""
    base = values.real("rope.freq_base", DEFAULT_BASE, above=1.0)
    frequencies = plain_frequencies(base, rotated)
    key = "rope.scale_linear" if values.get("rope.scaling.factor") is None else "rope.scaling.factor"
    factor = values.real(key) if values.get(key) else 1.0
    kind = values.get("rope.scaling.type", "linear")
    if kind == "linear":
        return frequencies / factor, 1.0
    if kind == "yarn":
        return _yarn(values, frequencies, base, factor, context)
    if kind != "none":
        values.problems.append(f"RoPE scaling of the kind {quoted(kind)} is not supported")
    return frequencies, 1.0


def _yarn(
    values: Hyperparameters, frequencies: np.ndarray, base: float, factor: float, context: int
) -> tuple[np.ndarray, float]:
    # llama.cpp ignores these keys for our architectures, so no result with them could be checked.
    values.expect("rope.scaling.yarn_beta_fast", _YARN_FAST_TURNS)
    values.expect("rope.scaling.yarn_beta_slow", _YARN_SLOW_TURNS)
    values.expect("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    values.expect("rope.scaling.yarn_attn_factor", 1.0)
    values.expect("rope.scaling.yarn_log_multiplier", 0.0)
    original = values.integer("rope.scaling.original_context_length", 0, least=0) or context
    pairs = len(frequencies)

    def pair_that_turns(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau), base)

    first = max(math.floor(pair_that_turns(_YARN_FAST_TURNS)), 0)
    last = min(math.ceil(pair_that_turns(_YARN_SLOW_TURNS)), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / max(last - first, 0.001), 0, 1)
    return frequencies * (1 - slowed + slowed / factor), 1 + 0.1 * math.log(max(factor, 1))


def llama3_divisors(
    frequencies: np.ndarray, factor: float, low: float, high: float, original: int
) -> np.ndarray:
    """Llama 3's scaling, as `rope_freqs.weight` holds it. `low` and `high` count turns in `original`."""
    turns = original * frequencies / math.tau
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32)
