"""Gemma 4's head for drafts: a small Gemma 4 of its own, which reads the main model's keys and values."""

import dataclasses
from typing import Any

from kilnlm_exporter.models.drafts import ASSISTANT_PREFIX as PREFIX
from kilnlm_exporter.models.drafts import exchange_hidden
from kilnlm_exporter.models.families.gemma4 import Gemma4, Gemma4Config
from kilnlm_exporter.models.family import Drafter
from kilnlm_exporter.models.hf_config import Keys
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, Run
from kilnlm_exporter.models.rope import Rope
from kilnlm_toolchain.ir.step import Activation, Attend, Embed, Head, Linear, Norm, Project

_OF_EVERY_LAYER = ("nextn_predict_layers", "attention.shared_kv_layers")  # which go without saying


class Gemma4AssistantConfig(Gemma4Config, kw_only=True):
    classes = ("Gemma4AssistantForCausalLM",)
    modules = Gemma4Config.modules | {
        f"{name}_projection": f"nextn.{name}_projection" for name in ("pre", "post")
    }

    backbone_hidden_size: int = 1536

    def keys(self, problems: list[str]) -> Keys:
        own = {"embedding_length_out": self.backbone_hidden_size}
        return super().keys(problems) | own | dict.fromkeys(_OF_EVERY_LAYER, self.num_hidden_layers)

    def is_unused(self, name: str) -> bool:
        return name.startswith("masked_embedding.")


class Gemma4Assistant(Gemma4, Drafter):
    checkpoints = (Gemma4AssistantConfig,)
    serves = "gemma4"

    def __init__(self, keys: Hyperparameters, main: Any) -> None:
        keys.metadata = {
            key: value for key, value in keys.metadata.items() if not key.endswith(_OF_EVERY_LAYER)
        }
        super().__init__(keys, None)
        keys.expect("embedding_length_per_layer_input", 0)
        self.main: Gemma4 = main
        if (width := keys.integer("embedding_length_out")) != main.width:
            keys.refuse(f"the assistant is for a model of width {width}, not {main.width}")
        last = {
            (window > 0, heads.kv_count, heads.size): at
            for (window, heads), at in main.last_of_its_kind.items()
        }
        kinds = [
            (window > 0, heads.kv_count, heads.size)
            for window, heads in zip(self.windows, self.heads, strict=True)
        ]
        self.lenders = [last[kind] for kind in kinds if kind in last]
        if len(self.lenders) < self.depth:
            keys.complete = False
            keys.refuse("the assistant reads other keys and values than the model keeps")

    def read_ropes(self, keys: Hyperparameters) -> list[Rope]:
        ropes = super().read_ropes(keys)
        renamed = {
            rope: dataclasses.replace(
                rope, name=PREFIX + rope.name, divisors=rope.divisors and PREFIX + rope.divisors
            )
            for rope in ropes
        }
        return [renamed[rope] for rope in ropes]

    def follow(self, run: Run, x: Activation) -> None:
        exchange_hidden(run, run.normed(x, self.main.final_norm(run)))

    def draft(self, run: Run) -> None:
        def linear(name: str, rows: int, columns: int) -> Linear:
            return Linear(run.weights.need(f"{PREFIX}{name}.weight", rows, columns))

        embedding = run.apply(Embed(table=self.main.embedding(run), scale=self.main.embedding_scale))
        run.rotate(self.ropes, anchored=True)
        both = run.join(embedding, exchange_hidden(run, embedding))
        x = run.apply(Project(x=both, linears=(linear("nextn.pre_projection", self.width, both.width),)))
        for index in range(self.depth):
            *_, (_, x) = self.layer(x, Block(run, index, self.epsilon, PREFIX))
        norm = Norm(run.weights.need(f"{PREFIX}output_norm.weight", self.width), self.epsilon)
        back = linear("nextn.post_projection", self.main.width, self.width)
        exchange_hidden(run, run.apply(Project(x=x, norm=norm, linears=(back,))))
        run.recorder.add(Head(x=x, norm=norm, linear=linear("token_embd", run.vocab, self.width)))

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        run, heads, lender = block.run, self.heads[at], self.lenders[at]
        (q,) = block.project(x, {"attn_q": heads.count * heads.size}, "attn_norm")
        window = self.main.windows[lender]
        op = Attend(
            q=q,
            k=None,
            v=None,
            rotation=run.notes[self.ropes[at]],
            pairing="halves",
            q_norm=block.norm("attn_q_norm", heads.size),
            layer=run.notes[lender][-1],
            head_size=heads.size,
            scale=1.0,
            window=window - (window > 1),  # the draft's first row counts, though it has no key yet
            shared=True,
            borrowed_heads=heads.kv_count,
        )
        return block.add(x, run.apply(op), "attn_output", norm="post_attention_norm")
