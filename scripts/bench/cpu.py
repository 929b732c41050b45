"""The CPU table and plot of docs/performance.md: `kilnlm bench` against llama.cpp on each model.

    python -m scripts.bench.cpu FOLDER [--threads 2] [--rounds 3] [--plot docs/cpu.png]

It needs the extra `bench`, and llama-quantize on PATH. Models, bundles and results stay in FOLDER, and a
row whose result is there is not measured again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import msgspec

import kilnlm
from kilnlm_toolchain.benchmark.measure import Measurement
from kilnlm_toolchain.benchmark.report import plot
from tests.support.presets import write_preset

# The model, its type, and the tokens that are already in the cache.
ROWS = [
    ("SmolLM2-135M", "Q8_0", 0),
    ("SmolLM2-135M", "Q8_0", 2048),
    ("SmolLM2-135M", "Q4_K_M", 0),
    ("SmolLM2-135M", "Q4_0", 0),
    ("SmolLM2-135M", "BF16", 0),
    ("SmolLM2-360M", "Q8_0", 0),
    ("SmolLM2-1.7B", "Q4_K_M", 0),
    ("SmolLM2-1.7B", "Q3_K_M", 0),
    ("SmolLM2-1.7B", "IQ4_XS", 0),
    ("Granite-1B-A400M", "Q4_K_M", 0),
    ("Granite-1B-A400M", "Q8_0", 0),
    ("Qwen3.5-0.8B", "Q4_K_M", 0),
    ("LFM2-1.2B", "Q4_K_M", 0),
    ("Gemma-4-E2B", "Q4_K_M", 0),
]
# The rest have seeded weights, as do the types that are slow to quantise.
TRAINED = {f"SmolLM2-{size}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
TRAINED["Granite-1B-A400M"] = "ibm-granite/granite-3.1-1b-a400m-instruct"


def model_file(folder: Path, model: str, type: str) -> Path:
    trained = model in TRAINED and type not in ("Q3_K_M", "IQ4_XS")
    path = folder / f"{model}-{type}.gguf"
    if path.exists():
        return path
    if not trained:
        write_preset(model.lower(), type.lower(), path)
    elif type in ("BF16", "Q8_0"):
        kilnlm.convert(TRAINED[model], path, type.lower())
    else:
        command = ["llama-quantize", str(model_file(folder, model, "BF16")), str(path), type]
        subprocess.run(command, check=True, capture_output=True)
    return path


def measured(gguf: Path, depth: int, threads: int, rounds: int) -> Measurement:
    result = gguf.with_name(f"{gguf.stem}-{depth}-{threads}.json")
    if not result.exists():
        bundle = kilnlm.export(gguf, gguf.with_suffix(".bundle"))
        tokens = 128 if gguf.stat().st_size < 500e6 else 32
        options = f"--against llama.cpp --json --profile --depth {depth} --tokens {tokens}"
        options += f" --threads {threads} --rounds {rounds}"
        command = [sys.executable, "-m", "kilnlm", "bench", str(bundle), *options.split()]
        result.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return msgspec.json.decode(result.read_bytes(), type=Measurement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    results = {}
    print("| Model | Decode | llama.cpp | Ratio | Of bandwidth | Prefill | llama.cpp | Ratio | Of peak |")
    print("|---" * 9 + "|")
    for model, type, depth in ROWS:
        name = f"{model} {type}" + (f", after {depth:,}" if depth else "")
        gguf = model_file(arguments.folder, model, type)
        results[name] = found = measured(gguf, depth, arguments.threads, arguments.rounds)
        ours, peer = found.tokens_per_s, found.llama_cpp
        assert peer and found.peak_share
        print(
            f"| {name} | {ours.decode:.0f} | {peer.tokens_per_s.decode:.0f} | {peer.ratio.decode:.2f}x "
            f"| {found.bandwidth_share:.0%} | {ours.prefill:,.0f} | {peer.tokens_per_s.prefill:,.0f} "
            f"| {peer.ratio.prefill:.2f}x | {found.peak_share:.0%} |",
            flush=True,
        )
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
