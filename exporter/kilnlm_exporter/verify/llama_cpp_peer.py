"""llama.cpp's token ids and logits for a text, through its Python binding or else its programs."""

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.errors import ModelFileError, UsageError

PROGRAM = "llama-results"


def check_installed() -> None:
    if not importlib.util.find_spec("llama_cpp") and not shutil.which(PROGRAM):
        raise UsageError(
            f"llama.cpp is not installed. Run `pip install llama-cpp-python`, or put its {PROGRAM} on PATH."
        )


def run(gguf: Path, text: str, room: int) -> tuple[list[int], np.ndarray]:
    """The ids of `text`, with control tokens as plain text, and their logits. They must fit in `room`."""
    check_installed()
    return (run_binding if importlib.util.find_spec("llama_cpp") else run_program)(gguf, text, room)


def run_binding(gguf: Path, text: str, room: int) -> tuple[list[int], np.ndarray]:
    import llama_cpp

    try:
        model = llama_cpp.Llama(str(gguf), n_ctx=room, logits_all=True, verbose=False)
    except ValueError as error:
        raise _failed(gguf, str(error)) from error
    try:
        tokens = model.tokenize(text.encode(), add_bos=True, special=False)[:room]
        model.eval(tokens)
        return tokens, np.array(model.scores[: len(tokens)])
    finally:
        model.close()


def run_program(
    gguf: Path, text: str, room: int, options: Sequence[str] = ()
) -> tuple[list[int], np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        prompt, output = Path(folder, "prompt.txt"), Path(folder, "results.gguf")
        prompt.write_bytes(text.encode() + b"\n")  # it drops one final newline
        command = [
            PROGRAM,
            "-m",
            str(gguf),
            "-f",
            str(prompt),
            "-o",
            str(output),
            "-c",
            str(room),
            "-b",
            str(room),
        ]
        process = subprocess.run(
            [*command, "--no-escape", *options], capture_output=True, text=True, errors="replace"
        )
        if process.returncode:
            raise _failed(gguf, process.stderr.strip()[-500:])
        results = GGUFFile(output)
        tokens, logits = (results.read(name, 0, results.tensors[name].rows) for name in ("tokens", "logits"))
    ids = tokens.view(np.int32)[0].tolist()
    return ids, logits.view(np.float32).reshape(len(ids), -1)


def _failed(gguf: Path, cause: str) -> ModelFileError:
    return ModelFileError(f"llama.cpp cannot run {gguf}: {cause}\nTry the latest llama-cpp-python.")
