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


class Drafter(ABC):
    """A model's own head, which guesses the next token from a token and the hidden state before it."""

    @abstractmethod
    def follow(self, run: Run, x: Activation) -> None:
        """Within the decoder's pass, keep the head's state up to date. `x` is the stream's last value."""

    @abstractmethod
    def draft(self, run: Run) -> None:
        """The head's own pass."""


class Family(ABC):
    """`__init__` reads the GGUF keys, and the forward pass asks for each weight by name and shape.

    A key that changes the result and that the family has not read is refused, as is a tensor that it has not
    asked for. `context` is the length that an export fixes, if it does.
    """

    checkpoints: Checkpoints = ()  # those that convert to this family
    epsilon_key = "attention.layer_norm_rms_epsilon"
    takes_images = False

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        self.width = keys.integer("embedding_length")
        blocks = keys.integer("block_count", most=MAX_LAYERS)
        # The last blocks may be heads for drafts, of which the first is used.
        self.drafting_layers = keys.integer("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.depth = max(blocks - self.drafting_layers, 1)
        self.context = keys.integer("context_length")
        self.epsilon = keys.real(self.epsilon_key)
        self.embedding_scale, self.logit_cap = 1.0, 0.0
        self.ropes: list[Rope | None] = []  # of each layer
        self.drafter: Drafter | None = None
        # How the names of tensors start that the model may do without.
        self.ignored = tuple(f"blk.{index}." for index in range(self.depth, blocks))

    def own_head(self) -> Drafter | None:
        """What runs a `nextn` layer, if the family can have one."""
        return None

    def forward(self, run: Run) -> dict[Activation, str]:
        """Records the ops, and returns each value of the residual stream with the part that made it."""
        stream = {x: part for part, x in self.stream(run)}
        x = [*stream][-1]
        head = self.head(run, x)
        if self.drafter:
            self.drafter.follow(run, x)
        run.recorder.add(head)
        if self.drafter:
            self.drafter.draft(run)
        return stream

    def head(self, run: Run, x: Activation) -> Head:
        return Head(x=x, norm=self.final_norm(run), linear=self.output(run), cap=self.logit_cap)

    def stream(self, run: Run) -> Stream:
        x = self.embed(run)
        yield "the embedding", x
        run.rotate(self.ropes)
        for index in range(self.depth):
            parts = self.layer(x, Block(run, index, self.epsilon))
            for part, x in parts:
                yield f"layer {index} ({part})", x

    def embed(self, run: Run) -> Activation:
        return run.apply(Embed(table=self.embedding(run), scale=self.embedding_scale, given=run.images))

    @abstractmethod
    def layer(self, x: Activation, block: Block) -> Stream: ...

    def output(self, run: Run) -> Linear:
        own = run.weights.find("output.weight", run.vocab, self.width)
        return Linear(own or self.embedding(run), self.output_bias(run))

    def final_norm(self, run: Run) -> Norm:
        return Norm(self.output_norm(run), self.epsilon)

    def output_norm(self, run: Run) -> Weight:
        return run.weights.need("output_norm.weight", self.width)

    def output_bias(self, run: Run) -> Weight | None:
        return run.weights.find("output.bias", run.vocab)

    def embedding(self, run: Run) -> Weight:
        return run.weights.need("token_embd.weight", run.vocab, self.width)
