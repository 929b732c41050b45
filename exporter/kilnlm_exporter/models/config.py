"""A model as plain data: the keys that rebuild its family, and a summary of what its forward pass does."""

from typing import Any

import msgspec

from kilnlm_runtime.bundle.manifest import Task
from kilnlm_toolchain.ir.step import Gate, Pairing, Pooling

POOLINGS: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "cls", 3: "last"}  # by GGUF's numbers
RANK = 4  # the number that marks a reranker


class RopeSummary(msgspec.Struct, frozen=True):
    frequencies: str  # the name of a weight
    magnitude: float


class LayerConfig(msgspec.Struct, frozen=True):
    rope: RopeSummary | None
    window: int  # positions that a token sees, its own included; 0 for all
    heads: int
    kv_heads: int
    head_size: int


class StateShape(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    recurrent: bool  # else there is one for each position


class Variant(msgspec.Struct, frozen=True):
    """What an export adds to a plain decoder."""

    drafts: bool = False  # with a head: a `nextn` layer, or the assistant
    assistant: dict[str, Any] = {}  # the metadata of a head that is a model of its own
    images: bool = False


PLAIN, DRAFTING = Variant(), Variant(drafts=True)


class ModelConfig(msgspec.Struct, frozen=True):
    """Where layers differ, a single figure is the first layer's."""

    architecture: str
    vocab: int
    context: int  # the longest that the model is right for
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    embedding_scale: float
    attention_scale: float
    gate: Gate
    pairing: Pairing
    layers: tuple[LayerConfig, ...]  # those that attend
    depth: int
    experts: int
    used_experts: int
    states: tuple[StateShape, ...]  # what the ops keep of a sequence, in order
    pooling: Pooling | None  # how an embedding model makes one vector of a text
    keys: dict[str, Any]  # the metadata that the family reads
    short_context: int = 0  # as in `Step`
    task: Task = "generate"
    usual_context: int = 0  # unless 0, an encoder was trained on texts of at most so many tokens
    variant: Variant = PLAIN
