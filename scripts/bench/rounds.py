"""The time of a round of a head's drafts and their check, against that of one plain step.

    python -m scripts.bench.rounds BUNDLE [--drafts 3] [--vocabulary 32768]

A round costs the same whatever it accepts, so the weights may be random:

    python -m tests.support.presets qwen3.5-4b,head=1 q4_k_m model.gguf
"""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows
from kilnlm_runtime.engine.loading import open_engine

_PROMPT = 16


def start(engine: Engine) -> Row:
    return Row(engine.prefill(sequence_rows(range(_PROMPT))), 0, _PROMPT)


def step_seconds(engine: Engine, steps: int) -> float:
    row, began = start(engine), perf_counter()
    engine.decode([row], steps)
    return (perf_counter() - began) / steps


def round_seconds(engine: Engine, steps: int, drafts: int, vocabulary: int) -> float:
    """The last rounds of a call have fewer drafts, so it is stopped before them."""
    *earlier, stop = engine.decode([start(engine)], steps)[:, 0].tolist()
    row, began = start(engine), perf_counter()
    tokens, rounds = engine.speculate(row, drafts, steps + drafts, vocabulary, [stop])
    seconds = perf_counter() - began
    assert tokens[:, 0].tolist() == [*earlier, stop][: len(tokens)]
    return seconds / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    for name, default in (("drafts", [1, 3, 7]), ("vocabulary", [32768])):
        parser.add_argument(f"--{name}", type=int, nargs="+", default=default)
    for name, value in (("rounds", 3), ("threads", 2), ("steps", 8)):
        parser.add_argument(f"--{name}", type=int, default=value)
    options = parser.parse_args()
    engine = open_engine(Bundle(options.bundle), threads=options.threads)
    print("| Drafts | Vocabulary | Plain step, ms | Round, ms | Ratio |\n" + "|---" * 5 + "|")
    for drafts in options.drafts:
        for vocabulary in options.vocabulary:
            pairs = [
                (
                    step_seconds(engine, options.steps),
                    round_seconds(engine, options.steps, drafts, vocabulary),
                )
                for _ in range(options.rounds)
            ]
            plain, whole = (1e3 * median(column) for column in zip(*pairs, strict=True))
            ratio = median(each / step for step, each in pairs)
            print(f"| {drafts} | {vocabulary:,} | {plain:.1f} | {whole:.1f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
