"""A `nextn` layer as a head for drafts: one more layer, on a token and the hidden state before it."""

from abc import abstractmethod

from kilnlm_exporter.models.family import Drafter, Family
from kilnlm_exporter.models.layers import Block, Run
from kilnlm_toolchain.ir.step import Activation, Embed, Head, Linear, Norm

ENTRY = "nextn.eh_proj"  # the matrix by which such a layer is known
ASSISTANT_PREFIX = "draft."  # of an assistant's tensors, among the main model's


def exchange_hidden(run: Run, x: Activation) -> Activation:
    """Leaves `x` as the hidden state of this position, and gives that of the one before."""
    return run.filtered(x, "hidden", [1, 0])


class NextLayer(Drafter):
    def __init__(self, family: Family) -> None:
        self.family = family

    @abstractmethod
    def store(self, x: Activation, block: Block) -> None:
        """Just so much of `finish` as fills its cache."""

    @abstractmethod
    def finish(self, x: Activation, block: Block) -> None:
        """From the layer's input to the `Head`."""

    def follow(self, run: Run, x: Activation) -> None:
        block, previous = self._block(run), exchange_hidden(run, self.hidden(run, x))
        self.store(self.entry(self._embed(block, run.images), previous, block), block)

    def draft(self, run: Run) -> None:
        block = self._block(run)
        embedding = self._embed(block)
        run.rotate(self.family.ropes)
        previous = exchange_hidden(run, self.as_wide_as_hidden(embedding, block))
        self.finish(self.entry(embedding, previous, block), block)

    def hidden(self, run: Run, x: Activation) -> Activation:
        return run.normed(x, self.family.final_norm(run))

    def as_wide_as_hidden(self, x: Activation, block: Block) -> Activation:
        return x

    def entry(self, embedding: Activation, previous: Activation, block: Block) -> Activation:
        both = block.add_norm(embedding, "nextn.enorm"), block.add_norm(previous, "nextn.hnorm")
        return block.project(block.run.join(*both), {ENTRY: embedding.width})[0]

    def conclude(self, x: Activation, block: Block) -> None:
        run = block.run
        own = run.weights.find(block.name("nextn.shared_head_norm"), x.width)
        norm = Norm(own, block.epsilon) if own else self.family.final_norm(run)
        exchange_hidden(run, run.normed(x, norm))
        run.recorder.add(Head(x=x, norm=norm, linear=self.output(block)))

    def output(self, block: Block) -> Linear:
        run = block.run
        own = run.weights.find(block.name("nextn.shared_head_head"), run.vocab, self.family.width)
        return Linear(own) if own else self.family.output(run)

    def _block(self, run: Run) -> Block:
        return Block(run, self.family.depth, self.family.epsilon)

    def _embed(self, block: Block, given: bool = False) -> Activation:
        run = block.run
        own = run.weights.find(block.name("nextn.embed_tokens"), run.vocab, self.family.width)
        return run.apply(Embed(table=own or self.family.embedding(run), scale=1.0, given=given))
