"""What every family has: an embedding, a stack of layers, and a head."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from kilnlm_exporter.models.hf_config import HFConfig
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, Run
from kilnlm_exporter.models.rope import Rope
from kilnlm_toolchain.ir.step import Activation, Embed, Head, Linear, Norm
from kilnlm_toolchain.ir.tensors import Weight

MAX_LAYERS = 1024
Checkpoints = tuple[type[HFConfig], ...]
# Each new value of the residual stream, with the name of the part of the model that made it.
Stream = Iterator[tuple[str, Activation]]


class Family(ABC):
    """`__init__` reads the GGUF keys, and the forward pass asks for each weight by name and shape.

    A key that changes the result and that the family has not read is refused, as is a tensor that it has not
    asked for. `context` is the length that an export fixes, if it does.
    """

    checkpoints: Checkpoints = ()  # those that convert to this family
    epsilon_key = "attention.layer_norm_rms_epsilon"

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        self.width = keys.integer("embedding_length")
        blocks = keys.integer("block_count", most=MAX_LAYERS)
        # The last blocks may be for guessing further tokens, which changes no result.
        self.drafting_layers = keys.integer("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.depth = max(blocks - self.drafting_layers, 1)
        self.context = keys.integer("context_length")
        self.epsilon = keys.real(self.epsilon_key)
        self.embedding_scale, self.logit_cap = 1.0, 0.0
        self.ropes: list[Rope | None] = []  # of each layer
        # How the names of tensors start that a text never passes through.
        self.ignored = tuple(f"blk.{index}." for index in range(self.depth, blocks))

    def forward(self, run: Run) -> dict[Activation, str]:
        """Records the ops, and returns each value of the residual stream with the part that made it."""
        stream = {x: part for part, x in self.stream(run)}
        own, bias = run.weights.find("output.weight", run.vocab, self.width), self.output_bias(run)
        norm, linear = Norm(self.output_norm(run), self.epsilon), Linear(own or self._embedding(run), bias)
        run.recorder.add(Head(x=[*stream][-1], norm=norm, linear=linear, cap=self.logit_cap))
        return stream

    def stream(self, run: Run) -> Stream:
        x = self.embed(run)
        yield "the embedding", x
        run.rotate(self.ropes)
        for index in range(self.depth):
            parts = self.layer(x, Block(run, index, self.epsilon))
            for part, x in parts:
                yield f"layer {index} ({part})", x

    def embed(self, run: Run) -> Activation:
        return run.apply(Embed(table=self._embedding(run), scale=self.embedding_scale))

    @abstractmethod
    def layer(self, x: Activation, block: Block) -> Stream: ...

    def output_norm(self, run: Run) -> Weight:
        return run.weights.need("output_norm.weight", self.width)

    def output_bias(self, run: Run) -> Weight | None:
        return run.weights.find("output.bias", run.vocab)

    def _embedding(self, run: Run) -> Weight:
        return run.weights.need("token_embd.weight", run.vocab, self.width)
