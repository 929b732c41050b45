"""LFM2: most layers have a short gated convolution in the place of Qwen3's attention."""

from typing import ClassVar

from kilnlm_exporter.models.experts import SIGMOID, Mixture, read_mixture
from kilnlm_exporter.models.families.qwen3 import Qwen3
from kilnlm_exporter.models.family import Checkpoints, Stream
from kilnlm_exporter.models.hf_config import HFConfig, Keys, expert_keys
from kilnlm_exporter.models.hf_tensors import Tensors
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import MAX_TAPS, Block, Heads, Run, read_heads
from kilnlm_toolchain.ir.step import Activation
from kilnlm_toolchain.ir.tensors import Weight


class Lfm2Config(HFConfig, kw_only=True):
    model_type = "lfm2"
    classes: ClassVar[tuple[str, ...]] = ("Lfm2ForCausalLM",)
    layer_kinds = ("full_attention", "conv")
    modules = HFConfig.modules | {
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
    }

    intermediate_size: int = 12288
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 128000
    norm_eps: float = 1e-5
    rope_theta: float = 1e6
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None
    conv_L_cache: int = 3
    full_attn_idxs: list[int] | None = None
    block_ff_dim: int | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: int = 256

    def __post_init__(self) -> None:
        self.rms_norm_eps = self.norm_eps
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding

    def biased(self) -> tuple[str, ...]:
        return ()

    def keys(self, problems: list[str]) -> Keys:
        keys, layers = super().keys(problems), range(self.num_hidden_layers)
        attends = [kind != "conv" for kind in self.layer_types or ()] or [
            self.full_attn_idxs is None or index in self.full_attn_idxs for index in layers
        ]
        width = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if self.block_ffn_dim_multiplier is not None:
                width = int(width * self.block_ffn_dim_multiplier)
                width += -width % max(self.block_multiple_of, 1)
        return keys | {
            "attention.head_count_kv": [keys["attention.head_count_kv"] * each for each in attends],
            "feed_forward_length": width,
            "shortconv.l_cache": self.conv_L_cache,
        }

    def arrange(self, tensors: Tensors) -> None:
        super().arrange(tensors)
        for name, tensor in tensors.items():
            if name.endswith("shortconv.conv.weight"):
                tensors[name] = tensor.changed(lambda values: values.squeeze(1))


class Lfm2MoeConfig(Lfm2Config, kw_only=True):
    model_type = "lfm2_moe"
    classes = ("Lfm2MoeForCausalLM",)
    modules = Lfm2Config.modules | {
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.experts.w1": "ffn_gate_exps",
        "feed_forward.experts.w3": "ffn_up_exps",
        "feed_forward.experts.w2": "ffn_down_exps",
    }
    parameters = {  # noqa: RUF012
        "feed_forward.expert_bias": "exp_probs_b.bias",
        "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "feed_forward.experts.down_proj": "ffn_down_exps.weight",
    }

    intermediate_size: int = 7168
    moe_intermediate_size: int = 1792
    num_dense_layers: int = 2
    num_experts: int = 32
    num_experts_per_tok: int = 4
    use_expert_bias: bool = True
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True

    def biased(self) -> tuple[str, ...]:
        return ("exp_probs_b",) * self.use_expert_bias

    def keys(self, problems: list[str]) -> Keys:
        return super().keys(problems) | {
            **expert_keys(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size),
            "feed_forward_length": self.intermediate_size,
            "leading_dense_block_count": self.num_dense_layers,
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": self.norm_topk_prob,
            "expert_weights_scale": self.routed_scaling_factor,
        }


class Lfm2(Qwen3):
    """A layer with no KV heads convolves."""

    checkpoints: Checkpoints = (Lfm2Config,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        self.taps = keys.integer("shortconv.l_cache", least=2, most=MAX_TAPS)

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        return [keys.integer("attention.sliding_window", 0, least=0)] * self.depth

    def read_heads(self, keys: Hyperparameters) -> list[Heads]:
        return read_heads(keys, self.width, self.depth, least_kv=0)

    def layer(self, x: Activation, block: Block) -> Stream:
        if self.heads[block.index].kv_count:
            yield from super().layer(x, block)
            return
        rows = dict.fromkeys(["shortconv.in_gate", "shortconv.out_gate", "shortconv.in_proj"], self.width)
        block.fuse("shortconv.in_proj", rows, self.width, always=True)
        in_gate, out_gate, values = block.project(x, rows, "attn_norm")
        sums = block.convolve(block.multiply(values, in_gate), "shortconv.conv", self.taps)
        x = block.add(x, block.multiply(sums, out_gate), "shortconv.out_proj")
        yield "convolution", x
        yield from self.feed_forward(x, block, block.index)

    def output_norm(self, run: Run) -> Weight:
        return run.weights.need("token_embd_norm.weight", self.width)


class Lfm2Moe(Lfm2):
    checkpoints = (Lfm2MoeConfig,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        self.dense_layers = keys.integer("leading_dense_block_count", 0, least=0)
        self.dense_width = keys.integer("feed_forward_length") if self.dense_layers else 0

    def read_mixture(self, keys: Hyperparameters) -> Mixture | None:
        return read_mixture(keys, sigmoid=True)

    def feed_forward(self, x: Activation, block: Block, at: int) -> Stream:
        if at < self.dense_layers:
            yield "feed-forward", block.add(x, block.gated(x, self.dense_width, "silu"), "ffn_down")
        else:
            yield from super().feed_forward(x, block, at)
