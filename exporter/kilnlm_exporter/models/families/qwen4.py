"""Qwen4: Qwen3.5's layers between gated residual streams, with sparse attention and hashed n-grams."""

from typing import NamedTuple

from kilnlm_exporter.models.drafts import ENTRY, NextLayer, exchange_hidden
from kilnlm_exporter.models.families.qwen4_checkpoints import CHECKPOINTS, OUTPUT_GATE, TABLE
from kilnlm_exporter.models.families.qwen35 import Qwen35
from kilnlm_exporter.models.family import Drafter, Stream
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import MAX_HEAD_SIZE, MAX_TAPS, Block, Run
from kilnlm_exporter.models.weights import Derived
from kilnlm_runtime.bundle.abi import NGRAM_PARAMETER
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_toolchain.ir.step import (
    Activation,
    Gate,
    Head,
    Index,
    Inject,
    Linear,
    LookUp,
    Match,
    Multiply,
    Norm,
    Project,
    Recent,
    Slice,
    unnumbered,
)

_USUAL_BLOCK = 4
_MAX_STREAMS, _MAX_NGRAM, _MAX_NGRAM_HEADS = 16, 8, 64


class Branch(NamedTuple):
    """What is still to be added to the streams. That waits for the next norm, with which it is one op."""

    x: Activation
    by: Activation | None = None  # before a sigmoid: how much each stream takes
    residual: Activation | None = None


class Hashing:
    """The keys of the n-grams' layer."""

    def __init__(self, keys: Hyperparameters, depth: int) -> None:
        self.refuse = keys.refuse
        self.layer = keys.integer("ple.layers", least=0, most=depth - 1)
        self.length = keys.integer("ple.ngram_size", least=2, most=_MAX_NGRAM)
        heads = (self.length - 1) * keys.integer("ple.heads_per_ngram", most=_MAX_NGRAM_HEADS)
        self.taps = keys.integer("ple.conv_kernel", least=2, most=MAX_TAPS)
        self.end = keys.integer("ple.eos_token_id", least=0)
        self.columns = keys.integer("embedding_length_per_layer_input")
        self.multipliers = keys.array("ple.layer_multipliers", self.length, most=(1 << 63) - 1)
        self.starts = keys.array("ple.head_offsets", heads)
        self.sizes = keys.array("ple.head_vocab_sizes", heads, least=1)
        self.rows = max(map(sum, zip(self.starts, self.sizes, strict=True)), default=1)
        if self.rows >= 1 << 31:
            keys.refuse(f"its table of n-grams has {self.rows:,} rows, which is too many")

    def begin(self, run: Run) -> None:
        """Early, so that a GPU's host can fetch the rows while the first layers run."""
        run.notes[self] = run.apply(Recent(out=unnumbered(self.length), end=self.end, layer=run.next_state()))

    def look_up(self, run: Run) -> Activation:
        if max(self.multipliers) * (run.vocab - 1) >= 1 << 63 or self.end >= run.vocab:
            self.refuse("the hash of its n-grams does not fit its vocabulary")
        table = run.weights.table(NGRAM_PARAMETER, TABLE, self.rows, self.columns)
        ngrams = NGrams(
            table.name, self.rows, self.columns, table.type, self.multipliers, self.starts, self.sizes
        )
        return run.apply(LookUp(x=run.notes[self], table=ngrams))


