"""nomic-embed-text's shapes on a GPU, with seeded weights: 256 texts of 256 tokens, beside llama.cpp.

python -m scripts.bench.gpu.encoders build FOLDER [--target cuda-sm_90]       # needs no GPU
python -m scripts.bench.gpu.encoders run FOLDER [--llama-embedding PATH]
"""

import argparse
import statistics
import string
from pathlib import Path

import numpy as np

import kilnlm
from scripts.bench.encoders import MINILM, write_nomic
from scripts.bench.gpu import llama_cpp_peer
from scripts.bench.gpu.models import median_seconds

TEXTS = LENGTH = 256
ROUNDS = 3


def run(folder: Path, llama_embedding: Path | None) -> None:
    letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (TEXTS, LENGTH - 2))
    texts, model, ratios = list(map(" ".join, letters)), kilnlm.load(folder / "bundle"), []
    ids = [model.tokenizer.encode(text) for text in texts]
    assert {len(each) for each in ids} == {LENGTH}  # a token for each letter, and two marks
    for _ in range(ROUNDS):
        ours = TEXTS * LENGTH / median_seconds(lambda: model.embed(ids))
        print(f"kilnlm: {ours:,.0f} tokens/s", flush=True)
        if llama_embedding:
            theirs = llama_cpp_peer.embedding_rates(llama_embedding, folder / "model.gguf", texts)
            print("  llama.cpp, by the tokens in a call:", theirs, flush=True)
            ratios.append(ours / max(theirs.values()))
    if ratios:
        print(f"The median ratio is {statistics.median(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--llama-embedding", type=Path, help="a CUDA build of it, to time in the same run")
    options = parser.parse_args()
    if options.action == "run":
        return run(options.folder, options.llama_embedding)
    options.folder.mkdir(parents=True, exist_ok=True)
    write_nomic(options.folder / "model.gguf", kilnlm.convert(MINILM, options.folder / "words.gguf"))
    kilnlm.export(options.folder / "model.gguf", options.folder / "bundle", [options.target])


if __name__ == "__main__":
    main()
