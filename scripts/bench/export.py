"""The export figures of docs/performance.md: time and peak memory, cold and with the modules cached.

    python -m scripts.bench.export GGUF... [--rounds 3] [--recipe SCRIPT]

SCRIPT is a baseline that exports SmolLM2-135M through stock iree-turbine, redecodes 24 positions, and prints
`export_s`, `tokens_per_s` and `tokens` as JSON. It runs on the first GGUF, in turn with kilnlm.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

import kilnlm

PROMPT = [1, 504, 3575, 282, 4649, 314]


def export(gguf: Path, folder: Path) -> tuple[float, int]:
    """Seconds, and the peak of resident bytes summed over the exporter and the compiler."""
    command = [sys.executable, "-m", "kilnlm", "export", str(gguf), "-o", str(folder / "bundle")]
    environment = os.environ | {"KILNLM_CACHE": str(folder / "cache")}
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"Exporting {gguf} failed.")
    return time.perf_counter() - started, peak


def compare_with_recipe(recipe: Path, gguf: Path, rounds: int) -> None:
    for _ in range(rounds):
        theirs = json.loads(subprocess.check_output([sys.executable, recipe, gguf]).splitlines()[-1])
        with tempfile.TemporaryDirectory() as folder:
            seconds, _ = export(gguf, Path(folder))
            bundle = kilnlm.export(gguf, Path(folder, "short"), graphs=["redecode"], seq=24, weights="bf16")
            model = kilnlm.load(bundle)
            results = [model.generate(PROMPT, max_tokens=8, mode="redecode") for _ in range(3)]
        assert PROMPT + results[0].tokens == theirs["tokens"]
        rate = median(result.timings.decode_rate for result in results)
        their_seconds, their_rate = theirs["export_s"], theirs["tokens_per_s"]
        print(
            f"export {seconds:.1f} s against {their_seconds:.1f} s ({their_seconds / seconds:.1f}x); "
            f"redecode {rate:.1f} tokens/s against {their_rate:.1f} ({rate / their_rate:.1f}x)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ggufs", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--recipe", type=Path)
    arguments = parser.parse_args()
    if arguments.recipe:
        compare_with_recipe(arguments.recipe, arguments.ggufs[0], arguments.rounds)
        return
    print("| File | MiB | Cold, s | Modules cached, s | Peak, MiB |\n" + "|---" * 5 + "|")
    for gguf in arguments.ggufs:
        runs = []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as folder:
                runs.append((*export(gguf, Path(folder)), export(gguf, Path(folder))[0]))
        cold, peak, warm = map(median, zip(*runs, strict=True))
        print(
            f"| {gguf.stem} | {gguf.stat().st_size >> 20:,} | {cold:.1f} | {warm:.1f} | {peak / 2**20:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
