"""How a GGUF file becomes a model of one of the families, or a refusal."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import Metadata, array_length, quoted
from kilnlm_exporter.gguf.ollama import standard_metadata
from kilnlm_exporter.gguf.scales import UNUSED_SCALES, ScaledWeights, matrix_scales
from kilnlm_exporter.models.config import (
    DRAFTING,
    POOLINGS,
    RANK,
    LayerConfig,
    ModelConfig,
    RopeSummary,
    StateShape,
    Variant,
)
from kilnlm_exporter.models.encoder import Encoder
from kilnlm_exporter.models.families import ASSISTANTS, FAMILIES, RERANKERS
from kilnlm_exporter.models.family import Family
from kilnlm_exporter.models.head_files import has_head, head_refusal, is_only_a_head, with_head
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Run
from kilnlm_exporter.models.problems import refusal, shape_problems, type_problems
from kilnlm_exporter.models.recorder import Recorder
from kilnlm_exporter.models.weights import Survey
from kilnlm_exporter.tokenizer.vocabulary import vocabulary_problems
from kilnlm_toolchain.ir import step
from kilnlm_toolchain.ir.tensors import WeightSource

# Keys that change the result, with the values at which they do not. A family may read one instead.
_NEUTRAL_VALUES = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.mscale": (0, 1),
    "ssm.v_head_reordered": (True,),
}


@dataclass(frozen=True)
class Blueprint:
    """What a model's metadata and the names of its tensors say about it."""

    config: ModelConfig
    family: Family
    survey: Survey
    ops: tuple[step.Op, ...]  # as if every weight were F32
    draft: tuple[step.Op, ...]

    def used(self, name: str) -> bool:
        """Whether a tensor of that name has to be one that the model knows."""
        of_the_head = bool(self.draft) and name.startswith(f"blk.{self.family.depth}.")
        return of_the_head or not name.startswith(self.family.ignored)


@dataclass(frozen=True)
class SourceModel:
    name: str
    config: ModelConfig
    source: WeightSource
    file: GGUFFile  # with the tensors of `draft_file` too
    ops: tuple[step.Op, ...]  # as in its blueprint, and then those of its draft
    draft_file: GGUFFile | None = None


def open_model(
    path: str | Path,
    context: int | None = None,
    *,
    draft: str | Path | None = None,
    head: bool = True,
    images: bool = False,
) -> SourceModel:
    """`context` is the length that an export fixes, if it does. Some models choose their RoPE by it.

    `draft` is a file with a head for drafts. Without it the model has its own, if there is one, and `head`.
    """
    file, draft_file = GGUFFile(path), None
    blueprint, problems = examine(file, context, Variant(drafts=head and not draft, images=images))
    if blueprint is None or problems:
        raise refusal(path, problems)
    if draft:
        file, assistant = with_head(file, draft_file := GGUFFile(draft))
        blueprint, problems = examine(file, context, Variant(True, assistant, images))
        if blueprint and not blueprint.draft:
            problems.append(f"kilnlm runs no head of the architecture {blueprint.config.architecture}")
        if blueprint is None or problems:
            raise head_refusal(file, draft_file, problems)
    source = blueprint.survey.source(ScaledWeights(file))
    ops = blueprint.ops + blueprint.draft
    return SourceModel(model_name(file), blueprint.config, source, file, ops, draft_file)


def model_name(file: GGUFFile) -> str:
    name = file.metadata.get("general.name")
    return name[:200] if name and isinstance(name, str) else file.paths[0].stem


def family_of(config: ModelConfig) -> Family:
    """An older bundle may hold Ollama's keys."""
    keys = standard_metadata(Metadata(config.keys | {"general.architecture": config.architecture}), {})
    context = None if config.short_context else config.context
    return _family(Hyperparameters(keys, config.architecture, []), context, config.variant)


def _family(keys: Hyperparameters, context: int | None, variant: Variant) -> Family:
    ranks = keys.architecture in RERANKERS and keys.metadata.get(f"{keys.architecture}.pooling_type") == RANK
    family = (RERANKERS if ranks else FAMILIES)[keys.architecture](keys, context)
    if variant.assistant:
        own = Hyperparameters(variant.assistant, variant.assistant["general.architecture"], keys.problems)
        family.drafter = ASSISTANTS[own.architecture](own, family)
        keys.complete &= own.complete
    elif variant.drafts:
        family.drafter = family.own_head()
    if variant.images and (isinstance(family, Encoder) or not family.takes_images):
        keys.refuse("it takes no images")
    return family


def examine(
    file: GGUFFile, context: int | None = None, variant: Variant = DRAFTING
) -> tuple[Blueprint | None, list[str]]:
    """A file's blueprint, if its metadata gives one, and every reason why it cannot be exported."""
    if kind := _other_kind(file):
        return None, [kind]
    problems: list[str] = []
    embedding = file.tensors.get("token_embd.weight")
    rows = embedding.rows if embedding else 0
    tokens = array_length(file.metadata, "tokenizer.ggml.tokens") or rows
    blueprint = read_blueprint(file.metadata, tokens, problems, file.shapes, context, variant)
    if blueprint:
        scales = set(matrix_scales(file).values())
        used = {
            name: shape
            for name, shape in blueprint.survey.unpadded(file.shapes).items()
            if blueprint.used(name) and not (name.endswith(UNUSED_SCALES) or name in scales)
        }
        problems += shape_problems(used, blueprint.survey.required, blueprint.survey.optional)
        if isinstance(blueprint.family, Encoder) and (lack := blueprint.family.lacks(file)):
            problems.append(f"{lack}: export the model's safetensors checkpoint")
    return blueprint, [*problems, *type_problems(file), *vocabulary_problems(file.metadata)]


