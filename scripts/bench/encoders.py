"""Encoders on a CPU, in turn with llama.cpp and ONNX Runtime, on texts of 10 to 200 tokens.

    python -m scripts.bench.encoders FOLDER [--threads 2] [--rounds 7] [--without llama.cpp] [--profile]

It needs the extra `bench`, and onnxruntime. Models and bundles stay in FOLDER. Each peer is set up in
several ways, and the fastest counts.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kilnlm
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_exporter.models.architectures import read_blueprint
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_toolchain.benchmark.encoding import Texts, Ways, describe, measure_encoder
from kilnlm_toolchain.ir.tensors import Weight
from tests.support.seeded import SeededSource

MINILM, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PEERS = ("llama.cpp", "onnxruntime")
NOMIC_KEYS = {
    "context_length": 2048,
    "block_count": 12,
    "embedding_length": 768,
    "feed_forward_length": 3072,
    "attention.head_count": 12,
    "attention.layer_norm_epsilon": 1e-12,
    "attention.causal": False,
    "rope.freq_base": 1000.0,
    "pooling_type": 1,
}


def write_nomic(path: Path, minilm: Path) -> None:
    """nomic-embed-text's shapes in Q8_0, with seeded weights. MiniLM has the same vocabulary."""
    words = {
        key: value for key, value in GGUFFile(minilm).metadata.items() if key.startswith("tokenizer.ggml")
    }
    named = {"general.architecture": "nomic-bert", "general.name": "nomic-embed-text (seeded weights)"}
    metadata: dict[str, Any] = named | words
    metadata |= {f"nomic-bert.{key}": value for key, value in NOMIC_KEYS.items()}
    names = ["token_types.weight", *(f"blk.{index}.attn_qkv.weight" for index in range(12))]
    blueprint = read_blueprint(metadata, len(words["tokenizer.ggml.tokens"]), [], names)
    assert blueprint
    shapes = blueprint.survey.required | {names[0]: blueprint.survey.optional[names[0]]}
    tensors = (
        Weight(name, rows := int(np.prod(shape[:-1])), shape[-1], "Q8_0" if rows > 2 else "F32")
        for name, shape in shapes.items()
    )
    write_gguf(path, metadata, SeededSource(tensors), shapes=shapes)


def onnx_ways(threads: int) -> Ways:
    """The file with 8-bit weights, in sorted batches of several sizes."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    file = hf_hub_download(ONNX, "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return [partial(onnx_embed, session, size) for size in (1, 2, 4, 8, 32)]


def onnx_embed(session: Any, size: int, texts: Texts) -> list[np.ndarray]:
    ordered, vectors = sorted(texts, key=len), []
    for start in range(0, len(ordered), size):
        batch = ordered[start : start + size]
        ids, mask = np.zeros((2, len(batch), len(batch[-1])), np.int64)
        for row, text in enumerate(batch):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})
        vectors += [state[: len(text)].mean(0) for state, text in zip(states, batch, strict=True)]
    return vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--without", action="append", choices=PEERS, default=[])
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    minilm, nomic = (
        arguments.folder / f"{name}-Q8_0.gguf" for name in ("all-MiniLM-L6-v2", "nomic-embed-text")
    )
    kilnlm.convert(MINILM, minilm, "q8_0")
    write_nomic(nomic, minilm)

    onnx = {} if "onnxruntime" in arguments.without else {"ONNX Runtime": onnx_ways(arguments.threads)}
    for gguf, count, peers in ((minilm, 96, onnx), (nomic, 12, {})):
        bundle = Bundle(kilnlm.export(gguf, gguf.with_suffix(".bundle")))
        peer = None if "llama.cpp" in arguments.without else gguf
        found = measure_encoder(
            bundle, "cpu", arguments.threads, count, arguments.rounds, peer, arguments.profile, peers
        )
        print(describe(found), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
