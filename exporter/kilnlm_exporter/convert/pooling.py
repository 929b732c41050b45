"""What sentence-transformers does around the model, to make one vector of a text."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.encoder import DENSE_LAYERS
from kilnlm_runtime.errors import ModelFileError

MODULES_FILE = "modules.json"
SETTINGS_FILE, PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_ORDER = ("Pooling", "Dense", "Normalize")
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


def pooling_keys(folder: Path, problems: list[str], also: Collection[str] = ()) -> dict[str, Any]:
    """`also` names the further modules that this model applies."""
    keys: dict[str, Any] = {}
    for module in _modules(folder):
        if module.name not in (*_APPLIED, *also):
            problems.append(f"it has the module {quoted(module.name)}, which kilnlm does not apply")
        elif module.name == "Pooling":
            keys["pooling_type"] = _pooling_type(read_json(folder / module.path, "config.json"), problems)
    return keys


def embedder_keys(folder: Path, problems: list[str]) -> dict[str, Any]:
    """Those of an encoder, which may have dense layers, and may have been trained on short texts."""
    keys, names = pooling_keys(folder, problems, ["Dense"]), [module.name for module in _modules(folder)]
    order = [name for name in names if name in _ORDER]
    if "Dense" in names and (order != sorted(order, key=_ORDER.index) or names.count("Dense") > 2):
        problems.append(f"its modules are {quoted(order)}, not pooling and then up to two dense layers")
    for name, path in dense_folders(folder).items():
        settings = read_json(folder / path, "config.json")
        activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
        if activation not in ("Tanh", "Identity") or settings.get("use_residual"):
            problems.append(f"its {path} is not a plain dense layer, with Tanh or no activation")
        keys |= {f"{name}_feat_{side}": settings.get(f"{side}_features", 0) for side in ("in", "out")}
        keys |= {f"{name}_tanh": True} if activation == "Tanh" else {}
    length = read_json(folder, SETTINGS_FILE).get("max_seq_length")
    if length is None and names:  # later releases of the library leave it to the tokenizer
        length = read_json(folder, "tokenizer_config.json").get("model_max_length")
    return keys | ({"max_seq_length": length} if type(length) is int and length < 1 << 31 else {})


def dense_folders(folder: Path) -> dict[str, str]:
    """By GGUF's name for each layer."""
    paths = (module.path for module in _modules(folder) if module.name == "Dense")
    return dict(zip(DENSE_LAYERS, paths, strict=False))


def read_prompts(folder: Path, problems: list[str]) -> tuple[dict[str, str], str | None]:
    """The texts that may go before a text to embed, by name; and the name of the usual one."""
    settings = read_json(folder, PROMPTS_FILE)
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    if (usual := settings.get("default_prompt_name")) not in (None, *prompts):
        problems.append(f"its default prompt, {quoted(usual)}, is not among its prompts")
    return msgspec.convert(prompts, dict[str, str]), usual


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
