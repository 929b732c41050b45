"""A model that sees, in llama-cpp-python's binding of libmtmd."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm_runtime.errors import ModelFileError, UsageError
from kilnlm_toolchain.benchmark.llama_cpp_peer import binding

_BATCH = 512


class LlamaCppImages:
    def __init__(
        self, gguf: Path, mmproj: Path, context: int, threads: int | None, flash_attention: bool = False
    ) -> None:
        self._llama = llama = binding()
        try:
            from llama_cpp import mtmd_cpp as mtmd
        except (ImportError, OSError, RuntimeError):
            raise UsageError("This llama-cpp-python has no libmtmd. Build it with LLAVA_BUILD=ON.") from None
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        self._mtmd, self._owned = mtmd, ExitStack()
        self._silence = llama.llama_log_callback(lambda *_: None)
        mtmd.mtmd_helper_log_set(self._silence, None)
        self._owned.callback(mtmd.mtmd_helper_log_set, llama.llama_log_callback(0), None)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(gguf), llama.llama_model_default_params())
        self._own(model, llama.llama_model_free, gguf)
        text, seeing = llama.llama_context_default_params(), mtmd.mtmd_context_params_default()
        text.n_ctx, text.n_batch, text.n_ubatch = context, _BATCH, _BATCH
        text.flash_attn_type = seeing.flash_attn_type = int(flash_attention)
        seeing.print_timings = seeing.warmup = False
        if threads:
            text.n_threads = text.n_threads_batch = seeing.n_threads = threads
        self._context = self._own(llama.llama_init_from_model(model, text), llama.llama_free, gguf)
        self._tower = self._own(
            mtmd.mtmd_init_from_file(bytes(mmproj), model, seeing), mtmd.mtmd_free, mmproj
        )
        self._width = llama.llama_model_n_embd(model)
        self._vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.length = 0  # of the last prompt

    def rows(self, file: bytes) -> np.ndarray:
        """Of all the image's tiles, as llama.cpp decodes and resizes it."""
        mtmd, found = self._mtmd, []
        with self._chunks("", file, "") as chunks:
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                if mtmd.mtmd_input_chunk_get_type(chunk := mtmd.mtmd_input_chunks_get(chunks, index)):
                    _check(mtmd.mtmd_encode_chunk(self._tower, chunk))
                    shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
                    found.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._tower), shape).copy())
        return np.concatenate(found)

    def prefill(self, before: str, file: bytes, after: str) -> np.ndarray:
        """The last logits of a prompt: the image between two texts."""
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), False)
        with self._chunks(before, file, after) as chunks:
            end = self._llama.llama_pos()
            arguments = self._tower, self._context, chunks, 0, 0, _BATCH, True, ctypes.byref(end)
            _check(self._mtmd.mtmd_helper_eval_chunks(*arguments))
            self.length = self._mtmd.mtmd_helper_get_n_tokens(chunks)
        return self._logits()

    def follow(self, token: int) -> np.ndarray:
        """The logits after one more token."""
        tokens = (self._llama.llama_token * 1)(token)
        _check(self._llama.llama_decode(self._context, self._llama.llama_batch_get_one(tokens, 1)))
        return self._logits()

    def close(self) -> None:
        self._owned.close()

    def _logits(self) -> np.ndarray:
        return np.ctypeslib.as_array(
            self._llama.llama_get_logits_ith(self._context, -1), (self._vocab,)
        ).copy()

    def _own(self, handle: Any, free: Any, path: Path) -> Any:
        if not handle:
            self.close()
            raise ModelFileError(f"llama.cpp cannot run {path}. Update llama-cpp-python.")
        self._owned.callback(free, handle)
        return handle

    @contextmanager
    def _chunks(self, before: str, file: bytes, after: str) -> Iterator[Any]:
        mtmd, data = self._mtmd, (ctypes.c_uint8 * len(file)).from_buffer_copy(file)
        prompt = before.encode() + mtmd.mtmd_default_marker() + after.encode()
        with ExitStack() as owned:
            bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(self._tower, data, len(file), False)
            _check(not bitmap)
            owned.callback(mtmd.mtmd_bitmap_free, bitmap)
            owned.callback(mtmd.mtmd_input_chunks_free, chunks := mtmd.mtmd_input_chunks_init())
            text = mtmd.mtmd_input_text(prompt, len(prompt), False, True)
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            _check(mtmd.mtmd_tokenize(self._tower, chunks, ctypes.byref(text), bitmaps, 1))
            yield chunks


def _check(failed: int) -> None:
    if failed:
        raise ModelFileError("llama.cpp failed on the image. Use a JPEG or PNG file that fits the context.")
