"""llama.cpp, as a judge of results and as a peer for speed: through its Python binding, or its programs."""

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm_runtime.errors import ModelFileError, UsageError

PROGRAM = "llama-results"


def binding() -> Any:
    try:
        import llama_cpp
    except ImportError:
        raise UsageError(
            'llama-cpp-python is not installed. Build it for this CPU: pip install ".[bench]"'
        ) from None
    return llama_cpp


class LlamaCpp:
    """One model in llama-cpp-python. It is a benchmark's `Runner`."""

    def __init__(
        self,
        gguf: Path,
        context: int,
        threads: int | None = None,
        on_gpu: bool = False,
        flash_attention: bool = False,
        all_logits: bool = False,
    ) -> None:
        llama_cpp = binding()
        if on_gpu and not llama_cpp.llama_supports_gpu_offload():
            raise UsageError("This llama-cpp-python has no GPU support. Rebuild it, or use --target cpu.")
        self._library = llama_cpp
        try:
            self._model = llama_cpp.Llama(
                str(gguf),
                n_ctx=context,
                n_threads=threads,
                n_threads_batch=threads,
                n_gpu_layers=-1 if on_gpu else 0,
                flash_attn=flash_attention,
                logits_all=all_logits,
                verbose=False,
            )
        except ValueError as error:
            raise ModelFileError(f"llama.cpp cannot run {gguf}: {error}. Update llama-cpp-python.") from None

    def build(self) -> str:
        """Its version and CPU features."""
        features = self._library.llama_print_system_info().decode().strip(" |").replace(" = 1", "")
        return f"llama-cpp-python {self._library.__version__}; {features}"

    def prefill(self, tokens: Sequence[int], start: int) -> int:
        self._model.n_tokens = start  # `eval` drops what the cache holds from there on
        self._model.eval(tokens)
        logits = self._library.llama_get_logits_ith(self._model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).argmax())

    def decode(self, token: int, start: int, steps: int) -> None:
        for step in range(steps):
            token = self.prefill([token], start + step)

    def results(self, text: str, room: int) -> tuple[list[int], np.ndarray]:
        """Needs `all_logits`."""
        tokens = self._model.tokenize(text.encode(), add_bos=True, special=False)[:room]
        self._model.eval(tokens)
        return tokens, np.array(self._model.scores[: len(tokens)])

    def close(self) -> None:
        self._model.close()


def check_installed() -> None:
    if not importlib.util.find_spec("llama_cpp") and not shutil.which(PROGRAM):
        raise UsageError(
            f"llama.cpp is not installed. Run `pip install llama-cpp-python`, or put its {PROGRAM} on PATH."
        )


def results(gguf: Path, text: str, room: int) -> tuple[list[int], np.ndarray]:
    """The ids of `text`, with control tokens as plain text, and their logits. They must fit in `room`."""
    return (binding_results if importlib.util.find_spec("llama_cpp") else program_results)(gguf, text, room)


def binding_results(gguf: Path, text: str, room: int) -> tuple[list[int], np.ndarray]:
    with closing(LlamaCpp(gguf, room, all_logits=True)) as model:
        return model.results(text, room)


def program_results(
    gguf: Path, text: str, room: int, options: Sequence[str] = ()
) -> tuple[list[int], np.ndarray]:
    from gguf import GGUFReader

    with tempfile.TemporaryDirectory() as folder:
        prompt, output = Path(folder, "prompt.txt"), Path(folder, "results.gguf")
        prompt.write_bytes(text.encode() + b"\n")  # it drops one final newline
        files = ["-m", gguf, "-f", prompt, "-o", output]
        run_program(PROGRAM, *files, "-c", room, "-b", room, "--no-escape", *options)
        tensors = {tensor.name: np.array(tensor.data) for tensor in GGUFReader(output).tensors}
    ids = tensors["tokens"].ravel().tolist()
    return ids, tensors["logits"].reshape(len(ids), -1)


def run_program(*command: object, stdin: bytes = b"") -> bytes:
    process = subprocess.run([*map(str, command)], input=stdin, capture_output=True)
    if process.returncode:
        said = process.stderr.decode(errors="replace").strip()[-1000:]
        raise ModelFileError(f"{command[0]} failed: {said}\nTry the latest llama-cpp-python.")
    return process.stdout
