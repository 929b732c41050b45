"""Turns any MODEL that a user may name into a local GGUF file."""

from contextlib import suppress
from pathlib import Path

from kilnlm_exporter.cache import cache_folder, cache_key, mark_used
from kilnlm_exporter.convert import hub
from kilnlm_exporter.convert.hub_names import parse_address
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.errors import ModelFileError

_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".safetensors")


def resolve_model(model: str | Path, progress: bool = False) -> Path:
    """A path is returned as it is, for the reader to judge. A checkpoint is converted into the cache."""
    address = parse_address(model)
    if address is None:
        is_checkpoint = any((Path(model) / name).is_file() for name in ("config.json", "adapter_config.json"))
        return _converted(model, progress) if is_checkpoint else Path(model)
    if address.path or address.tag:
        return hub.download_gguf(address)
    files = hub.list_files(address)
    has_weights = any(name.endswith(".safetensors") for name in files)
    if any(name.endswith(".gguf") for name in files) and not (has_weights and "config.json" in files):
        return hub.download_gguf(address, files)
    return _converted(model, progress)


def find_source(bundle: Bundle) -> Path | None:
    """The very file that a bundle was exported from, if it is beside the bundle, here, or in a cache."""
    source = bundle.manifest.source
    name = Path(source.name).name
    converted = (cache_folder() / "converted").glob("*")
    downloaded = (path.parent for path in hub.downloaded_files(name))
    for folder in (bundle.path.resolve().parent, Path(), *converted, *downloaded):
        with suppress(ModelFileError, OSError, ValueError):
            if GGUFFile(folder / name).sha256() == source.sha256:
                return folder / name
    return None


def _converted(model: str | Path, progress: bool) -> Path:
    from kilnlm_exporter.convert.to_gguf import checkpoint_folder, convert

    folder = checkpoint_folder(model).resolve()
    files = sorted(
        path for depth in ("*", "*/*") for path in folder.glob(depth) if path.suffix in _CHECKPOINT_SUFFIXES
    )
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    path = cache_folder() / "converted" / cache_key(stamps) / f"{hub.model_name(model)}.gguf"
    if is_new := not path.exists():
        convert(model, path, progress=progress)
    mark_used(path.parent, is_new)
    return path
