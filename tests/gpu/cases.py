"""The models of the GPU suite. Between them they reach every format, op variant and kernel."""

from dataclasses import dataclass, field

from scripts.presets import Preset, write_preset
from tests.support.tiny_models import PROJECTIONS

MIXED_QUANTS = {
    "attn_k": "Q8_0",
    "attn_v": "Q6_K",
    "attn_output": "Q5_0",
    "ffn_up": "Q4_0",
    "token_embd": "Q6_K",
}
MIXED_FLOATS = {"attn_k": "F16", "attn_v": "F32", "ffn_down": "F16", "token_embd": "F16"}


@dataclass(frozen=True)
class Case:
    model: dict | None  # arguments of write_tiny; None for the trained stories260K
    level: int | None = None  # of the module; by default, that of the GPU
    rules: list = field(default_factory=list)
    options: dict = field(default_factory=dict)  # of kilnlm.export
    in_transformers: bool = False


def _model(architecture="llama", **arguments):
    return {"architecture": architecture, "context": 768, "vocab": 301} | arguments


_K_QUANTS = _model(type="Q4_K", types=MIXED_QUANTS, width=256, ffn_width=4352, heads=8, tied=True, depth=1)
# Neither 172 nor 100 suits a tile, and only 60 elements of each head rotate.
_AWKWARD = _model(
    "qwen2", width=172, ffn_width=1100, heads=3, kv_heads=1, head_size=100, keys={"rope.dimension_count": 60}
)

CASES = {
    "trained": Case(None, options={"context": 768}, in_transformers=True),
    "k_quants": Case(_K_QUANTS, rules=[{"use": {"inputs": "streamed", "splits": 4}}], in_transformers=True),
    # Wide enough for one row to take the bare codes of each format.
    "wide": Case(_K_QUANTS | {"width": 2048, "ffn_width": 256, "head_size": 32, "vocab": 2500}),
    "bf16": Case(
        _model(type="BF16", width=576, ffn_width=2112, heads=9, kv_heads=3, depth=1),
        rules=[{"n": 4224, "use": {"inputs": "streamed"}}],
        in_transformers=True,
    ),
    "awkward": Case(
        _AWKWARD | {"type": "BF16", "types": MIXED_FLOATS, "biases": PROJECTIONS},
        rules=[{"m": "9+", "use": {"gemm": "128", "strips": 2}}],
        options={"cache_type": "f16"},
    ),
    "gemma": Case(
        _model(
            "gemma3",
            type="Q8_0",
            width=96,
            head_size=256,
            heads=2,
            kv_heads=1,
            depth=6,
            context=520,
            keys={"attention.sliding_window": 5},
        ),
        rules=[{"use": {"team": 32, "tile": 128}}, {"k": 512, "use": {"team": 128, "tile": 64}}],
    ),
    "per_op": Case(
        _model("smollm3", type="Q5_0", depth=4, heads=32, kv_heads=4, head_size=16),
        rules=[{"use": {"launch": "per_op", "gemm": "direct", "team": 64}}],
    ),
    "sm_80": Case(_K_QUANTS | {"architecture": "qwen3", "head_size": 128}, level=80),
    "sm_70": Case(
        _AWKWARD | {"type": "BF16", "width": 256, "types": {"ffn_up": "Q4_K", "output": "Q6_K"}}, level=70
    ),
}


_LFM2 = {"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3}
# Those of test_families.py, each with what writes its file.
FAMILIES = {
    "lfm2": lambda path: write_preset(
        Preset(301, 512, 3, 288, 96, 4, 2, 1e3, True, 0, "lfm2", _LFM2), "q8_0", path
    ),
}
