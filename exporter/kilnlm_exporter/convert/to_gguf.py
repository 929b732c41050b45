"""A Hugging Face checkpoint to a GGUF file, a block of rows at a time."""

from pathlib import Path

import gguf
from rich.console import Console
from rich.progress import Progress

from kilnlm_exporter.convert import checkpoint, hub
from kilnlm_exporter.convert.description import ADAPTER_FILE, describe
from kilnlm_exporter.convert.pooling import MODULES_FILE, PROMPTS_FILE, SETTINGS_FILE, dense_folders
from kilnlm_exporter.convert.weights import ConvertedWeights
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_runtime.errors import ModelFileError, UsageError

TYPES = ("bf16", "f16", "q8_0", "q4_0")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "*.jinja",
    ADAPTER_FILE,
    MODULES_FILE,
    PROMPTS_FILE,
    SETTINGS_FILE,
    "*/config.json",  # of sentence-transformers' modules
]


def convert(
    hf_model: str | Path, output: str | Path, type: str | None = None, progress: bool = False
) -> Path:
    """Convert a checkpoint's folder or name. With no `type`, an F16 checkpoint gives f16 and others bf16."""
    output = Path(output)
    check_request(output, type)
    folder = checkpoint_folder(hf_model)
    description = describe(hf_model, folder)
    source = ConvertedWeights(hf_model, folder, description, type and type.upper())
    metadata = source.metadata | {
        "general.name": hub.model_name(hf_model),
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{source.type}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    with Progress(console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task("Converting", total=sum(tensor.size for tensor in source.tensors.values()))
        write_gguf(output, metadata, source, lambda size: bar.advance(task, size), shapes=source.shapes)
    return output


def check_request(output: Path, type: str | None) -> None:
    if type is not None and type not in TYPES:
        raise UsageError(f"There is no type {type!r} to convert to. Choose from: {', '.join(TYPES)}.")
    if output.exists() and not (output.is_file() and output.suffix == ".gguf"):
        raise UsageError(f"{output} exists, and is not a .gguf file. Choose another output.")


def checkpoint_folder(model: str | Path) -> Path:
    """A local checkpoint. A name is downloaded, its weights only once its small files have passed."""
    if repository := hub.repository_name(model):
        folder = hub.download_files(repository, [*_SMALL_FILES, checkpoint.INDEX_FILE])
        dense = [f"{path}/{checkpoint.WEIGHTS_FILE}" for path in dense_folders(folder).values()]
        weights = [*checkpoint.weight_files(folder), *dense]
        if not all((folder / name).exists() for name in weights):
            describe(model, folder)
            return hub.download_files(repository, [*_SMALL_FILES, checkpoint.INDEX_FILE, *weights])
        return folder
    if not Path(model).is_dir():
        raise ModelFileError(
            f"{model} is not a folder. Give a checkpoint's folder, or a name like owner/model."
        )
    return Path(model)
