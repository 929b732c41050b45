"""The `kilnlm` command. Each subcommand is a function in the module of the same name.

Those modules are all imported at every start, so they keep heavy imports inside their functions.
"""

import importlib
from pathlib import Path

from kilnlm_runtime.cli.program import run
from kilnlm_runtime.cli.terminal import console, notice, printable

__all__ = ["console", "main", "notice", "printable"]

# In the order of the help page.
COMMANDS = [
    "kilnlm.cli.export",
    "kilnlm_runtime.cli.generate",
    "kilnlm_runtime.cli.chat",
    "kilnlm_runtime.cli.embed",
    "kilnlm_runtime.cli.rerank",
    "kilnlm_runtime.cli.serve",
    "kilnlm.cli.pull",
    "kilnlm.cli.list",
    "kilnlm.cli.rm",
    "kilnlm.cli.bench",
    "kilnlm.cli.tune",
    "kilnlm.cli.convert",
    "kilnlm.cli.inspect",
    "kilnlm.cli.verify",
    "kilnlm.cli.recompile",
    "kilnlm.cli.android",
    "kilnlm.cli.cache",
]


def main() -> None:
    commands = [getattr(importlib.import_module(module), module.rpartition(".")[2]) for module in COMMANDS]
    summary = "Turn a Llama-family GGUF file into IREE artifacts, and generate text from them."
    run("kilnlm", summary, commands, _export_into_cache)


def _export_into_cache(model: str, target: str | None) -> Path:
    from kilnlm_exporter.bundling.kept import cached_bundle

    return cached_bundle(model, progress=True, target=target)
