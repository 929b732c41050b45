"""The oracle: llama.cpp's own programs."""

import importlib.util
import json

from kilnlm_toolchain.benchmark import llama_cpp_peer
from tests.support.needs import require, require_program


def logits(gguf, text, cache_type="f32"):
    """The ids of `text` (with BOS if the model takes one), and float32 logits for each."""
    require_program(llama_cpp_peer.PROGRAM)
    options = ["-t", "1", "--no-mmap", "-fa", "off", "-ctk", cache_type, "-ctv", cache_type]
    return llama_cpp_peer.program_results(gguf, text, len(text.encode()) + 8, options)


def binding():
    require(importlib.util.find_spec("llama_cpp"), "llama-cpp-python, which the extra `bench` builds")
    return llama_cpp_peer.binding()


def newest_logits(gguf, tokens):
    """For the families that conda-forge's programs lack."""
    model = binding().Llama(
        str(gguf),
        n_ctx=512,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        type_k=0,
        type_v=0,
        verbose=False,
    )
    model.eval(tokens)
    return model.scores[: len(tokens)].copy()


def tokenize(gguf, text, add_bos=True, special=True):
    """With `add_bos`, the model's own rule applies."""
    options = ["--no-bos"] * (not add_bos) + ["--no-parse-special"] * (not special)
    output = _run(
        "llama-tokenize", "-m", gguf, "--stdin", "--ids", "--no-escape", *options, stdin=text.encode()
    )
    return json.loads(output)


def quantize(gguf, output, type):
    _run("llama-quantize", gguf, output, type, "1")
    return output


def split(gguf, prefix, tensors_per_shard):
    """Returns the shards, in order."""
    _run("llama-gguf-split", "--split-max-tensors", tensors_per_shard, gguf, prefix)
    return sorted(prefix.parent.glob(f"{prefix.name}-*-of-*.gguf"))


def _run(program, *arguments, stdin=b""):
    return llama_cpp_peer.run_program(require_program(program), *arguments, stdin=stdin)
