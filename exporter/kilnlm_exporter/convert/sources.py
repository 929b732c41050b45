"""Turns any MODEL that a user may name into a local GGUF file."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kilnlm_exporter.cache import cache_folder, cache_key, mark_used
from kilnlm_exporter.convert import hub, ollama_store
from kilnlm_exporter.convert.hub_names import parse_address
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.errors import ModelFileError

_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".safetensors")


class Origin(NamedTuple):
    """A model on this machine: a GGUF file, or a checkpoint's folder with the name that it was given by."""

    path: Path
    checkpoint: str | Path | None = None
    type: str | None = None  # to convert that to

    @property
    def identity(self) -> tuple[str, str | None]:
        return str(self.path.resolve()), self.type

    def stamps(self) -> list[tuple[str, int, int]]:
        """They change with any of its files."""
        if self.checkpoint is None:
            files = list(GGUFFile(self.path).paths)
        else:
            found = (path for depth in ("*", "*/*") for path in self.path.glob(depth))
            files = sorted(path for path in found if path.suffix in _CHECKPOINT_SUFFIXES and path.exists())
        return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]

    def gguf(self, progress: bool) -> Path:
        """A checkpoint is converted into the cache."""
        if self.checkpoint is None:
            return self.path
        if is_new := not (path := self._converted()).exists():
            from kilnlm_exporter.convert.to_gguf import convert

            convert(self.checkpoint, path, self.type, progress=progress)
        mark_used(path.parent, is_new)
        return path

    @contextmanager
    def briefly(self, progress: bool) -> Iterator[Path]:
        """For a bundle that kilnlm keeps, beside which a conversion would be a second copy of the weights."""
        path = self.gguf(progress)
        yield path
        if self.checkpoint is not None:
            shutil.rmtree(path.parent, ignore_errors=True)

    def _converted(self) -> Path:
        name = "-".join(
            filter(None, [hub.model_name(self.checkpoint or ""), self.type and self.type.upper()])
        )
        return cache_folder() / "converted" / cache_key(self.stamps(), self.type) / f"{name}.gguf"


def resolve_model(model: str | Path, progress: bool = False) -> Path:
    """A path is returned as it is, for the reader to judge."""
    return locate(model).gguf(progress)


def locate(model: str | Path) -> Origin:
    """Downloads it if need be."""
    if blob := ollama_store.find(model):
        return Origin(blob)
    address = parse_address(model)
    if address is None:
        is_checkpoint = any((Path(model) / name).is_file() for name in ("config.json", "adapter_config.json"))
        return _checkpoint(model) if is_checkpoint else Origin(Path(model))
    if address.path:
        return Origin(hub.download_gguf(address))
    files, tag = hub.list_files(address), (address.tag or "").lower()
    ggufs = [name.lower() for name in files if name.endswith(".gguf")]
    has_checkpoint = "config.json" in files and any(name.endswith(".safetensors") for name in files)
    if not tag:
        return (
            Origin(hub.download_gguf(address, files)) if ggufs and not has_checkpoint else _checkpoint(model)
        )
    if not has_checkpoint or any(tag in name for name in ggufs):
        return Origin(hub.download_gguf(address, files))
    from kilnlm_exporter.convert.to_gguf import TYPES

    if tag not in TYPES:
        raise ModelFileError(
            f"{address.repository} is a checkpoint, which converts to {', '.join(TYPES).upper()}. "
            f"Choose one of those, or a repository that has a GGUF file in {address.tag}."
        )
    return _checkpoint(
        f"hf://{address.repository}" + (f"@{address.revision}" if address.revision else ""), tag
    )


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


def _checkpoint(model: str | Path, type: str | None = None) -> Origin:
    from kilnlm_exporter.convert.to_gguf import checkpoint_folder

    return Origin(checkpoint_folder(model).resolve(), model, type)