def read_blueprint(
    metadata: Mapping[str, Any],
    vocab: int,
    problems: list[str],
    names: Collection[str] = (),
    context: int | None = None,
    variant: Variant = DRAFTING,
) -> Blueprint | None:
    """Runs the family's forward pass on descriptions. Returns None if `problems` leave shapes unknown.

    It drafts if `variant` asks for that, and there is a head.
    """
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in FAMILIES:
        problems.append(f"the architecture {quoted(name)} is not one of {', '.join(FAMILIES)}")
        return None
    keys = Hyperparameters(metadata, name, problems)
    drafts = bool(variant.assistant) or (variant.drafts and has_head(metadata, names))
    family = _family(keys, context, msgspec.structs.replace(variant, drafts=drafts))
    used = dict(keys.used)
    for key, neutral in _NEUTRAL_VALUES.items():
        if f"{name}.{key}" not in used:
            keys.expect(key, *neutral)
    if not isinstance(family, Encoder):
        keys.expect("pooling_type", *POOLINGS)
    pooling = POOLINGS.get(keys.integer("pooling_type", 0, least=0))
    if not keys.complete:
        return None
    recorder, survey = Recorder(), Survey(names)
    family.forward(run := Run(recorder, survey, vocab, variant.images))
    ops, draft = split_passes(recorder.ops)
    if not any(isinstance(op, step.Attend) and op.q for op in ops):
        problems.append("none of its layers attends")
        return None
    if not any(isinstance(op, step.Project | step.Experts) and op.gate for op in ops):
        problems.append("it has no feed-forward layer")
        return None
    config = _summary(name, family, vocab, ops, pooling, used)
    config = msgspec.structs.replace(config, variant=msgspec.structs.replace(variant, drafts=bool(draft)))
    if isinstance(family, Encoder):
        config = _as_encoder(config, family, run)
    turned = {op.out.width for op in ops if isinstance(op, step.Rotation)}
    sizes = {layer.head_size for layer in config.layers}
    for key, values in (
        ("attention.key_length", sizes),
        ("attention.value_length", sizes),
        ("rope.dimension_count", turned),
    ):
        if values and f"{name}.{key}_swa" not in used:
            keys.expect(f"{key}_swa", *values)
    return Blueprint(config, family, survey, ops, draft)


def split_passes(ops: list[step.Op]) -> tuple[tuple[step.Op, ...], tuple[step.Op, ...]]:
    """The model's own ops, and those of its draft."""
    end = next((index + 1 for index, op in enumerate(ops) if isinstance(op, step.Head)), len(ops))
    return tuple(ops[:end]), tuple(ops[end:])


def _summary(
    name: str,
    family: Family,
    vocab: int,
    ops: tuple[step.Op, ...],
    pooling: step.Pooling | None,
    keys: dict[str, Any],
) -> ModelConfig:
    ropes: dict[step.Activation | None, RopeSummary] = {
        op.out: RopeSummary(op.frequencies.name, op.magnitude) for op in ops if isinstance(op, step.Rotation)
    }
    attentions = [op for op in ops if isinstance(op, step.Attend) and op.q]
    mixture = next((op for op in ops if isinstance(op, step.Experts)), None)
    projections = [op for op in ops if isinstance(op, step.Project) and op.gate]
    gated = mixture or max(projections, key=lambda op: len(op.linears))  # not a mixer of residual streams
    return ModelConfig(
        architecture=name,
        vocab=vocab,
        context=family.context,
        width=family.width,
        ffn_width=mixture.matrices()[0].rows if mixture else step.outputs(gated)[0].width,
        heads=attentions[0].heads,
        kv_heads=attentions[0].kv_heads,
        head_size=attentions[0].head_size,
        norm_epsilon=family.epsilon,
        embedding_scale=family.embedding_scale,
        attention_scale=attentions[0].scale,
        gate=gated.gate or "silu",
        pairing=attentions[0].pairing,
        layers=tuple(
            LayerConfig(ropes.get(op.rotation), op.window, op.heads, op.kv_heads, op.head_size)
            for op in attentions
        ),
        depth=family.depth,
        experts=mixture.count if mixture else 0,
        used_experts=mixture.used if mixture else 0,
        states=tuple(StateShape(op.state_shape, isinstance(op, step.Recurrent)) for op in step.stateful(ops)),
        pooling=pooling,
        keys=keys,
        short_context=max((rope.short_context for rope in family.ropes if rope), default=0),
    )


def _as_encoder(config: ModelConfig, family: Encoder, run: Run) -> ModelConfig:
    return msgspec.structs.replace(
        config,
        task="rerank" if family.ranks(run) else "embed",
        pooling=next(op.pooling for op in run.recorder.ops if isinstance(op, step.Pool)),
        states=(),
        usual_context=family.usual_context,
    )


def _other_kind(file: GGUFFile) -> str | None:
    kind, architecture = file.metadata.get("general.type"), file.metadata.get("general.architecture")
    if kind == "adapter" or "adapter.type" in file.metadata:
        return "it is a LoRA adapter, not a model: export its base model, with --lora"
    if kind in ("mmproj", "projector", "clip-vision") or architecture == "clip":
        return "it is a multimodal projector, not a language model: use the GGUF that goes with it"
    if is_only_a_head(file):
        return "it is only a head for drafts: run `kilnlm export MODEL --draft THIS_FILE` with its model"
    if kind == "imatrix":
        return "it is an importance matrix, not a model"
    return None if file.shapes else "it holds no tensors, as a vocabulary-only file does"
