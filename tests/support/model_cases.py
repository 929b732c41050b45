"""Tiny models that between them have every architecture and quirk, as arguments of `write_tiny`.

Compiling is slow, so most cases keep the default shapes and share one module.
"""

import gguf
import numpy as np

from kilnlm_exporter.models.problems import can_dequantize
from kilnlm_toolchain.backends.cpu.formats import FORMATS
from tests.support.tiny_models import PROJECTIONS

EVERY_TYPE = [type.name for type in gguf.GGMLQuantizationType if can_dequantize(type.name)]
# The CPU's formats, with two standing for the seven that look up points.
KERNEL_TYPES = [type for type in FORMATS if type not in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S")]
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 512}
# An odd vocabulary whose logits are all negative: a row that was added for tiling would win.
_QWEN2 = {"architecture": "qwen2", "vocab": 259, "tensors": {"output.bias": np.linspace(-21, -20, 259)}}
_LARGE_BIASES = {f"blk.0.attn_{name}.bias": lambda usual: usual + 300 for name in "qk"}
_GEMMA3 = {"architecture": "gemma3", "depth": 6, "head_size": 24, "tied": True}
_GEMMA3_KEYS = {"attention.sliding_window": 4, "rope.dimension_count": 12, "rope.freq_base": 1e6}

CASES = {
    "llama": {},
    "another RoPE base": {"keys": {"rope.freq_base": 50.0}},
    "no RoPE base": {"keys": {"rope.freq_base": None}},
    "Llama 3 scaling": {"tensors": {"rope_freqs.weight": np.linspace(1, 32, 8)}},
    "linear scaling": {"keys": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
    "linear scaling under the old key": {"keys": {"rope.scale_linear": 4.0}},
    "a factor without scaling": {"keys": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}},
    "uniform arrays": {"keys": {"attention.head_count_kv": [2, 2], "feed_forward_length": [96, 96]}},
    "a window key that llama ignores": {"keys": {"attention.sliding_window": 4}},
    **{f"alignment {size}": {"metadata": {"general.alignment": size}} for size in (16, 64, 4096)},
    "seven biases, YaRN, tied, heads of 100, no KV head count": {
        **{"biases": PROJECTIONS, "tied": True, "head_size": 100, "heads": 3, "kv_heads": 3},
        **{"width": 70, "ffn_width": 51, "keys": YARN | {"attention.head_count_kv": None}},
    },
    "qwen2": _QWEN2,
    "qwen2 with biases near 300": _QWEN2 | {"tensors": _QWEN2["tensors"] | _LARGE_BIASES},
    "qwen3": {"architecture": "qwen3", "head_size": 32, "kv_heads": 1},
    "smollm3": {"architecture": "smollm3", "depth": 5},
    "gemma3, partly rotated": _GEMMA3 | {"keys": _GEMMA3_KEYS},
    "gemma3 with a local base and scaling": _GEMMA3
    | {"keys": _GEMMA3_KEYS | {"rope.freq_base_swa": 30.0, "rope.scaling.factor": 8.0}},
}


def logit_tolerance(case):
    """For F32 models, whose logits have a deviation near 2. llama.cpp takes GELU from a table of f16."""
    return 2e-2 if case.get("architecture") == "gemma3" else 1e-3
