"""RoPE's frequencies, with each kind of scaling folded in."""

import math
from dataclasses import dataclass

import numpy as np

from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.hyperparameters import Hyperparameters

DEFAULT_BASE = 10000.0
LOCAL = "rope.local_frequencies"  # the name of the sliding layers' own
DIVISORS = "rope_freqs.weight"  # Llama 3's scaling
USUAL_SECTIONS = (11, 11, 10)
# YaRN keeps the pairs that turn more than 32 times in the original context, and fully slows those below 1.
YARN_FAST_TURNS, YARN_SLOW_TURNS = 32.0, 1.0


@dataclass(frozen=True, eq=False)
class Rope:
    """The frequencies become a weight, so that no RoPE base is compiled in."""

    frequencies: np.ndarray  # radians per position, for each rotated pair
    magnitude: float = 1.0  # multiplies both cos and sin
    name: str = "rope.frequencies"
    divisors: str | None = DIVISORS  # a tensor that divides the frequencies
    needs_divisors: bool = False
    long: "Rope | None" = None  # for the texts that are longer than `short_context`
    short_context: int = 0
    axes: np.ndarray | None = None  # for each pair, which of an image's time, height and width it follows


def plain_frequencies(base: float, rotated: int) -> np.ndarray:
    """For each pair among the `rotated` elements of a head."""
    return base ** (-np.arange(0, rotated, 2) / rotated)


def read_rope(keys: Hyperparameters, rotated: int, base: float, truncate: bool = True) -> Rope:
    """The scaling that the metadata asks for. `truncate` holds where it is silent."""
    frequencies, magnitude = plain_frequencies(base, rotated), keys.real("rope.scaling.attn_factor", 1.0)
    old = keys.get("rope.scaling.factor") is None
    factor = keys.scale("rope.scale_linear" if old else "rope.scaling.factor")
    kind = keys.get("rope.scaling.type", "linear")
    if kind == "linear":
        return Rope(frequencies / factor, magnitude)
    if kind == "yarn":
        slowed = _yarn_ramp(keys, len(frequencies), base, truncate)
        return Rope(frequencies * (1 - slowed + slowed / factor), magnitude * _yarn_magnitude(keys, factor))
    if kind != "none":
        keys.refuse(f"RoPE scaling of the kind {quoted(kind)} is not supported")
    return Rope(frequencies, magnitude)


def interleaved_axes(keys: Hyperparameters, pairs: int) -> np.ndarray:
    """Pairs follow time, height and width in turn, until an axis has its section. The rest follow time."""
    key = "rope.dimension_sections"
    sections = np.array(keys.array(key, 3) if keys.get(key) else USUAL_SECTIONS)
    turns, axes = np.divmod(np.arange(pairs), 3)
    return axes * (turns < sections[axes])


def original_context(keys: Hyperparameters) -> int:
    """The length that the model had before its RoPE was scaled."""
    return keys.integer("rope.scaling.original_context_length", 0, least=0) or keys.integer("context_length")


def yarn_magnitude(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))


def llama3_divisors(
    frequencies: np.ndarray, factor: float, low: float, high: float, original: int
) -> np.ndarray:
    """Llama 3's scaling, as `rope_freqs.weight` holds it. `low` and `high` count turns in `original`."""
    turns = original * frequencies / math.tau
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32)


def _yarn_ramp(keys: Hyperparameters, pairs: int, base: float, truncate: bool) -> np.ndarray:
    """How far each pair is slowed, from 0 to 1."""
    keys.expect("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    keys.expect("rope.scaling.extrapolation_factor", 1.0)

    def pair_that_turns(name: str, default: float) -> float:
        turns = keys.scale(f"rope.scaling.yarn_{name}", default)
        return pairs * math.log(original_context(keys) / (turns * math.tau), base)

    first, last = pair_that_turns("beta_fast", YARN_FAST_TURNS), pair_that_turns("beta_slow", YARN_SLOW_TURNS)
    if keys.get("rope.scaling.yarn_truncate", truncate):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - first) / max(last - first, 0.001), 0, 1)


def _yarn_magnitude(keys: Hyperparameters, factor: float) -> float:
    usual = yarn_magnitude(factor)
    # llama.cpp's converter writes two settings to this key. `attention_factor` replaces the magnitude.
    # `attn_factor` is there to cancel it, and both transformers and llama.cpp ignore that one.
    given = keys.scale("rope.scaling.yarn_attn_factor", 0.0)
    if given and not math.isclose(given * usual, 1, rel_tol=1e-4):
        return given
    return usual / yarn_magnitude(factor, keys.scale("rope.scaling.yarn_log_multiplier", 0.0))
