"""A checkpoint's weights as GGUF holds them: their names, the order of their rows, and their types."""

import dataclasses
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm_exporter.convert import checkpoint
from kilnlm_exporter.convert.checkpoint import StoredTensor
from kilnlm_exporter.convert.description import Description
from kilnlm_exporter.convert.pooling import dense_folders
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.architectures import read_blueprint
from kilnlm_exporter.models.drafts import ENTRY
from kilnlm_exporter.models.families import ASSISTANTS
from kilnlm_exporter.models.hf_config import HFConfig, Keys
from kilnlm_exporter.models.hf_tensors import LazyTensor, Tensors, held, stacked, swapped_axes
from kilnlm_exporter.models.problems import refusal, shape_problems
from kilnlm_exporter.models.weights import Shapes, Survey
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.ir.tensors import Weight, quantize, row_blocks

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
# Old checkpoints saved what rope_theta implies. No text passes through the parts that see or hear.
_UNUSED = re.compile(
    r"rotary_emb\.inv_freq$"
    r"|^(model\.)?(vision_tower|visual|multi_modal_projector|audio_tower|embed_vision|embed_audio)\."
)
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})(\..*)")
# As llama.cpp needs them, but for a reranker's head, which is small.
_ALWAYS_F32 = re.compile(
    r"\.bias$|\.ffn_gate_inp|conv(1d)?\.weight$|\.ssm_(a|d|norm)\b|^(position_embd|token_types|cls)\."
)


class ConvertedWeights:
    """A source of tensors. With no `type`, matrices are F16 if the checkpoint's are, and else BF16."""

    def __init__(self, model: str | Path, folder: Path, description: Description, type: str | None) -> None:
        settings = description.settings
        stored, keys = _arranged(model, folder, settings)
        self.metadata = _completed(description, keys, stored)
        stored |= {name: held(values) for name, values in settings.vectors().items()}
        if self.metadata["general.architecture"] in ASSISTANTS:  # only its model can tell what it must hold
            self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        else:
            self.shapes = _fitted(model, settings, self.metadata, stored)
        self._stored = stored
        self.type = type or ("F16" if _EMBEDDING in stored and stored[_EMBEDDING].dtype == "F16" else "BF16")
        self.tensors = {name: self._tensor(name, shape) for name, shape in self.shapes.items()}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        tensor, stored = self.tensors[name], self._stored[name]
        values = stored.read(0, stored.rows).reshape(1, -1) if tensor.rows == 1 else stored.read(start, stop)
        if tensor.type == stored.dtype:
            return np.ascontiguousarray(values).view(np.uint8)
        values = values.astype(np.float32, order="C")
        if tensor.type == "F16" and np.abs(values).max() > np.finfo(np.float16).max:
            raise UsageError(f"{name} has values too large for f16. Convert with --type bf16.")
        return quantize(values, tensor.type)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        type = self.type
        if len(shape) == 1 or _ALWAYS_F32.search(name):
            type = "F32"
        elif self._stored[name].dtype == "MXFP4":
            type = "MXFP4"
        elif type.startswith("Q") and shape[-1] % 32:
            type = "F16"
        elif type == "Q4_0" and name == (_OUTPUT if _OUTPUT in self._stored else _EMBEDDING):
            type = "Q8_0"  # the logits suffer most from rounding, so llama-quantize spares them too
        return Weight(name, math.prod(shape[:-1]), shape[-1], type)