class Qwen4(Qwen35):
    checkpoints = CHECKPOINTS

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        keys.expect(OUTPUT_GATE, "sigmoid", "silu")
        self.output_gate = "silu" if keys.get(OUTPUT_GATE) == "silu" else "sigmoid"
        self.streams = keys.integer("hyper_connection.count", least=2, most=_MAX_STREAMS)
        self.rank = keys.integer("hyper_connection.low_rank", least=2)
        self.index_heads = keys.integer("attention.indexer.head_count")
        self.index_size = keys.integer("attention.indexer.key_length", most=MAX_HEAD_SIZE)
        self.budget = keys.integer("attention.indexer.top_k")
        # llama.cpp's converter writes only zeros for a checkpoint that transformers has saved.
        ratios = keys.integers(
            "attention.compress_ratios", [0] * (self.depth + self.drafting_layers), least=0
        )
        self.block_size, *others = sorted(set(ratios) - {0}) or [_USUAL_BLOCK]
        if keys.complete and (
            others or not 2 <= self.block_size <= MAX_TAPS or self.budget % self.block_size
        ):
            keys.complete = False
            keys.refuse(
                f"its indexer cannot choose {self.budget} positions in blocks of {sorted(set(ratios) - {0})}"
            )
        if keys.complete and any(
            not rope or 2 * len(rope.frequencies) > self.index_size for rope in self.ropes
        ):
            keys.complete = False
            keys.refuse(f"its RoPE does not fit the indexer's heads of {self.index_size}")
        self.hashing = Hashing(keys, self.depth) if keys.get("ple.layers", []) != [] else None

    def own_head(self) -> Drafter:
        return Qwen4Head(self)

    def stream(self, run: Run) -> Stream:
        part, branch = "the embedding", Branch(self.embed(run))
        if self.hashing:
            self.hashing.begin(run)
        run.rotate(self.ropes)
        for at in range(self.depth):
            block = Block(run, at, self.epsilon)
            if self.hashing and at == self.hashing.layer:
                x, queries = self.settle(run, branch, block.norm("ple_norm_query", self.streams * self.width))
                yield part, x
                values, convolved = self.ngrams(self.hashing, queries, block)
                (x,) = self.settle(run, Branch(values, residual=x))
                yield f"layer {at} (n-grams)", x
                part, branch = f"layer {at} (the n-grams' convolution)", Branch(convolved, residual=x)
            x, branch = self.token_mixer(branch, block, at, self.recurrent[at])
            yield part, x
            x, branch = self.channel_mixer(branch, block, at)
            yield f"layer {at} ({'DeltaNet' if self.recurrent[at] else 'attention'})", x
            part = f"layer {at} ({'experts' if self.mixture else 'feed-forward'})"
        x, run.notes["mixed"] = self.read(run, branch, "output_hc")
        yield part, x

    def head(self, run: Run, x: Activation) -> Head:
        return Head(x=run.notes["mixed"], norm=None, linear=self.output(run), stream=x)

    def settle(
        self, run: Run, branch: Branch, norm: Norm | None = None, scale: float = 2.0
    ) -> list[Activation]:
        """The streams with the branch added, and with `norm` also each of them normalised."""
        x, by, residual = branch
        count, scale = self.streams, scale if by else 1.0
        op = Inject(
            x=x, by=by, scale=scale, residual=residual, norm=norm, count=count, width=count * self.width
        )
        return run.recorder.add(op)

    def read(self, run: Run, branch: Branch, name: str, injects: bool = False) -> list[Activation]:
        """The streams and their gated mean. With `injects`, also how much of the next branch each takes."""
        weights, wide, origin = run.weights, self.streams * self.width, f"{name}_norm.weight"

        def product(x: Activation, matrix: str, rows: int, gate: Gate | None = None) -> Activation:
            linear = Linear(weights.need(f"{name}_{matrix}.weight", rows, x.width))
            return run.apply(Project(x=x, linears=(linear,), gate=gate))

        halves = {f"{name}_down.weight": (self.rank, wide), f"{name}_inject.weight": (self.streams, wide)}
        weights.allow_fused(f"{name}_down_inject.weight", {**halves})
        # Each use of the norm is divided by the number of streams.
        shares = Derived(f"{name}_norm.shares", (wide,), origin, lambda values: values / self.streams)
        x, normed = self.settle(run, branch, Norm(weights.derive(shares), self.epsilon))
        by = [product(normed, "inject", self.streams)] if injects else []
        gates = product(product(normed, "down", self.rank, "silu"), "up", wide)
        mean = Multiply(out=unnumbered(self.width), x=normed, by=gates, gate="sigmoid", folds=self.streams)
        return [x, run.apply(mean), *by]

    def token_mixer(
        self, branch: Branch, block: Block, at: int, recurrent: bool
    ) -> tuple[Activation, Branch]:
        x, mean, by = self.read(block.run, branch, f"blk.{block.index}.hc_attn", injects=True)
        if recurrent:
            (result,) = block.project(self.recalled(mean, block, None), {"ssm_out": self.width})
        else:
            projected, (chosen,) = self.projected(mean, block, at, None), self.index(mean, block, at)
            mixed = self.attended(projected, block, at, {"block": self.block_size, "chosen": chosen})
            (result,) = block.project(mixed, {"attn_output": self.width})
        return x, Branch(result, by, x)

    def channel_mixer(self, branch: Branch, block: Block, at: int) -> tuple[Activation, Branch]:
        x, mean, by = self.read(block.run, branch, f"blk.{block.index}.hc_ffn", injects=True)
        if self.mixture:
            *_, (_, result) = self.mixture.layer(mean, block, None, switch="ffn_gate_inp_shexp")
        else:
            hidden = block.gated(mean, self.ffn_widths[at], "silu", None)
            (result,) = block.project(hidden, {"ffn_down": self.width})
        return x, Branch(result, by, x)

    def index(self, x: Activation, block: Block, at: int, chooses: bool = True) -> list[Activation]:
        """A block's key is the mean of its positions' keys, rotated as its first position is."""
        run, size, taps = block.run, self.index_size, self.block_size
        rows = {"indexer.k_proj": size} | ({"indexer.q_proj": self.index_heads * size} if chooses else {})
        k, *q = block.project(x, rows)
        rotation = run.notes[self.ropes[at]]
        if rotation not in run.notes:
            run.notes[rotation] = run.filtered(rotation, "indexer.rotation", [1.0] + [0.0] * (taps - 1))
        op = Index(
            q=q[0] if chooses else None,
            k=run.filtered(k, "indexer.mean", [1 / taps] * taps, block.index),
            rotation=rotation,
            k_rotation=run.notes[rotation],
            q_norm=block.norm("indexer.q_norm", size) if chooses else None,
            k_norm=block.norm("indexer.k_norm", size),
            layer=run.state(block.name("indexer")),
            block=taps,
            count=self.budget // taps,
        )
        return run.recorder.add(op)

    def ngrams(self, hashing: Hashing, queries: Activation, block: Block) -> tuple[Activation, Activation]:
        """The n-grams' value, as far as its key matches each stream; and a convolution of that."""
        run, wide = block.run, queries.width
        keys, value = block.project(hashing.look_up(run), {"ple_key": wide, "ple_value": self.width})
        _, keys = self.settle(run, Branch(keys), block.norm("ple_norm_key", wide))
        matches = run.apply(Match(out=unnumbered(self.streams), x=keys, by=queries))
        values, normed = self.settle(
            run, Branch(value, matches), block.norm("ple_norm_conv", wide), scale=1.0
        )
        return values, block.convolve(normed, "ple_conv1d", hashing.taps, "silu", dilation=hashing.length)


