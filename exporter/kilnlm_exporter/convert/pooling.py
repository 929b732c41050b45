"""What sentence-transformers does after the model, to make one vector of a text."""

from pathlib import Path
from typing import Any

import msgspec

from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.gguf.header import quoted
from kilnlm_runtime.errors import ModelFileError

MODULES_FILE = "modules.json"
_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # GGUF's numbers
_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
# `embed` always normalises, and dropout acts only in training.
_APPLIED = ("Transformer", "Pooling", "Normalize", "Dropout")


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        """The class's name, if it is the library's own."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def pooling_keys(folder: Path, problems: list[str]) -> dict[str, int]:
    keys = {}
    for module in _modules(folder):
        if module.name not in _APPLIED:
            problems.append(f"it has the module {quoted(module.name)}, which kilnlm does not apply")
        elif module.name == "Pooling":
            keys["pooling_type"] = _pooling_type(read_json(folder / module.path, "config.json"), problems)
    return keys


def _modules(folder: Path) -> list[_Module]:
    """A copy may have lost the list and kept the folders, which have names like 2_Dense."""
    path = folder / MODULES_FILE
    if not path.exists():
        folders = sorted(each.parent.name for each in folder.glob("[0-9]_[A-Z]*/config.json"))
        return [_Module(name[2:], name) for name in folders]
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Module])
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ModelFileError(f"Cannot read {path}: {error}. Download it again.") from error


def _pooling_type(settings: dict[str, Any], problems: list[str]) -> int:
    flags = [
        key.removeprefix("pooling_mode_") for key in settings if "pooling_mode_" in key and settings[key]
    ]
    given = settings.get("pooling_mode") or [_OLDER_NAMES.get(flag, flag) for flag in flags]
    mode = " and ".join(map(str, given)) if isinstance(given, list) else str(given)
    if mode not in _TYPES:
        problems.append(f"its pooling is {quoted(mode) if mode else 'not given'}, not mean, cls or lasttoken")
    elif settings.get("include_prompt") is False and mode != "lasttoken":
        problems.append("its pooling leaves out a text's prompt (include_prompt), which kilnlm cannot tell")
    return _TYPES.get(mode, 0)
