"""Where a model's head for drafts comes from: its own file, or another that must fit it."""

from collections.abc import Collection, Mapping
from typing import Any

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import array_length, quoted
from kilnlm_exporter.models.drafts import ASSISTANT_PREFIX, ENTRY
from kilnlm_exporter.models.families import ASSISTANTS
from kilnlm_runtime.errors import UnsupportedModelError

_TOKENS = "tokenizer.ggml.tokens"


def has_head(metadata: Mapping[str, Any], names: Collection[str]) -> bool:
    return f"blk.{_depth(metadata)}.{ENTRY}.weight" in names


def is_only_a_head(file: GGUFFile) -> bool:
    has_layers = any(name.startswith("blk.0.") for name in file.shapes)
    return _is_assistant(file) or (has_head(file.metadata, file.shapes) and not has_layers)


def with_head(file: GGUFFile, head: GGUFFile) -> tuple[GGUFFile, dict[str, Any]]:
    """The model's tensors with the head's in place of any own, and the head's keys if it is an assistant."""
    if reason := _misfit(file, head):
        raise head_refusal(file, head, [reason])
    if not _is_assistant(head):
        layer = f"blk.{_depth(head.metadata)}."
        return file.joined(head, {name: name for name in head.shapes if name.startswith(layer)}, layer), {}
    prefix, own = ASSISTANT_PREFIX, ("general.architecture", _architecture(head))
    # The masked embedding narrows the vocabulary, which kilnlm's drafts do in their own way.
    names = {prefix + name: name for name in head.shapes if not name.startswith("masked_embd")}
    keys = {key: head.metadata[key] for key in head.metadata if key.startswith(own)}
    return file.joined(head, names, prefix), keys


def head_refusal(file: GGUFFile, head: GGUFFile, problems: list[str]) -> UnsupportedModelError:
    reasons = "".join(f"\n  - {problem}" for problem in problems)
    return UnsupportedModelError(
        f"{head.paths[0]} is no head for {file.paths[0]}:{reasons}\n"
        "Give --draft the model's own mtp-*.gguf, or its Gemma 4 assistant."
    )


def _misfit(file: GGUFFile, head: GGUFFile) -> str | None:
    own, other = map(_architecture, (file, head))
    if not _is_assistant(head) and not has_head(head.metadata, head.shapes):
        return "it has no nextn layer"
    if own != (wanted := ASSISTANTS[other].serves if _is_assistant(head) else other):
        return f"it is for the architecture {quoted(wanted)}, not {quoted(own)}"
    if not _is_assistant(head) and _depth(file.metadata) != _depth(head.metadata):
        return f"it follows {_depth(head.metadata)} layers, not {_depth(file.metadata)}"
    if _TOKENS in head.metadata and array_length(head.metadata, _TOKENS) != array_length(
        file.metadata, _TOKENS
    ):
        return "it has another vocabulary"
    return None


def _is_assistant(file: GGUFFile) -> bool:
    return _architecture(file) in ASSISTANTS


def _architecture(file: GGUFFile) -> str:
    return str(file.metadata.get("general.architecture"))


def _depth(metadata: Mapping[str, Any]) -> int | None:
    name = metadata.get("general.architecture")
    blocks, heads = (metadata.get(f"{name}.{key}", 0) for key in ("block_count", "nextn_predict_layers"))
    return blocks - heads if type(blocks) is type(heads) is int else None
