"""Gemma 4's text model. Beyond Gemma 3, it has larger heads in the layers that see everything.

Its last layers may read earlier ones' keys and values. Each layer may have its own embedding, or experts.
"""

import math
from typing import Any, ClassVar

import msgspec
import numpy as np

from kilnlm_exporter.models.families.gemma2 import Gemma2, GemmaConfig
from kilnlm_exporter.models.family import Checkpoints, Stream
from kilnlm_exporter.models.hf_config import HFConfig, Keys, RopeParameters, expert_keys
from kilnlm_exporter.models.hf_tensors import Tensors
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, Heads, Run, periodic, read_heads, read_rotated, read_windows
from kilnlm_exporter.models.rope import DEFAULT_BASE, DIVISORS, LOCAL, Rope, plain_frequencies, read_rope
from kilnlm_exporter.models.weights import Derived
from kilnlm_toolchain.ir.step import Activation, AddNorm, Embed, Linear, Multiply, Norm, Project, unnumbered

_PERIOD = 6
_WHOLE_IMAGES = "attention.bidirectional_images"
_USUAL_ROPES = {
    "sliding_attention": RopeParameters("default"),
    "full_attention": RopeParameters("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}


class _Layer(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: int | None = None
    num_key_value_heads: int | None = None


class Gemma4Config(GemmaConfig, kw_only=True):
    model_type = "gemma4_text"
    classes: ClassVar[tuple[str, ...]] = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    modules = GemmaConfig.modules | {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    parameters = {  # noqa: RUF012
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    }

    sliding_window: int | None = 512
    global_head_dim: int = 512
    num_global_key_value_heads: int | None = None
    per_layer_config: dict[int, _Layer] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int | None = 256
    enable_moe_block: bool = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None
    use_bidirectional_attention: Any = None

    def windowed(self) -> list[bool]:
        return [*self.sliding_layers(periodic(self.num_hidden_layers, _PERIOD))[:-1], False]

    def rope(self, kind: str = "full_attention") -> RopeParameters:
        kinds = msgspec.convert(self.rope_parameters or _USUAL_ROPES, dict[str, Any])
        return self.completed(kinds.get(kind), DEFAULT_BASE)

    def rope_keys(self, scaling: RopeParameters, problems: list[str]) -> Keys:
        local = self.rope("sliding_attention")
        if (scaling.rope_type, scaling.factor or 1, local.rope_type, local.partial_rotary_factor) != (
            "proportional",
            1,
            "default",
            1,
        ):
            problems.append("its RoPE is not proportional in the full layers and plain in the sliding ones")
        return {"rope.freq_base_swa": local.rope_theta}

    def window_keys(self) -> Keys:
        return {
            "attention.sliding_window": self.sliding_window or 0,
            "attention.sliding_window_pattern": self.windowed(),
        }

    def keys(self, problems: list[str]) -> Keys:
        keys, depth = super().keys(problems), self.num_hidden_layers
        own = depth - self.num_kv_shared_layers
        sizes = {"": self._layers()[-1].head_dim or self.head_size, "_swa": self.head_size}
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key + suffix: size for suffix, size in sizes.items()}
        if self.enable_moe_block:
            keys |= expert_keys(self.num_experts, self.top_k_experts, self.moe_intermediate_size)
        return keys | {
            "attention.head_count_kv": [
                each.num_key_value_heads or keys["attention.head_count_kv"] for each in self._layers()
            ],
            "feed_forward_length": [
                self.intermediate_size << (self.use_double_wide_mlp and at >= own) for at in range(depth)
            ],
            _WHOLE_IMAGES: self.use_bidirectional_attention == "vision",
            "attention.shared_kv_layers": self.num_kv_shared_layers,
            "embedding_length_per_layer_input": self.hidden_size_per_layer_input or 0,
        }

    def vectors(self) -> dict[str, np.ndarray]:
        """Only the first pairs turn. A huge divisor stops the rest."""
        size = self._layers()[-1].head_dim or self.head_size
        return {
            DIVISORS: np.where(
                np.arange(size // 2) < int(size * self.rope().partial_rotary_factor // 2), 1, 1e30
            )
        }

    def arrange(self, tensors: Tensors) -> None:
        HFConfig.arrange(self, tensors)  # its norms add no 1

    def _layers(self) -> list[_Layer]:
        if self.per_layer_config is not None:
            return [self.per_layer_config.get(index, _Layer()) for index in range(self.num_hidden_layers)]
        full = _Layer(
            self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
        )
        return [_Layer() if sliding else full for sliding in self.windowed()]


class Gemma4(Gemma2):
    checkpoints: Checkpoints = (Gemma4Config,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        self.layer_width = keys.integer("embedding_length_per_layer_input", 0, least=0)
        # llama.cpp's converter writes no key. Google's models with embeddings for each layer are causal.
        self.sees_whole_images = bool(keys.get(_WHOLE_IMAGES, not self.layer_width))
        own = self.depth - keys.integer("attention.shared_kv_layers", 0, least=0, most=self.depth - 1)
        self.last_of_its_kind = {(self.windows[at], self.heads[at]): at for at in range(own)}
        self.sources = {
            at: self.last_of_its_kind.get((self.windows[at], self.heads[at])) for at in range(own, self.depth)
        }
        if None in self.sources.values():
            keys.complete = False
            keys.refuse("a layer shares keys and values, but no earlier one is of its kind")
        self.ignored += tuple(f"blk.{at}.attn_{name}" for at in self.sources for name in "kv")

    def read_scales(self, keys: Hyperparameters) -> None:
        self.logit_cap = keys.cap("final_logit_softcapping")

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        return read_windows(keys, self.depth, _PERIOD)

    def read_heads(self, keys: Hyperparameters) -> list[Heads]:
        kinds = [read_heads(keys, self.width, self.depth, suffix) for suffix in ("", "_swa")]
        return [kinds[window > 0][at] for at, window in enumerate(self.windows)]

    def read_ropes(self, keys: Hyperparameters) -> list[Rope]:
        sizes = {window > 0: heads.size for window, heads in zip(self.windows, self.heads, strict=True)}
        ropes = {}
        if False in sizes:
            ropes[False] = read_rope(
                keys, read_rotated(keys, sizes[False]), keys.real("rope.freq_base", 1e6, above=1.0)
            )
        if True in sizes:
            base = keys.real("rope.freq_base_swa", DEFAULT_BASE, above=1.0)
            ropes[True] = Rope(
                plain_frequencies(base, read_rotated(keys, sizes[True], "_swa")), name=LOCAL, divisors=None
            )
        return [ropes[window > 0] for window in self.windows]

    def layer(self, x: Activation, block: Block) -> Stream:
        run, at, size = block.run, block.index, self.layer_width
        if size and not at:
            run.notes["inputs"] = self._layer_inputs(x, run)
        x = self.attention(x, block, at)
        yield "attention", x
        scale = run.weights.find(block.name("layer_output_scale"), 1)
        x = block.add_norm(self._branch(x, block, at), "post_ffw_norm", x, None if size else scale)
        yield "feed-forward", x
        if size:
            (gates,) = block.project(x, {"inp_gate": size})
            own = Multiply(
                out=unnumbered(size), x=run.notes["inputs"], start=at * size, by=gates, gate="gelu"
            )
            (branch,) = block.project(run.apply(own), {"proj": self.width})
            yield "embedding", block.add_norm(branch, "post_norm", x, scale)

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        heads, rows, source = self.heads[at], self.heads[at].rows, self.sources.get(at)
        block.fuse("attn_qkv", rows, self.width)
        if source is not None:
            rows = {"attn_q": rows["attn_q"]}
        elif block.has("attn_k") and not block.has("attn_v"):  # the keys serve as values too
            del rows["attn_v"]
        q, *rest = block.project(x, rows, "attn_norm")
        entries = (rest[0], rest[-1]) if source is None else source
        norms = "attn_q_norm", "attn_k_norm"
        rope, window = self.ropes[at], self.windows[at]
        ahead = block.run.images and self.sees_whole_images and window > 0
        mixed = block.attend(
            q, entries, heads, rope, "halves", window, scale=1.0, norms=norms, v_norm=True, ahead=ahead
        )
        return block.add(x, mixed, "attn_output", norm="post_attention_norm")

    def _branch(self, x: Activation, block: Block, at: int) -> Activation:
        (dense,) = block.project(block.gated(x, self.ffn_widths[at], "gelu"), {"ffn_down": self.width})
        if not self.mixture:
            return dense
        run, origin, count = block.run, block.name("ffn_gate_inp", "scale"), self.mixture.count
        norm = run.weights.derive(
            Derived(f"{origin}d", (self.width,), origin, lambda values: values * self.width**-0.5)
        )
        router = Linear(block.weight("ffn_gate_inp", count, self.width))
        scores = run.apply(Project(x=x, norm=Norm(norm, self.epsilon), linears=(router,)))
        scales = run.weights.find(block.name("ffn_down_exps", "scale"), count)
        mixed = self.mixture.mixed(
            x, block, "pre_ffw_norm_2", self.mixture.routes(block, scores, scales), "gelu"
        )
        return block.add_norm(mixed, "post_ffw_norm_2", block.add_norm(dense, "post_ffw_norm_1"))

    def _layer_inputs(self, x: Activation, run: Run) -> Activation:
        """[layer][element]: a table's row plus a normalised projection of `x`, each over the root of 2."""
        weights, size, total = run.weights, self.layer_width, self.depth * self.layer_width
        table = weights.need("per_layer_token_embd.weight", run.vocab, total)
        looked_up = run.apply(Embed(table=table, scale=math.sqrt(size / 2)))
        matrix = weights.need("per_layer_model_proj.weight", total, self.width)
        projected = run.apply(Project(x=x, linears=(Linear(matrix),)))
        halved = Derived(
            "per_layer_proj_norm.scaled",
            (size,),
            "per_layer_proj_norm.weight",
            lambda values: values * 0.5**0.5,
        )
        # The projection should be divided by the root of the width, which only the norm's epsilon can tell.
        norm = Norm(weights.derive(halved), self.epsilon * self.width)
        return run.apply(AddNorm(x=projected, norm=norm, residual=looked_up))