def _fitted(model: str | Path, settings: HFConfig, metadata: dict[str, Any], stored: Tensors) -> Shapes:
    """The shapes to write. The tensors in `stored` must fit the family, and get its order of rows."""
    problems, vectors = list[str](), {name: each.shape for name, each in settings.vectors().items()}
    blueprint = read_blueprint(metadata, settings.vocab_size, problems, stored)
    if blueprint is None:
        raise refusal(model, problems)
    given = {name: tensor.shape for name, tensor in stored.items() if blueprint.used(name)} | vectors
    shapes = _expected(blueprint.survey, settings, given) | vectors
    problems += shape_problems(blueprint.survey.unpadded(given), shapes, {})
    if problems:
        raise refusal(model, problems)
    if blueprint.config.pairing == "neighbours":  # transformers always rotates the halves of a head
        size = blueprint.config.head_size
        for name in filter(re.compile(r"\.attn_[qk]\.").search, shapes):
            stored[name] = stored[name].reordered(swapped_axes(2, size // 2, outer=stored[name].rows // size))
    return shapes


def _completed(description: Description, keys: Keys, stored: Tensors) -> dict[str, Any]:
    """The metadata, with what only the weights tell. config.json may speak of a head that was not saved."""
    metadata, depth = description.metadata, description.settings.num_hidden_layers
    prefix = metadata["general.architecture"] + "."
    if f"blk.{depth}.{ENTRY}.weight" in stored:
        keys = keys | {"block_count": depth + 1, "nextn_predict_layers": 1}
        added = description.settings.head_layer()
        keys |= {key: [*metadata[prefix + key], added[key]] for key in added if prefix + key in metadata}
    return metadata | {prefix + key: value for key, value in keys.items()}


def _arranged(model: str | Path, folder: Path, settings: HFConfig) -> tuple[Tensors, Keys]:
    stored = {
        name: each
        for name, each in checkpoint.stored_tensors(folder).items()
        if not (_UNUSED.search(name) or settings.is_unused(name))
    }
    for layer, path in dense_folders(folder).items():
        own = checkpoint.read_header(folder / path / checkpoint.WEIGHTS_FILE)
        stored |= {name.replace("linear", layer): each for name, each in own.items()}
    if dtypes := {
        tensor.dtype
        for name, tensor in stored.items()
        if tensor.dtype not in checkpoint.DTYPES
        if not (tensor.dtype in checkpoint.INTEGERS and settings.holds_bytes(name))
    }:
        raise refusal(model, [f"it has weights of the type {', '.join(sorted(dtypes))}"])
    groups: dict[str, dict[int | None, LazyTensor]] = defaultdict(dict)  # by expert, if each has its own
    for name, tensor in stored.items():
        match = _EXPERT.fullmatch(name)
        group, number = (
            groups[settings.gguf_name(match[1] + match[3] if match else name)],
            match and int(match[2]),
        )
        if number in group:
            raise refusal(model, [f"it holds {quoted(name)} under two names"])
        group[number] = _lazy(tensor)
    try:
        tensors = {
            name: group.get(None) or stacked([group[number] for number in range(len(group))])
            for name, group in groups.items()
        }
        keys = settings.take_keys(tensors)
        settings.arrange(tensors)
    except (ValueError, LookupError) as error:
        raise refusal(model, [f"its tensors do not fit config.json, or one is missing: {error}"]) from error
    if settings.tie_word_embeddings:
        _tie(tensors)
    return tensors, keys


def _lazy(tensor: StoredTensor) -> LazyTensor:
    shape = tensor.shape or (1,)
    matrix = dataclasses.replace(tensor, shape=(math.prod(shape[:-1]), shape[-1]) if shape[1:] else shape)
    return LazyTensor(shape, tensor.dtype, matrix.read)


def _expected(survey: Survey, settings: HFConfig, stored: Shapes) -> Shapes:
    """Exactly what transformers loads. It would make up a missing tensor, and pass over any other."""
    biases = tuple(f".{name}.bias" for name in settings.biased())

    def loaded(name: str) -> bool:
        if name.endswith(".bias"):
            return name.endswith(biases)
        return name in stored or (name == _OUTPUT and not settings.tie_word_embeddings)

    return survey.required | {name: shape for name, shape in survey.optional.items() if loaded(name)}


def _tie(stored: Tensors) -> None:
    """As in transformers, either matrix stands for both, unless both are there and differ."""
    if _OUTPUT in stored and (_EMBEDDING not in stored or _equal(stored[_EMBEDDING], stored[_OUTPUT])):
        stored.setdefault(_EMBEDDING, stored.pop(_OUTPUT))


def _equal(a: LazyTensor, b: LazyTensor) -> bool:
    if a.shape != b.shape or len(a.shape) != 2 or 0 in a.shape:
        return False
    blocks = row_blocks(Weight("", *a.shape, a.dtype))
    return all(
        (a.read(*rows).astype(np.float32) == b.read(*rows).astype(np.float32)).all() for rows in blocks
    )
