"""BERT and XLM-RoBERTa: tables of positions and segments, and a LayerNorm after each branch is added."""

import re
from typing import Any, ClassVar

import numpy as np

from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.config import RANK
from kilnlm_exporter.models.encoder import Encoder
from kilnlm_exporter.models.family import Checkpoints, Stream
from kilnlm_exporter.models.hf_config import ATTENTION, FEED_FORWARD, HFConfig, Keys
from kilnlm_exporter.models.hf_tensors import Tensors
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, Run, read_heads
from kilnlm_toolchain.ir.step import Activation, AddNorm, Embed, Norm

_SEGMENTS_KEY = "tokenizer.ggml.token_type_count"


class BertConfig(HFConfig, kw_only=True):
    model_type = "bert"
    classes: ClassVar[tuple[str, ...]] = ("BertModel", "BertForMaskedLM", "BertForSequenceClassification")
    activations: ClassVar[tuple[str, ...]] = ("gelu",)
    bidirectional = True
    tensor_pattern = re.compile(
        r"(?:bert\.|roberta\.|nomic_bert\.)?(?:(?:encoder\.)?layers?\.(\d+)\.)?(.*)", re.S
    )
    modules: ClassVar[dict[str, str]] = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
        "pooler.dense": "cls",
        "classifier": "cls.output",
    }

    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    position_embedding_type: str = "absolute"
    is_decoder: bool = False

    @property
    def ranks(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.architectures or ())

    def keys(self, problems: list[str]) -> Keys:
        if self.position_embedding_type != "absolute":
            problems.append(f"its positions are {quoted(self.position_embedding_type)}, not absolute")
        if self.is_decoder:
            problems.append("its attention is causal (is_decoder)")
        if self.ranks and (labels := len(self.id2label) if self.id2label else 2) != 1:
            problems.append(f"it is a classifier with {labels} labels, and a reranker has one")
        shared = {
            key: value for key, value in super().keys(problems).items() if not re.search("rope|rms", key)
        }
        own = {"attention.causal": False, "attention.layer_norm_epsilon": self.layer_norm_eps}
        return shared | own | ({"pooling_type": RANK} if self.ranks else {})

    def metadata(self) -> Keys:
        return {_SEGMENTS_KEY: self.type_vocab_size}

    def biased(self) -> tuple[str, ...]:
        return ATTENTION + FEED_FORWARD

    def is_unused(self, name: str) -> bool:
        """No embedding passes through the pooler, nor through the head that fills in masks."""
        pooler = "pooler." in name and not (self.ranks and "pooler.dense" in self.modules)
        return pooler or name.endswith("_ids") or name.startswith(("cls.", "lm_head."))

    def gguf_name(self, name: str) -> str:
        return super().gguf_name(name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"))


class XLMRobertaConfig(BertConfig, kw_only=True):
    model_type = "xlm-roberta"
    classes = ("XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification")
    modules = {name: own for name, own in BertConfig.modules.items() if not own.startswith("cls")} | {
        "classifier.dense": "cls",
        "classifier.out_proj": "cls.output",
    }

    pad_token_id: int = 1  # positions count from the next number

    def keys(self, problems: list[str]) -> Keys:
        return super().keys(problems) | {
            "context_length": self.max_position_embeddings - self.pad_token_id - 1
        }

    def arrange(self, tensors: Tensors) -> None:
        table = tensors["position_embd.weight"]
        tensors["position_embd.weight"] = table.taken(np.arange(self.pad_token_id + 1, table.rows))


class Bert(Encoder):
    checkpoints: Checkpoints = (BertConfig, XLMRobertaConfig)
    epsilon_key = "attention.layer_norm_epsilon"

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        self.heads = read_heads(keys, self.width, self.depth)
        self.ffn_widths = keys.integers("feed_forward_length", [None] * self.depth)
        self.segments = keys.outside(_SEGMENTS_KEY, 2)
        self.ropes = [None] * self.depth

    def embed(self, run: Run) -> Activation:
        x, weights = super().embed(run), run.weights
        if table := weights.find("token_types.weight", self.segments, self.width):
            x = run.apply(Embed(table=table, scale=1.0, by="segment", residual=x))
        if not any(self.ropes):
            table = weights.need("position_embd.weight", self.context, self.width)
            x = run.apply(Embed(table=table, scale=1.0, by="position", residual=x))
        return self._normed(run, x, "token_embd_norm")

    def layer(self, x: Activation, block: Block) -> Stream:
        at, heads = block.index, self.heads[block.index]
        block.fuse("attn_qkv", heads.rows, x.width)
        q, k, v = block.project(x, heads.rows)
        mixed = block.attend(q, (k, v), heads, self.ropes[at], "halves", causal=False)
        x = self._normed(block.run, block.add(x, mixed, "attn_output"), f"blk.{at}.attn_output_norm")
        yield "attention", x
        x = block.add(x, self.hidden(x, block), "ffn_down")
        yield "feed-forward", self._normed(block.run, x, f"blk.{at}.layer_output_norm")

    def hidden(self, x: Activation, block: Block) -> Activation:
        return block.project(x, {"ffn_up": self.ffn_widths[block.index]}, gate="exact_gelu")[0]

    def last_norm(self, run: Run, x: Activation) -> Activation:
        return x

    def _normed(self, run: Run, x: Activation, name: str) -> Activation:
        weight, bias = (run.weights.need(f"{name}.{kind}", self.width) for kind in ("weight", "bias"))
        return run.apply(AddNorm(x=x, norm=Norm(weight, self.epsilon), residual=None, bias=bias))
