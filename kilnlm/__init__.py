"""Turn a Llama-family GGUF file into IREE artifacts, and generate text from them.

Names load on first use, so that running a bundle never imports the exporter, and `--help` is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kilnlm_runtime import load
from kilnlm_runtime.errors import (
    BundleError,
    ContextFullError,
    DeviceError,
    ExportError,
    KilnError,
    ModelFileError,
    NumericalError,
    PromptError,
    ScheduleError,
    UnsupportedModelError,
    UsageError,
)

if TYPE_CHECKING:
    from kilnlm.loading import load_tokenizer
    from kilnlm_exporter.bundling.export import export
    from kilnlm_exporter.bundling.recompile import recompile
    from kilnlm_exporter.convert.to_gguf import convert
    from kilnlm_runtime.generation.results import Result, Timings, TokenLogprob
    from kilnlm_runtime.model import Model, Stream
    from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

__all__ = [
    "BundleError",
    "ContextFullError",
    "DeviceError",
    "ExportError",
    "KilnError",
    "Model",
    "ModelFileError",
    "NumericalError",
    "PromptError",
    "Result",
    "ScheduleError",
    "Stream",
    "Timings",
    "TokenLogprob",
    "Tokenizer",
    "UnsupportedModelError",
    "UsageError",
    "convert",
    "export",
    "load",
    "load_tokenizer",
    "recompile",
]

_HOMES = {
    "kilnlm.loading": ("load_tokenizer",),
    "kilnlm_exporter.convert.to_gguf": ("convert",),
    "kilnlm_exporter.bundling.export": ("export",),
    "kilnlm_exporter.bundling.recompile": ("recompile",),
    "kilnlm_runtime.model": ("Model", "Stream"),
    "kilnlm_runtime.generation.results": ("Result", "Timings", "TokenLogprob"),
    "kilnlm_runtime.tokenizer.tokenizer": ("Tokenizer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'kilnlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
