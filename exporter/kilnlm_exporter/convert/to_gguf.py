"""A Hugging Face Llama checkpoint to a GGUF file, a block of rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
from rich.console import Console
from rich.progress import Progress

from kilnlm_exporter.convert import checkpoint, hub
from kilnlm_exporter.convert.checkpoint import StoredTensor
from kilnlm_exporter.convert.tokenizer_files import tokenizer_metadata
from kilnlm_exporter.gguf.header import MAX_ARRAY_ITEMS, quoted
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_exporter.models import rope
from kilnlm_exporter.models.architectures import Blueprint, read_blueprint, refusal
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.weights import ROPE_DIVISORS, WithVectors, shape_problems
from kilnlm_runtime.errors import ModelFileError, UsageError
from kilnlm_toolchain.tensors import Weight, quantize

TYPES = ("bf16", "f16", "q8_0", "q4_0")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "*.jinja",
]


class _RopeParameters(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: str = ""
    type: str = "default"  # the older name
    rope_theta: float | None = None
    factor: float = 1.0
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    partial_rotary_factor: float = 1.0
    finetuned: bool = False


class _LlamaConfig(msgspec.Struct):
    """What config.json says, with the defaults of transformers."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = rope.DEFAULT_BASE
    rope_scaling: _RopeParameters | None = None
    rope_parameters: _RopeParameters | None = None  # its name since transformers 5
    sliding_window: int | None = None
    partial_rotary_factor: float = 1.0
    quantization_config: Any = None

    @property
    def rope(self) -> _RopeParameters:
        given = self.rope_scaling or self.rope_parameters or _RopeParameters()
        return msgspec.structs.replace(
            given,
            rope_type=given.rope_type or given.type,
            rope_theta=given.rope_theta or self.rope_theta,
            original_max_position_embeddings=given.original_max_position_embeddings
            or self.max_position_embeddings,
        )


