"""Turns any MODEL that a user may name into a local GGUF file."""

from contextlib import suppress
from pathlib import Path

from kilnlm_exporter.cache import cache_folder, cache_key, mark_used
from kilnlm_exporter.convert import hub
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.bundle import Bundle
from kilnlm_runtime.errors import ModelFileError


def resolve_model(model: str | Path, progress: bool = False) -> Path:
    """A path is returned as it is, for the reader to judge. A checkpoint is converted into the cache."""
    if hub.repository_name(model) or (Path(model) / "config.json").is_file():
        return _converted(model, progress)
    if isinstance(model, str) and model.startswith(hub.SCHEME):
        return hub.download_gguf(model)
    return Path(model)


def find_source(bundle: Bundle) -> Path | None:
    """The very file that a bundle was exported from, if it is beside the bundle, here, or in the cache."""
    source = bundle.manifest.source
    name = Path(source.name).name
    converted = (cache_folder() / "converted").glob("*")
    for folder in (bundle.path.resolve().parent, Path(), *converted):
        with suppress(ModelFileError, OSError, ValueError):
            if GGUFFile(folder / name).sha256() == source.sha256:
                return folder / name
    return None


def _converted(model: str | Path, progress: bool) -> Path:
    from kilnlm_exporter.convert.to_gguf import checkpoint_folder, convert

    folder = checkpoint_folder(model).resolve()
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors"))
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    name = (hub.repository_name(model) or folder.name).rpartition("/")[2]
    path = cache_folder() / "converted" / cache_key(stamps) / f"{name}.gguf"
    if is_new := not path.exists():
        convert(model, path, progress=progress)
    mark_used(path.parent, is_new)
    return path
