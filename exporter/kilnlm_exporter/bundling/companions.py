"""Finds the files that an export takes besides the model: a head for drafts, and a projector for images."""

import warnings
from pathlib import Path
from typing import NamedTuple

from kilnlm_exporter.convert.sources import find_projector, find_source, resolve_model
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import Source

NONE = "none"  # in place of a file: not even the model's own


class Companions(NamedTuple):
    draft: Path | None
    projector: Path | None


def find_companions(
    model: str, path: Path, draft: str | None, mmproj: str | None, old: Bundle | None, progress: bool
) -> Companions:
    """`path` is the model's file. What is unnamed stays as in the `old` bundle, if it is of this model."""
    head = resolve_model(draft, progress) if draft and draft != NONE else None
    projector = find_projector(model, mmproj, progress)
    if old and old.manifest.source.name == path.name:
        if draft is None and old.manifest.draft:
            head = _again(old, old.manifest.draft, path.parent, "--draft")
        if mmproj is None and not projector and old.manifest.vision:
            projector = _again(old, old.manifest.vision.source, path.parent, "--mmproj")
    return Companions(head, projector)


def _again(old: Bundle, source: Source, near: Path, option: str) -> Path | None:
    if not (found := find_source(old, source, near)):
        warnings.warn(
            f"{old.path} had {source.name}, which was not found. To keep it, name it with {option}.",
            stacklevel=4,
        )
    return found
