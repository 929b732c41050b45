"""How far kilnlm's and llama.cpp's logits of a prompt are from the float reference on the same file.

    python -m scripts.bench.gpu.divergence model.gguf bundle

It needs a CUDA build of llama-cpp-python, and a trained model.
"""

import argparse
import inspect
from contextlib import closing
from pathlib import Path

import numpy as np

import kilnlm
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.benchmark.llama_cpp_peer import LlamaCpp

DOCS = Path(__file__).parents[3] / "docs"
TOKENS = 512  # of each text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("bundle", type=Path)
    options = parser.parse_args()
    model, engine = open_model(options.gguf), kilnlm.load(options.bundle).engine
    reference, found = Reference(model.config, model.source), []
    prose = [(DOCS / f"{name}.md").read_text() for name in ("server", "install", "python")]
    for text in (*prose, inspect.getsource(argparse)):
        with closing(
            LlamaCpp(options.gguf, TOKENS, on_gpu=True, flash_attention=True, all_logits=True)
        ) as peer:
            tokens, theirs = peer.results(text, TOKENS)
        wanted, ours = reference.logits(tokens), engine.logits(sequence_rows(tokens))
        found.append([compare_logits(wanted, logits).kl for logits in (ours, theirs)])
    own, other = np.mean(found, 0)
    print(f"KL divergence: kilnlm {own:.5f}, llama.cpp {other:.5f}, ratio {own / other:.2f}")


if __name__ == "__main__":
    main()
