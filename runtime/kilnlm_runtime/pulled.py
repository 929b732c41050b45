"""The bundles that `kilnlm pull` keeps by name, and the names of models."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.hashes import cache_folder

_NAMED = re.compile(r"(\w[\w.:/@+-]{0,199})=(.+)", re.DOTALL)
_HASH = re.compile(r"(sha256[-:])?[0-9a-f]{24,}", re.IGNORECASE)


def pulled() -> dict[str, Path]:
    """Hidden folders are exports in progress."""
    return {unquote(path.name): path for path in sorted((cache_folder() / "models").glob("[!.]*/"))}


def folder_for(name: str) -> Path:
    return cache_folder() / "models" / quote(matching(name, pulled()) or name, safe="").replace(".", "%2E")


def bundle_named(model: str) -> Path | None:
    """A folder is a bundle, sound or not, unless it is a checkpoint. A path comes before a pulled name."""
    if os.path.lexists(model):
        return Path(model) if Path(model).is_dir() and not Path(model, "config.json").exists() else None
    name = matching(default_name(model), pulled())
    return folder_for(name) if name else None


def matching(wanted: str, names: Iterable[str]) -> str | None:
    """As in Ollama, case does not count, and nor does the tag `latest`."""
    return next((name for name in names if plain(name) == plain(wanted)), None)


def plain(name: str) -> str:
    return name.casefold().removesuffix(":latest")


def split_name(argument: str) -> tuple[str | None, str]:
    """Of `[NAME=]MODEL`."""
    named = None if os.path.lexists(argument) else _NAMED.fullmatch(argument)
    return (named[1], named[2]) if named else (None, argument)


def default_name(model: str, bundle: Bundle | None = None) -> str:
    """A name stays as it was typed. A file goes by its own name, and a bundle by its model's."""
    if not os.path.lexists(model):
        name = re.sub(r"^(hf://(models/)?|https?://[^/]+/)", "", model.strip())
        return matching(name, pulled()) or name
    path = Path(os.path.abspath(model))  # noqa: PTH100  (a link's own name is the one that was chosen)
    own = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name, flags=re.IGNORECASE)
    stored = [bundle.manifest.model.name] if bundle else []
    names = [*stored, own] if bundle and path.is_dir() and path.samefile(bundle.path) else [own, *stored]
    return next((name for name in names if name and not _HASH.fullmatch(name)), own)
