"""SmolVLM on a CPU: how close it is to transformers, and how soon it answers, beside llama.cpp.

    python -m scripts.bench.images FOLDER IMAGE... [--types q8_0 f16] [--rounds 3] [--only speed]

It needs the extras `bench` and `images`, and transformers. Models and bundles stay in FOLDER.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

import kilnlm
from kilnlm_exporter.convert.to_gguf import checkpoint_folder
from kilnlm_exporter.convert.towers import convert_tower
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.generation.options import ChatOptions
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.benchmark.llama_cpp_images import LlamaCppImages
from kilnlm_toolchain.benchmark.seeing import QUESTION, asking, describe, measure_seeing, texts_around
from tests.support.smolvlm import SMOLVLM, Answer, by_transformers, cosines

ANSWER_TOKENS = 48


def exported(folder: Path, type: str) -> tuple[Bundle, tuple[Path, Path]]:
    gguf, mmproj, bundle = folder / f"m-{type}.gguf", folder / f"mmproj-{type}.gguf", folder / type
    if not bundle.exists():
        kilnlm.convert(SMOLVLM, gguf, type)
        convert_tower(SMOLVLM, checkpoint_folder(SMOLVLM), mmproj, type)
        kilnlm.export(gguf, bundle, graphs=["kv"], mmproj=mmproj)
    return Bundle(bundle), (gguf, mmproj)


def compare(bundle: Bundle, files: tuple[Path, Path], image: bytes, wanted: Answer, threads: int) -> None:
    """Both follow transformers' answer."""
    with kilnlm.load(bundle.path, threads=threads) as model:
        turn = model.jobs.turn(asking(image), ChatOptions())
        assert model.batcher.tower
        rows = np.concatenate([model.batcher.tower.encode(span) for span in turn.images])
        logits = model.logits(turn.tokens + wanted.tokens[:-1], images=turn.images)[len(turn.tokens) - 1 :]
        found, (before, after) = {"kilnlm": (rows, logits)}, texts_around(model, turn.tokens)
    with closing(LlamaCppImages(*files, 2048, threads, flash_attention=True)) as peer:
        theirs = [peer.prefill(before, image, after), *map(peer.follow, wanted.tokens[:-1])]
        found["llama.cpp"] = peer.rows(image), np.array(theirs)
    for name, (rows, logits) in found.items():
        alike, same = cosines(rows, wanted.rows), int((logits.argmax(1) == wanted.tokens).sum())
        print(
            f"{files[0].stem:8}{name:10} rows' cosine: mean {alike.mean():.6f}, least {alike.min():.5f}; "
            f"KL {compare_logits(wanted.logits, logits).kl:.2g}; {same} of {len(logits)} tokens"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--types", nargs="+", default=["q8_0", "f16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    given = parser.parse_args()
    for image in map(Path.read_bytes, given.images):
        wanted = None if given.only == "speed" else by_transformers(image, QUESTION, ANSWER_TOKENS)
        for type in given.types:
            bundle, files = exported(given.folder, type)
            if wanted:
                compare(bundle, files, image, wanted, given.threads)
            if given.only != "accuracy":
                print(describe(measure_seeing(bundle, "cpu", given.threads, image, given.rounds, files)))


if __name__ == "__main__":
    main()
