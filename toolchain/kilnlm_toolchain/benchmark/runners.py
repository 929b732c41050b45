"""The same two workloads on kilnlm and on llama.cpp. Each runs from a given position, and can be repeated."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from kilnlm_runtime.engine import Engine, Row, sequence_rows
from kilnlm_runtime.errors import ModelFileError, UsageError


class Runner(Protocol):
    def prefill(self, tokens: Sequence[int], start: int) -> int:
        """Returns the next token."""

    def decode(self, token: int, start: int, steps: int) -> None:
        """Greedily."""


class KilnRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def prefill(self, tokens: Sequence[int], start: int) -> int:
        return self._engine.prefill(sequence_rows(tokens, start=start))

    def decode(self, token: int, start: int, steps: int) -> None:
        self._engine.decode([Row(token, 0, start)], steps)


class LlamaRunner:
    def __init__(self, gguf: Path, context: int, threads: int, on_gpu: bool, flash_attention: bool) -> None:
        try:
            import llama_cpp
        except ImportError:
            raise UsageError(
                'llama-cpp-python is not installed. Build it for this CPU: pip install ".[bench]"'
            ) from None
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