def convert(
    hf_model: str | Path, output: str | Path, type: str | None = None, progress: bool = False
) -> Path:
    """Convert a checkpoint's folder or name. With no `type`, an F16 checkpoint gives f16 and others bf16."""
    output = Path(output)
    if type is not None and type not in TYPES:
        raise UsageError(f"There is no type {type!r} to convert to. Choose from: {', '.join(TYPES)}.")
    if output.exists() and not (output.is_file() and output.suffix == ".gguf"):
        raise UsageError(f"{output} exists, and is not a .gguf file. Choose another output.")
    folder = checkpoint_folder(hf_model)
    settings, metadata, blueprint = _describe(hf_model, folder)
    stored = _stored_weights(hf_model, folder, settings, blueprint)
    type = type or ("f16" if stored["token_embd.weight"].dtype == "F16" else "bf16")
    metadata |= {
        "general.name": (hub.repository_name(hf_model) or folder.resolve().name).rpartition("/")[2],
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{type.upper()}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    source = WithVectors(
        _ConvertedSource(stored, blueprint.config, type.upper()), _divisors(settings, blueprint)
    )
    with Progress(console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task("Converting", total=sum(tensor.size for tensor in source.tensors.values()))
        write_gguf(output, metadata, source, lambda size: bar.advance(task, size))
    return output


def checkpoint_folder(model: str | Path) -> Path:
    """A local checkpoint. A name is downloaded, its weights only once its small files have passed."""
    if repository := hub.repository_name(model):
        folder = hub.download_files(repository, [*_SMALL_FILES, checkpoint.INDEX_FILE])
        if not all((folder / name).exists() for name in checkpoint.weight_files(folder)):
            _describe(model, folder)
            return hub.download_files(
                repository, [*_SMALL_FILES, checkpoint.INDEX_FILE, *checkpoint.weight_files(folder)]
            )
        return folder
    if not Path(model).is_dir():
        raise ModelFileError(
            f"{model} is not a folder. Give a checkpoint's folder, or a name like owner/model."
        )
    return Path(model)


def _describe(model: str | Path, folder: Path) -> tuple[_LlamaConfig, dict[str, Any], Blueprint]:
    config = checkpoint.read_json(folder, "config.json")
    if not config:
        raise ModelFileError(
            f"{model} has no config.json, so it is not a checkpoint. If it holds GGUF files, name one."
        )
    classes = config.get("architectures") or config.get("model_type")
    if classes not in (["LlamaForCausalLM"], ["MistralForCausalLM"], "llama", "mistral"):
        raise refusal(
            model, [f"only Llama and Mistral checkpoints convert, not {quoted(classes)}: use a GGUF of it"]
        )
    try:
        settings = msgspec.convert(config, _LlamaConfig)
    except msgspec.ValidationError as error:
        raise refusal(model, [f"config.json: {error}"]) from error
    if not 0 < settings.vocab_size <= MAX_ARRAY_ITEMS // 4:
        raise refusal(model, [f"its vocab_size is {settings.vocab_size}"])
    problems = list(_config_problems(settings))
    metadata = _model_metadata(settings)
    blueprint = read_blueprint(metadata, settings.vocab_size, problems)
    metadata |= tokenizer_metadata(folder, settings.vocab_size, problems)
    if blueprint is None or problems:
        raise refusal(model, problems)
    return settings, metadata, blueprint


def _config_problems(settings: _LlamaConfig) -> Iterator[str]:
    if settings.hidden_act not in ("silu", "swish"):
        yield f"its activation is {quoted(settings.hidden_act)}, not SiLU"
    if settings.quantization_config:
        yield "its weights are already quantised (quantization_config)"
    if settings.partial_rotary_factor != 1 or settings.rope.partial_rotary_factor != 1:
        yield "it rotates only part of each head (partial_rotary_factor)"


def _model_metadata(settings: _LlamaConfig) -> dict[str, Any]:
    heads, scaling = settings.num_attention_heads, settings.rope
    head_size = settings.head_dim or settings.hidden_size // max(heads, 1)
    context = settings.max_position_embeddings
    values: dict[str, Any] = {
        "vocab_size": settings.vocab_size,
        # GGUF's llama has no sliding window. Within the first window, that makes no difference.
        "context_length": min(context, settings.sliding_window or context),
        "block_count": settings.num_hidden_layers,
        "embedding_length": settings.hidden_size,
        "feed_forward_length": settings.intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": settings.num_key_value_heads or heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": settings.rms_norm_eps,
        "rope.dimension_count": head_size,
        "rope.freq_base": scaling.rope_theta,
    }
    if scaling.rope_type not in ("default", "llama3"):
        values |= {"rope.scaling.type": scaling.rope_type, "rope.scaling.factor": scaling.factor}
    if scaling.rope_type == "yarn":
        values["rope.scaling.original_context_length"] = scaling.original_max_position_embeddings
        values |= {
            "rope.scaling.yarn_beta_fast": scaling.beta_fast,
            "rope.scaling.yarn_beta_slow": scaling.beta_slow,
        }
    return {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in values.items()}


def _divisors(settings: _LlamaConfig, blueprint: Blueprint) -> dict[str, np.ndarray]:
    scaling = settings.rope
    if scaling.rope_type != "llama3":
        return {}
    (frequencies,) = blueprint.frequencies.values()
    turns = scaling.low_freq_factor, scaling.high_freq_factor
    original = scaling.original_max_position_embeddings or 0
    return {ROPE_DIVISORS: rope.llama3_divisors(frequencies, scaling.factor, *turns, original)}


def _stored_weights(
    model: str | Path, folder: Path, settings: _LlamaConfig, blueprint: Blueprint
) -> dict[str, StoredTensor]:
    """The checkpoint's tensors, under GGUF's names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings.num_hidden_layers)
    stored = {
        names.get_name(name, try_suffixes=(".weight", ".bias")) or name: tensor
        for name, tensor in checkpoint.stored_tensors(folder).items()
        if not name.endswith("rotary_emb.inv_freq")  # old checkpoints saved what rope_theta implies
    }
    required = dict(blueprint.required)
    if not settings.tie_word_embeddings:
        required["output.weight"] = required["token_embd.weight"]
    elif "output.weight" in stored:
        stored.setdefault("token_embd.weight", stored.pop("output.weight"))
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    problems = list(shape_problems(shapes, required, blueprint.optional))
    if dtypes := {tensor.dtype for tensor in stored.values()} - set(checkpoint.DTYPES):
        problems.append(f"it has weights of the type {', '.join(sorted(dtypes))}")
    if problems:
        raise refusal(model, problems)
    return {name: stored[name] for name in required | blueprint.optional if name in stored}


class _ConvertedSource:
    def __init__(self, stored: dict[str, StoredTensor], config: ModelConfig, type: str) -> None:
        self.stored, self.head_size = stored, config.head_size
        self.tensors = {name: self._tensor(name, type) for name in stored}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        tensor, stored = self.tensors[name], self.stored[name]
        if len(stored.shape) == 1:
            values = self._rows(name, 0, tensor.columns).T
        else:
            values = self._rows(name, start, stop)
        if tensor.type == stored.dtype:
            return np.ascontiguousarray(values).view(np.uint8)
        values = values.astype(np.float32, order="C")
        if tensor.type == "F16" and np.abs(values).max() > np.finfo(np.float16).max:
            raise UsageError(f"{name} has values too large for f16. Convert with --type bf16.")
        return quantize(values, tensor.type)

    def _rows(self, name: str, start: int, stop: int) -> np.ndarray:
        if ".attn_q." not in name and ".attn_k." not in name:
            return self.stored[name].read(start, stop)
        # transformers rotates the two halves of a head together, and GGUF's llama rotates neighbours.
        size = self.head_size
        first, last = start // size * size, -(-stop // size) * size
        halves = self.stored[name].read(first, last).reshape((last - first) // size, 2, size // 2, -1)
        return halves.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]

    def _tensor(self, name: str, type: str) -> Weight:
        shape = self.stored[name].shape
        if len(shape) == 1:
            return Weight(name, 1, shape[0], "F32")
        if type.startswith("Q") and shape[-1] % 32:
            type = "F16"
        elif type == "Q4_0" and name == (
            "output.weight" if "output.weight" in self.stored else "token_embd.weight"
        ):
            type = "Q8_0"  # the logits suffer most from rounding, so llama-quantize spares them too
        return Weight(name, shape[-2], shape[-1], type)
