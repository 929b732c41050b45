"""Finds a model that Ollama has downloaded, by its name there."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from kilnlm_runtime.errors import ModelFileError

_NAME = re.compile(r"(?:(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_WEIGHTS = "application/vnd.ollama.image.model"
_PROJECTOR = "application/vnd.ollama.image.projector"
_OF_THE_SERVICE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux puts them


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


def find(model: str | Path) -> tuple[Path, Path | None] | None:
    """Its file, and its projector's. None if the name may mean something else: a local path comes first."""
    if isinstance(model, Path) or os.path.lexists(model) or not (name := _NAME.fullmatch(model.strip())):
        return None
    wanted = f"{name[1] or 'library'}/{name[2]}/{name[3] or 'latest'}".lower()
    chosen = os.environ.get("OLLAMA_MODELS")
    for store in [Path(chosen)] if chosen else [Path.home() / ".ollama/models", _OF_THE_SERVICE]:
        with suppress(PermissionError):
            for manifest in store.glob("manifests/*/*/*/*"):
                if "/".join(manifest.parts[-3:]).lower() == wanted:
                    return _blobs(store / "blobs", manifest, model)
    if name[3] and not name[1]:
        raise ModelFileError(
            f"{model} is not a local path, and no Ollama store here has it (OLLAMA_MODELS names one). Run "
            f"`ollama pull {model}`, or name the model as Hugging Face does, such as owner/repo:Q4_K_M."
        )
    return None


def _blobs(folder: Path, manifest: Path, model: str) -> tuple[Path, Path | None]:
    with suppress(msgspec.MsgspecError, KeyError):
        blobs = {
            layer.media_type: folder / layer.digest.replace(":", "-")
            for layer in reversed(msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers)
            if re.fullmatch("sha256:[0-9a-f]{64}", layer.digest)
        }
        return blobs[_WEIGHTS], blobs.get(_PROJECTOR)
    raise ModelFileError(f"Ollama's {manifest} names no GGUF file. Run `ollama pull {model}` again.")
