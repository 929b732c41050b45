"""What every encoder has after its layers: pooling, and then dense layers or a reranker's score."""

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.config import POOLINGS, RANK
from kilnlm_exporter.models.family import Family
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Run
from kilnlm_toolchain.ir.step import Activation, AddNorm, Gate, Linear, Norm, Pool, Pooling, Project

DENSE_LAYERS = ("dense_2", "dense_3")  # GGUF names them after the folders that EmbeddingGemma has them in
SCORER = "cls.output.weight"


class Encoder(Family):
    causal = False

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        keys.expect("attention.causal", self.causal)
        keys.expect("pooling_type", *POOLINGS, RANK)
        pooling = keys.integer("pooling_type", 0, least=0)
        self.pooling: Pooling = POOLINGS.get(pooling) or "mean"  # as in sentence-transformers
        self.is_marked_reranker = pooling == RANK
        self.usual_context = min(keys.integer("max_seq_length", self.context, least=2), self.context)
        self.dense_widths = [keys.integer(f"{name}_feat_out", self.width) for name in DENSE_LAYERS]
        self.dense_gates: list[Gate | None] = [
            "tanh" if keys.get(f"{name}_tanh") else None for name in DENSE_LAYERS
        ]

    def ranks(self, run: Run) -> bool:
        return self.is_marked_reranker or run.weights.has(SCORER)

    def lacks(self, file: GGUFFile) -> str | None:
        """What the file's converter left out, if anything."""
        if SCORER in file.shapes and "cls.weight" not in file.shapes:
            return "its converter left out the pooler, without which its scores are wrong"
        return None

    def forward(self, run: Run) -> dict[Activation, str]:
        stream = {x: part for part, x in self.stream(run)}
        x = self.last_norm(run, [*stream][-1])
        if self.ranks(run):
            self.score(run, x)
            return stream
        x = run.apply(Pool(x=x, pooling=self.pooling))
        for name, width, gate in zip(DENSE_LAYERS, self.dense_widths, self.dense_gates, strict=True):
            if run.weights.has(f"{name}.weight"):
                x = dense(run, x, name, width, gate)
        return stream

    def last_norm(self, run: Run, x: Activation) -> Activation:
        return run.apply(AddNorm(x=x, norm=Norm(self.output_norm(run), self.epsilon), residual=None))

    def score(self, run: Run, x: Activation) -> None:
        pooled = run.apply(Pool(x=x, pooling="cls"))
        dense(run, dense(run, pooled, "cls", self.width, "tanh"), "cls.output", 1)


def dense(run: Run, x: Activation, name: str, width: int, gate: Gate | None = None) -> Activation:
    bias = run.weights.need(f"{name}.bias", width) if run.weights.has(f"{name}.bias") else None
    linear = Linear(run.weights.need(f"{name}.weight", width, x.width), bias)
    return run.apply(Project(x=x, linears=(linear,), gate=gate))
