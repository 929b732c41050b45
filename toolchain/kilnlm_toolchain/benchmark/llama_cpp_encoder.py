"""An encoder in llama-cpp-python, which is given token ids so that only the model is compared."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kilnlm_runtime.errors import ModelFileError
from kilnlm_toolchain.benchmark.llama_cpp_peer import binding

_MOST_TEXTS = 64  # in a call


class LlamaCppEncoder:
    def __init__(
        self, gguf: Path, rows: int, threads: int | None = None, flash_attention: bool = False
    ) -> None:
        """A call takes up to `rows` tokens."""
        self._library = library = binding()
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        library.llama_backend_init()
        self._model = library.llama_model_load_from_file(bytes(gguf), library.llama_model_default_params())
        if not self._model:
            raise ModelFileError(f"llama.cpp cannot run {gguf}. Update llama-cpp-python.")
        options = library.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = self._rows = max(rows, _MOST_TEXTS)
        options.embeddings, options.kv_unified, options.n_seq_max = True, True, _MOST_TEXTS
        options.flash_attn_type = int(flash_attention)
        if threads:
            options.n_threads = options.n_threads_batch = threads
        self._context = library.llama_init_from_model(self._model, options)
        self._batch = library.llama_batch_init(self._rows, 0, 1)

    def tokenize(self, text: str) -> list[int]:
        """With no marks around it."""
        library, data = self._library, text.encode()
        ids, vocabulary = (
            (library.llama_token * (len(data) + 8))(),
            library.llama_model_get_vocab(self._model),
        )
        return ids[: library.llama_tokenize(vocabulary, data, len(data), ids, len(ids), False, False)]

    def encode(self, texts: Sequence[Sequence[int]], width: int, together: bool = True) -> np.ndarray:
        library, batch, results = self._library, self._batch, []
        for group in self._groups(texts, _MOST_TEXTS if together else 1):
            rows = [(token, at, index) for index, text in enumerate(group) for at, token in enumerate(text)]
            for row, (token, position, index) in enumerate(rows):
                batch.token[row], batch.pos[row], batch.seq_id[row][0] = token, position, index
                batch.n_seq_id[row] = batch.logits[row] = 1
            batch.n_tokens = len(rows)
            if memory := library.llama_get_memory(self._context):
                library.llama_memory_clear(memory, False)
            failed = library.llama_decode(self._context, batch)
            for index in range(len(group)):
                if failed or not (values := library.llama_get_embeddings_seq(self._context, index)):
                    raise ModelFileError(
                        "llama.cpp gives no pooled result. Use a file that names its pooling."
                    )
                results.append(values[:width])
        return np.array(results, np.float32)

    def close(self) -> None:
        self._library.llama_batch_free(self._batch)
        self._library.llama_free(self._context)
        self._library.llama_model_free(self._model)

    def _groups(self, texts: Sequence[Sequence[int]], most: int) -> Iterator[list[Sequence[int]]]:
        group: list[Sequence[int]] = []
        for text in texts:
            if len(group) == most or sum(map(len, group)) + len(text) > self._rows:
                yield group
                group = []
            group.append(text)
        yield group
