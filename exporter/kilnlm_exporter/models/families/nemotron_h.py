"""Nemotron-H: each layer is just one of Mamba-2, attention without RoPE, a feed-forward layer, or experts."""

import re
from typing import Any, ClassVar

import numpy as np

from kilnlm_exporter.models.drafts import ENTRY, NextLayer
from kilnlm_exporter.models.experts import read_mixture
from kilnlm_exporter.models.family import Checkpoints, Drafter, Family, Stream
from kilnlm_exporter.models.hf_config import HFConfig, Keys, expert_keys
from kilnlm_exporter.models.hf_tensors import Tensors
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import MAX_HEAD_SIZE, MAX_TAPS, Block, read_heads
from kilnlm_exporter.models.weights import Derived
from kilnlm_toolchain.ir.step import Activation, Norm, Scan

_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLD_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}
_OLD_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}


class NemotronHConfig(HFConfig, kw_only=True):
    model_type = "nemotron_h"
    classes = ("NemotronHForCausalLM",)
    activations = ("relu2",)
    layer_kinds = tuple(_LETTERS.values())
    tensor_pattern = re.compile(r"(?:backbone\.|model\.)*(?:layers\.(\d+)\.)?(.*)", re.DOTALL)
    modules: ClassVar[dict[str, str]] = {
        "embeddings": "token_embd",
        "norm_f": "output_norm",
        "lm_head": "output",
        "norm": "attn_norm",
        **{f"mixer.{name}_proj": f"attn_{name}" for name in "qkv"},
        "mixer.o_proj": "attn_output",
        **{f"mixer.{name}_proj": f"ssm_{name}" for name in ("in", "out")},
        **{f"mixer.{name}": f"ssm_{name}" for name in ("conv1d", "norm")},
        **{f"mixer.{name}_proj": f"ffn_{name}" for name in ("up", "down")},
        **{f"mixer.experts.{name}_proj": f"ffn_{name}_exps" for name in ("up", "down")},
        **{f"mixer.shared_experts.{name}_proj": f"ffn_{name}_shexp" for name in ("up", "down")},
        "mixer.gate": "ffn_gate_inp",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
        **{name: f"nextn.{name}" for name in ("enorm", "hnorm")},
        "eh_proj": ENTRY,
        "second_norm": "post_attention_norm",
        "final_layernorm": "nextn.shared_head_norm",
    }
    parameters: ClassVar[dict[str, str]] = {
        "mixer.A_log": "ssm_a",
        "mixer.D": "ssm_d",
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{f"mixer.experts.{name}_proj": f"ffn_{name}_exps.weight" for name in ("up", "down")},
    }

    intermediate_size: int = 21504
    num_key_value_heads: int | None = 8
    head_dim: int | None = 128
    max_position_embeddings: int = 4096
    layer_norm_epsilon: float = 1e-5
    mlp_hidden_act: str = "relu2"
    mamba_hidden_act: str = "silu"
    ssm_state_size: int = 128
    mamba_num_heads: int = 128
    mamba_head_dim: int = 64
    n_groups: int = 8
    conv_kernel: int = 4
    time_step_limit: Any = None
    use_conv_bias: bool = True
    use_bias: bool = False
    n_routed_experts: int = 8
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 7688
    moe_shared_expert_intermediate_size: int = 7688
    moe_latent_size: int | None = None
    routed_scaling_factor: float = 1.0
    n_group: int = 1
    norm_topk_prob: bool = True

    @classmethod
    def standard(cls, config: dict[str, Any], problems: list[str]) -> dict[str, Any]:
        kinds = config.get("layers_block_type") or config.get("layer_types")
        if not isinstance(kinds, list):
            kinds = [
                _LETTERS.get(letter, letter) for letter in str(config.get("hybrid_override_pattern", "ME*-"))
            ]
        renamed = {new: config[old] for old, new in _OLD_KEYS.items() if old in config}
        kinds = [_OLD_KINDS.get(str(kind), kind) for kind in kinds]
        return config | renamed | {"layer_types": kinds, "num_hidden_layers": len(kinds)}

    @property
    def activation(self) -> str:
        return self.mlp_hidden_act

    @property
    def has_experts(self) -> bool:
        return "moe" in (self.layer_types or ())

    def architecture(self, usual: str) -> str:
        return "nemotron_h_moe" if self.has_experts else usual

    def biased(self) -> tuple[str, ...]:
        dense = ("ffn_up", "ffn_down", "ffn_up_shexp", "ffn_down_shexp", "ffn_latent_up", "ffn_latent_down")
        mamba = ("ssm_conv1d",) * self.use_conv_bias + ("ssm_in", "ssm_out") * self.use_bias
        return ("exp_probs_b", *mamba, *dense * self.mlp_bias)

    def keys(self, problems: list[str]) -> Keys:
        keys, kinds = super().keys(problems), self.layer_types or []
        if self.mamba_hidden_act != "silu":
            problems.append("its mamba_hidden_act is not silu")
        if self.time_step_limit not in (None, [0, float("inf")], [0, {"__float__": "Infinity"}]):
            problems.append("it limits its time steps (time_step_limit)")
        if self.has_experts and "mlp" in kinds:
            problems.append("it has both experts and plain feed-forward layers")
        widths = {"mlp": self.intermediate_size, "moe": self.moe_intermediate_size}
        keys |= {
            "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
            "attention.head_count_kv": [self._kv_heads * (kind == "full_attention") for kind in kinds],
            "attention.layer_norm_rms_epsilon": self.layer_norm_epsilon,
            "attention.layer_norm_epsilon": self.layer_norm_epsilon,
            "ssm.conv_kernel": self.conv_kernel,
            "ssm.state_size": self.ssm_state_size,
            "ssm.group_count": self.n_groups,
            "ssm.time_step_rank": self.mamba_num_heads,
            "ssm.inner_size": self.mamba_num_heads * self.mamba_head_dim,
        }
        experts = expert_keys(self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size) | {
            "expert_shared_feed_forward_length": self.moe_shared_expert_intermediate_size,
            "expert_weights_norm": self.norm_topk_prob,
            "expert_weights_scale": self.routed_scaling_factor,
            "expert_group_count": self.n_group,
            "moe_latent_size": self.moe_latent_size or 0,
        }
        return keys | (experts if self.has_experts else {})

    def head_layer(self) -> Keys:
        return {"feed_forward_length": self.moe_intermediate_size, "attention.head_count_kv": self._kv_heads}

    def is_unused(self, name: str) -> bool:
        return name.startswith("mtp.") and not (self.has_experts and re.match(r"mtp\.layers\.[01]\.", name))

    def gguf_name(self, name: str) -> str:
        """The two layers of the head for drafts become one more layer."""
        name = name.replace("mtp.layers.1.norm.", "mtp.layers.1.second_norm.")
        return super().gguf_name(re.sub(r"^mtp\.layers\.[01]\.", f"layers.{self.num_hidden_layers}.", name))

    def arrange(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            match name.split(".", 2)[-1]:
                case "ssm_conv1d.weight":
                    tensors[name] = tensor.changed(lambda values: values.squeeze(1))
                case "ssm_a":
                    tensors[name] = tensor.changed(lambda values: -np.exp(values)[:, None])
                case "ssm_d":
                    tensors[name] = tensor.changed(lambda values: values[:, None])
                case "ssm_norm.weight":
                    tensors[name] = tensor.changed(lambda values: values.reshape(self.n_groups, -1))

    @property
    def _kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class NemotronH(Family):
    """A layer with a feed-forward width has that part. Of the others, those with KV heads attend."""

    checkpoints: Checkpoints = (NemotronHConfig,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        if keys.get(self.epsilon_key) is None:
            self.epsilon_key = "attention.layer_norm_epsilon"
        super().__init__(keys, context)
        blocks = self.depth + self.drafting_layers
        self.heads = read_heads(keys, self.width, blocks, least_kv=0)
        self.ffn_widths = keys.integers("feed_forward_length", [None] * blocks, least=0)
        self.mixture = read_mixture(keys, sigmoid=True)
        self.taps = keys.integer("ssm.conv_kernel", least=2, most=MAX_TAPS)
        self.size = keys.integer("ssm.state_size", most=MAX_HEAD_SIZE)
        self.key_heads, self.value_heads = keys.integer("ssm.group_count"), keys.integer("ssm.time_step_rank")
        self.inner = keys.integer("ssm.inner_size")
        if keys.complete and (self.value_heads % self.key_heads or self.inner % self.value_heads):
            keys.complete = False
            keys.refuse(
                f"{self.inner} values do not make {self.value_heads} heads in {self.key_heads} groups"
            )

    def own_head(self) -> Drafter | None:
        return NemotronHead(self) if self.mixture else None

    def layer(self, x: Activation, block: Block) -> Stream:
        heads, width = self.heads[block.index], self.ffn_widths[block.index]
        if width and self.mixture:
            yield from self.mixture.layer(x, block, "attn_norm", "squared_relu")
        elif width:
            (hidden,) = block.project(x, {"ffn_up": width}, "attn_norm", "squared_relu")
            yield "feed-forward", block.add(x, hidden, "ffn_down")
        elif heads.kv_count:
            yield "attention", block.add(x, block.attention(x, heads, None, "halves"), "attn_output")
        else:
            yield "Mamba-2", self.mamba(x, block)

    def mamba(self, x: Activation, block: Block) -> Activation:
        weights, heads, groups = block.run.weights, self.value_heads, self.key_heads

        def flat(name: str, *shape: int) -> Any:
            origin = f"blk.{block.index}.{name}"
            return weights.derive(Derived(f"{origin}.flat", shape, origin))

        rows = {"ssm_gates": self.inner, "ssm_in": self.inner + 2 * groups * self.size, "ssm_times": heads}
        block.fuse("ssm_in", rows, self.width, always=True)
        gates, qkv, decays = block.project(x, rows, "attn_norm")
        bias = weights.find(block.name("ssm_conv1d", "bias"), qkv.width)
        op = Scan(
            qkv=block.convolve(qkv, "ssm_conv1d", self.taps, "silu", bias=bias),
            decays=decays,
            gates=gates,
            rates=flat("ssm_a", heads, 1),
            biases=weights.need(block.name("ssm_dt", "bias"), heads),
            skips=flat("ssm_d", heads, 1),
            norm=Norm(flat("ssm_norm.weight", groups, self.inner // groups), self.epsilon),
            layer=block.run.next_state(),
            key_heads=groups,
        )
        return block.add(x, block.run.apply(op), "ssm_out")


class NemotronHMoe(NemotronH):
    """Its checkpoints are those of `NemotronH`."""


class NemotronHead(NextLayer):
    """Attention, and then experts."""

    family: NemotronH

    def __init__(self, family: NemotronH) -> None:
        super().__init__(family)
        self.heads = max(family.heads, key=lambda heads: heads.kv_count)

    def store(self, x: Activation, block: Block) -> None:
        heads = self.heads
        block.fuse("attn_qkv", heads.rows, x.width)
        k, v = block.project(x, dict.fromkeys(["attn_k", "attn_v"], heads.kv_count * heads.size), "attn_norm")
        block.run.recorder.add(block.attend_op(None, (k, v), heads, None, "halves"))

    def finish(self, x: Activation, block: Block) -> None:
        assert self.family.mixture
        x = block.add(x, block.attention(x, self.heads, None, "halves"), "attn_output")
        *_, (_, x) = self.family.mixture.layer(x, block, "post_attention_norm", "squared_relu")
        self.conclude(x, block)
