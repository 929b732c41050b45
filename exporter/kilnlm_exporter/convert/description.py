"""What a checkpoint's small files say: its family, and the metadata of its GGUF."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kilnlm_exporter.convert import hub
from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.convert.pooling import embedder_keys, pooling_keys
from kilnlm_exporter.convert.tokenizer_files import tokenizer_metadata
from kilnlm_exporter.gguf.header import MAX_ARRAY_ITEMS, quoted
from kilnlm_exporter.models.architectures import read_blueprint
from kilnlm_exporter.models.config import RANK
from kilnlm_exporter.models.families import ASSISTANTS, FAMILIES, RERANKERS
from kilnlm_exporter.models.family import MAX_LAYERS
from kilnlm_exporter.models.hf_config import HFConfig
from kilnlm_exporter.models.problems import refusal
from kilnlm_runtime.errors import ModelFileError

ADAPTER_FILE = "adapter_config.json"
_KINDS = [
    (name, kind)
    for name, family in (FAMILIES | ASSISTANTS).items()
    for kind in vars(family).get("checkpoints", ())
]


class Description(NamedTuple):
    settings: HFConfig
    metadata: dict[str, Any]


def describe(model: str | Path, folder: Path) -> Description:
    """Refuses whatever can be judged without the weights."""
    outer = read_json(folder, "config.json")
    if not outer and (folder / ADAPTER_FILE).exists():
        raise ModelFileError(f"{model} is a LoRA adapter, not a model. Export its base model, with --lora.")
    if not outer:
        raise ModelFileError(
            f"{model} has no config.json, so it is not a checkpoint. If it holds GGUF files, name one."
        )
    config = outer
    if isinstance(outer.get("text_config"), dict):  # a model that also sees, of which the text model converts
        config = outer["text_config"] | {"tie_word_embeddings": outer.get("tie_word_embeddings", True)}
        config |= {key: outer[key] for key in ("image_token_id", "backbone_hidden_size") if key in outer}
    architecture, kind = _kind(model, outer.get("architectures"), config.get("model_type"))
    for reranker in RERANKERS[architecture].checkpoints if architecture in RERANKERS else ():
        if issubclass(reranker, kind) and re.search(reranker.known_by, hub.model_name(model), re.IGNORECASE):
            kind, config = reranker, config | {"answers": _ids(folder, reranker.answer_words)}
    problems = list(_general_problems(folder, outer | config, kind))
    try:
        settings = msgspec.convert(kind.standard(config, problems), kind, str_keys=True)
        for key, most in (("vocab_size", MAX_ARRAY_ITEMS // 4), ("num_hidden_layers", MAX_LAYERS)):
            if not 0 < getattr(settings, key) <= most:
                raise refusal(model, [f"its {key} is {getattr(settings, key)}, not from 1 to {most:,}"])
        keys = settings.keys(problems)
        if keys.get("pooling_type") == RANK:
            pooling_keys(folder, problems, also=["LogitScore"])  # to refuse any other module
        else:
            keys |= (embedder_keys if kind.bidirectional else pooling_keys)(folder, problems)
    except msgspec.ValidationError as error:
        raise refusal(model, [f"config.json: {error}"]) from error
    architecture = settings.architecture(architecture)
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}
    metadata |= settings.metadata()
    if architecture not in ASSISTANTS:
        read_blueprint(metadata, settings.vocab_size, problems)
    metadata |= tokenizer_metadata(folder, settings.vocab_size, problems, "bert" in architecture)
    if problems:
        raise refusal(model, problems)
    return Description(settings, metadata)


def _ids(folder: Path, words: tuple[str, ...]) -> list[int | None]:
    model = read_json(folder, "tokenizer.json").get("model")
    ids = model.get("vocab") if isinstance(model, dict) else None
    return [ids.get(word) if isinstance(ids, dict) else None for word in words]


def _kind(model: str | Path, classes: Any, model_type: Any) -> tuple[str, type[HFConfig]]:
    named = [pair for pair in _KINDS if any(classes == [name] for name in pair[1].classes)]
    if len(named) > 1 or not classes:
        named = [pair for pair in named or _KINDS if pair[1].model_type == model_type]
    if named:
        return named[0]
    known = ", ".join(kind.classes[0] for _, kind in _KINDS)
    what = f"it is {quoted(classes or 'of no class')}, with the model_type {quoted(model_type)}"
    raise refusal(model, [f"{what}; kilnlm converts {known}"])


def _general_problems(folder: Path, config: dict[str, Any], kind: type[HFConfig]) -> Iterator[str]:
    packing = config.get("quantization_config")
    if packing and not (isinstance(packing, dict) and packing.get("quant_method") in kind.quantisations):
        yield "its weights are already quantised (quantization_config): name the unquantised checkpoint"
    both_ways = config.get("is_causal") is False or config.get("use_bidirectional_attention") in (True, "all")
    if both_ways and not kind.bidirectional:
        yield "its attention is not causal"
    for key in ("per_layer_config", "transformers_weights"):
        if config.get(key) and key not in kind.__struct_fields__:
            yield f"config.json has {key}"
    if (folder / ADAPTER_FILE).exists():
        yield f"it has an {ADAPTER_FILE}, which transformers would apply: move it out, and use --lora"
