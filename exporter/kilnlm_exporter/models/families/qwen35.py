"""Qwen3.5's text model, with or without experts: gated DeltaNet in most layers, else gated attention.

Its RoPE has sections for an image's time, height and width. In a text those are all the same position.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np

from kilnlm_exporter.models.drafts import ENTRY, NextLayer
from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.family import Checkpoints, Drafter, Stream
from kilnlm_exporter.models.hf_config import ATTENTION, HFConfig, Keys, RopeParameters, expert_keys
from kilnlm_exporter.models.hf_tensors import Tensors, swapped_axes
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import MAX_HEAD_SIZE, MAX_TAPS, Block
from kilnlm_exporter.models.rope import USUAL_SECTIONS, Rope, interleaved_axes
from kilnlm_toolchain.ir.step import Activation, DeltaRule, Gate

_PERIOD = 4
_HEAD_NORMS = "attn_q_norm", "attn_k_norm"
_DRAFTING = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d+)\.)?(.*)", re.DOTALL)


class Qwen35Config(HFConfig, kw_only=True):
    model_type = "qwen3_5_text"
    classes: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    modules = HFConfig.modules | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
        "mtp.fc": ENTRY,
        "mtp.pre_fc_norm_embedding": "nextn.enorm",
        "mtp.pre_fc_norm_hidden": "nextn.hnorm",
        "mtp.norm": "nextn.shared_head_norm",
    }
    parameters = HFConfig.parameters | {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}

    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 32768
    partial_rotary_factor: float | None = 0.25
    full_attention_interval: int = _PERIOD
    linear_conv_kernel_dim: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32

    def biased(self) -> tuple[str, ...]:
        return ATTENTION * self.attention_bias

    def rope_keys(self, scaling: RopeParameters, problems: list[str]) -> Keys:
        rotated = int(self.head_size * scaling.partial_rotary_factor)
        sections = msgspec.convert(scaling.mrope_section or USUAL_SECTIONS, tuple[int, int, int])
        return self.scaling_keys(scaling, problems) | {
            "rope.dimension_count": rotated,
            "rope.dimension_sections": [*sections, 0],
        }

    def keys(self, problems: list[str]) -> Keys:
        keys = {
            "ssm.conv_kernel": self.linear_conv_kernel_dim,
            "ssm.state_size": self.linear_key_head_dim,
            "ssm.group_count": self.linear_num_key_heads,
            "ssm.time_step_rank": self.linear_num_value_heads,
            "ssm.inner_size": self.linear_num_value_heads * self.linear_value_head_dim,
            "full_attention_interval": self.full_attention_interval,
        }
        recurrent = [kind == "linear_attention" for kind in self.layer_types or ()]
        return (
            super().keys(problems) | keys | ({"attention.recurrent_layers": recurrent} if recurrent else {})
        )

    def gguf_name(self, name: str) -> str:
        """The head for drafts becomes one more layer."""
        if match := _DRAFTING.fullmatch(name):
            name = f"layers.{self.num_hidden_layers}.{'' if match[1] else 'mtp.'}{match[2]}"
        return super().gguf_name(name)

    def is_unused(self, name: str) -> bool:
        match = _DRAFTING.fullmatch(name)
        return bool(match and match[1] not in (None, "0"))

    def head_layer(self) -> Keys:
        return {"attention.recurrent_layers": False}

    def arrange(self, tensors: Tensors) -> None:
        """transformers keeps together the value heads that share a key head. GGUF deals them out in turn."""
        super().arrange(tensors)
        shared, size = self.linear_num_key_heads, self.linear_key_head_dim
        heads, elements = (
            swapped_axes(shared, self.linear_num_value_heads // shared, each) for each in (1, size)
        )
        channels = np.concatenate([np.arange(2 * shared * size), 2 * shared * size + elements])
        for name, tensor in tensors.items():
            match name.split(".", 2)[-1]:
                case "attn_qkv.weight":
                    tensors[name] = tensor.reordered(channels)
                case "ssm_conv1d.weight":
                    tensors[name] = tensor.reordered(channels).changed(lambda values: values.squeeze(1))
                case "attn_gate.weight":
                    tensors[name] = tensor.reordered(elements)
                case "ssm_alpha.weight" | "ssm_beta.weight" | "ssm_dt.bias":
                    tensors[name] = tensor.reordered(heads)
                case "ssm_a":
                    tensors[name] = tensor.reordered(heads).changed(lambda values: -np.exp(values))
                case "ssm_out.weight":
                    tensors[name] = tensor.with_columns(elements)
                case own if name.endswith("norm.weight") and own != "ssm_norm.weight":
                    tensors[name] = tensor.changed(lambda values: values + 1)


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    model_type = "qwen3_5_moe_text"
    classes = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")

    intermediate_size: int = 0
    num_key_value_heads: int | None = 2
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512

    def keys(self, problems: list[str]) -> Keys:
        experts = expert_keys(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size)
        return (
            super().keys(problems)
            | experts
            | {"expert_shared_feed_forward_length": self.shared_expert_intermediate_size}
        )


class Qwen35(Llama):
    checkpoints: Checkpoints = (Qwen35Config,)
    output_gate: Gate = "silu"  # of DeltaNet

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        period = keys.integer("full_attention_interval", _PERIOD)
        given = keys.flags("attention.recurrent_layers", self.depth + self.drafting_layers)
        self.recurrent = given or [number % period > 0 for number in range(1, self.depth + 1)]
        self.taps = keys.integer("ssm.conv_kernel", least=2, most=MAX_TAPS)
        self.size = keys.integer("ssm.state_size", most=MAX_HEAD_SIZE)
        self.key_heads, self.value_heads = keys.integer("ssm.group_count"), keys.integer("ssm.time_step_rank")
        keys.expect("ssm.inner_size", self.value_heads * self.size)
        if self.value_heads % self.key_heads:
            keys.refuse(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly")

    def read_ropes(self, keys: Hyperparameters) -> list[Rope]:
        rope = super().read_ropes(keys)[0]
        return [dataclasses.replace(rope, axes=interleaved_axes(keys, len(rope.frequencies)))] * self.depth

    def own_head(self) -> Drafter:
        return Qwen35Head(self)

    def layer(self, x: Activation, block: Block) -> Stream:
        at = block.index
        x = self.delta_net(x, block) if self.recurrent[at] else self.attention(x, block, at)
        yield "DeltaNet" if self.recurrent[at] else "attention", x
        yield from self.feed_forward(x, block, at)

    def feed_forward(self, x: Activation, block: Block, at: int) -> Stream:
        if self.mixture:
            yield from self.mixture.layer(x, block, "post_attention_norm", switch="ffn_gate_inp_shexp")
        else:
            hidden = block.gated(x, self.ffn_widths[at], "silu", "post_attention_norm")
            yield "feed-forward", block.add(x, hidden, "ffn_down")

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        return block.add(
            x, self.attended(self.projected(x, block, at, "attn_norm"), block, at), "attn_output"
        )

    def projected(self, x: Activation, block: Block, at: int, norm: str | None) -> list[Activation]:
        """Q, K, V and the gates."""
        heads = self.heads[at]
        gated_queries = dict.fromkeys(["attn_q", "attn_q_gate"], heads.count * heads.size)
        block.fuse("attn_q", gated_queries, self.width, groups=heads.count, always=True)
        qkv = block.project(x, heads.rows, norm)
        return qkv + block.project(x, {"attn_q_gate": heads.count * heads.size}, norm)

    def attended(
        self, projected: list[Activation], block: Block, at: int, sparse: Mapping[str, Any] = {}
    ) -> Activation:
        """The heads' mixed values, gated. `sparse` has further fields of `Attend`."""
        q, k, v, gates = projected
        mixed = block.attend(q, (k, v), self.heads[at], self.ropes[at], "halves", norms=_HEAD_NORMS, **sparse)
        return block.multiply(mixed, gates, "sigmoid")

    def store(
        self, x: Activation, block: Block, at: int, norm: str | None, sparse: Mapping[str, Any] = {}
    ) -> None:
        """What `attended` leaves in the cache."""
        heads = self.heads[at]
        k, v = block.project(x, dict.fromkeys(["attn_k", "attn_v"], heads.kv_count * heads.size), norm)
        op = block.attend_op(None, (k, v), heads, self.ropes[at], "halves", norms=_HEAD_NORMS, **sparse)
        block.run.recorder.add(op)

    def delta_net(self, x: Activation, block: Block) -> Activation:
        return block.add(x, self.recalled(x, block, "attn_norm"), "ssm_out")

    def recalled(self, x: Activation, block: Block, norm: str | None) -> Activation:
        """What DeltaNet's heads read from their states."""
        heads, size = self.value_heads, self.size
        wide = {"attn_qkv": (2 * self.key_heads + heads) * size, "attn_gate": heads * size}
        narrow = {"ssm_beta": heads, "ssm_alpha": heads}
        block.fuse("attn_qkv_gate", wide, self.width)
        block.fuse("ssm_beta_alpha", narrow, self.width)
        # On a GPU the narrow one would else start only when the wide one ends.
        (strengths, decays), (qkv, gates) = (block.project(x, rows, norm) for rows in (narrow, wide))
        qkv = block.convolve(qkv, "ssm_conv1d", self.taps, "silu")
        rates, biases = (
            block.run.weights.need(f"blk.{block.index}.{name}", heads) for name in ("ssm_a", "ssm_dt.bias")
        )
        op = DeltaRule(
            qkv=qkv,
            decays=decays,
            strengths=strengths,
            gates=gates,
            rates=rates,
            biases=biases,
            norm=block.norm("ssm_norm", size),
            layer=block.run.next_state(),
            gate=self.output_gate,
        )
        return block.run.apply(op)


class Qwen35Head(NextLayer):
    """It attends, with the last layer's sizes."""

    family: Qwen35

    def store(self, x: Activation, block: Block) -> None:
        self.family.store(x, block, -1, "attn_norm")

    def finish(self, x: Activation, block: Block) -> None:
        *_, (_, x) = self.family.feed_forward(self.family.attention(x, block, -1), block, -1)
        self.conclude(x, block)


class Qwen35Moe(Qwen35):
    checkpoints = (Qwen35MoeConfig,)
