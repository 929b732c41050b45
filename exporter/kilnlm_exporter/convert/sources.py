"""Turns any MODEL that a user may name into a local GGUF file."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kilnlm_exporter.cache import cache_folder, cache_key, mark_used
from kilnlm_exporter.convert import hub, ollama_store
from kilnlm_exporter.convert.hub_names import Address, parse_address
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import Source
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError

NO_PROJECTOR = "none"
_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".safetensors")


class Origin(NamedTuple):
    """A model on this machine: a GGUF file, or a checkpoint's folder with the name that it was given by."""

    path: Path
    checkpoint: str | Path | None = None
    type: str | None = None  # to convert that to
    address: Address | None = None  # that the file came from
    beside: Path | None = None  # the projector that Ollama keeps for it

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

    def projector(self, named: str | Path | None, progress: bool) -> Path | None:
        """The one that is named, or else the model's own. If that cannot run, the model still reads text."""
        if named == NO_PROJECTOR:
            return None
        if named is not None:
            address = parse_address(named)
            if address and not address.names_file:  # a repository: its own, for a file like this one
                return hub.download_projector(address, self.path) or locate(named)._tower()
            origin = locate(named)
            return (origin.beside or origin.path) if origin.checkpoint is None else origin._tower()
        from kilnlm_exporter.vision.tower import read_tower

        try:
            if found := self._own_projector():
                read_tower(found, GGUFFile(self.gguf(progress)))
            return found
        except UnsupportedModelError as error:
            reasons = "; ".join(line[4:] for line in str(error).splitlines() if line.startswith("  - "))
            warnings.warn(f"The model will read only text. Of its projector: {reasons}.", stacklevel=2)
            return None

    def _own_projector(self) -> Path | None:
        if self.checkpoint is not None:
            from kilnlm_exporter.convert.towers import has_tower

            return self._tower() if has_tower(self.path) else None
        if self.beside or any(name.startswith("v.") for name in GGUFFile(self.path, whole=True).shapes):
            return self.beside or self.path
        return hub.download_projector(self.address, self.path) if self.address else None

    def _tower(self) -> Path:
        """A checkpoint's, converted into the cache."""
        from kilnlm_exporter.convert.towers import convert_tower

        model = self._converted()
        if is_new := not (path := model.with_name(f"mmproj-{model.name}")).exists():
            convert_tower(self.checkpoint or self.path, self.path, path, self.type)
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


def find_projector(model: str | Path, mmproj: str | Path | None, progress: bool = False) -> Path | None:
    return None if mmproj == NO_PROJECTOR else locate(model).projector(mmproj, progress)


def locate(model: str | Path) -> Origin:
    """Downloads it if need be."""
    if blobs := ollama_store.find(model):
        return Origin(blobs[0], beside=blobs[1])
    address = parse_address(model)
    if address is None:
        is_checkpoint = any((Path(model) / name).is_file() for name in ("config.json", "adapter_config.json"))
        return _checkpoint(model) if is_checkpoint else Origin(Path(model))
    if address.path:
        return Origin(hub.download_gguf(address), address=address)
    files, tag = hub.list_files(address), (address.tag or "").lower()
    ggufs = [name.lower() for name in files if name.endswith(".gguf")]
    has_checkpoint = "config.json" in files and any(name.endswith(".safetensors") for name in files)
    if not tag and (has_checkpoint or not ggufs):
        return _checkpoint(model)
    if not has_checkpoint or any(tag in name for name in ggufs):
        return Origin(hub.download_gguf(address, files), address=address)
    from kilnlm_exporter.convert.to_gguf import TYPES

    if tag not in TYPES:
        raise ModelFileError(
            f"{address.repository} is a checkpoint, which converts to {', '.join(TYPES).upper()}. "
            f"Choose one of those, or a repository that has a GGUF file in {address.tag}."
        )
    return _checkpoint(
        f"hf://{address.repository}" + (f"@{address.revision}" if address.revision else ""), tag
    )


def find_source(bundle: Bundle, source: Source | None = None, *near: Path) -> Path | None:
    """The very file that a bundle was exported from, if it is beside the bundle, here, or in a cache.

    `source` may be its projector's, and `near` are further folders.
    """
    source = source or bundle.manifest.source
    name = Path(source.name).name
    converted = (cache_folder() / "converted").glob("*")
    downloaded = (path.parent for path in hub.downloaded_files(name))
    for folder in (*near, bundle.path.resolve().parent, Path(), *converted, *downloaded):
        with suppress(ModelFileError, OSError, ValueError):
            if GGUFFile(folder / name).sha256() == source.sha256:
                return folder / name
    return None


def _checkpoint(model: str | Path, type: str | None = None) -> Origin:
    from kilnlm_exporter.convert.to_gguf import checkpoint_folder

    return Origin(checkpoint_folder(model).resolve(), model, type)