class Qwen4Head(NextLayer):
    """Its hidden state is all of the streams, and each is joined with the token."""

    family: Qwen4

    def hidden(self, run: Run, x: Activation) -> Activation:
        return x

    def as_wide_as_hidden(self, x: Activation, block: Block) -> Activation:
        return self.family.settle(block.run, Branch(x))[0]

    def entry(self, embedding: Activation, previous: Activation, block: Block) -> Activation:
        run, width, token = block.run, embedding.width, block.add_norm(embedding, "nextn.enorm")
        _, streams = self.family.settle(run, Branch(previous), block.norm("nextn.hnorm", previous.width))
        pairs = [run.join(token, Slice(streams, start, width)) for start in range(0, streams.width, width)]
        return run.join(*(block.project(pair, {ENTRY: width})[0] for pair in pairs))

    def store(self, x: Activation, block: Block) -> None:
        _, mean = self.family.read(block.run, Branch(x), f"blk.{block.index}.hc_attn")
        self.family.index(mean, block, -1, chooses=False)
        self.family.store(mean, block, -1, None, {"block": self.family.block_size})

    def finish(self, x: Activation, block: Block) -> None:
        run, family = block.run, self.family
        _, branch = family.token_mixer(Branch(x), block, -1, recurrent=False)
        _, branch = family.channel_mixer(branch, block, -1)
        x, mean = family.read(run, branch, f"blk.{block.index}.nextn.hc_head")
        exchange_hidden(run, x)
        run.recorder.add(Head(x=mean, norm=None, linear=self.output(block), stream=x))
