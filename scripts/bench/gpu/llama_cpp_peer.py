"""The peer of gpu_bench.py: llama.cpp's own benchmarks, on a GGUF file of the same seeded model."""

import json
import subprocess
from pathlib import Path

_ON_THE_GPU = ("-ngl", "99", "-fa", "on")


def rates(
    llama_bench: Path, model: Path, prefill: int, prompt: int, new: int, batches: tuple[int, ...]
) -> dict[str, float]:
    """Tokens/s, under the names of gpu_bench.py. Batches need llama-batched-bench, beside `llama_bench`."""
    runs = json.loads(_output(llama_bench, model, "-p", prefill, "-n", new, "-r", 4, "-o", "json"))
    found = {"prefill" if run["n_prompt"] else "decode": max(run["samples_ts"]) for run in runs}
    if (batched := llama_bench.with_name("llama-batched-bench")).exists():
        sizes = "-c", max(batches) * (prompt + new), "-npp", prompt, "-ntg", new
        counts = ",".join(map(str, batches * 2))  # the first round warms up
        lines = _output(batched, model, *sizes, "-npl", counts, "--output-format", "jsonl").splitlines()
        runs = [json.loads(line) for line in lines if line.startswith("{")]
        found |= {f"{run['pl']} sequences": run["speed_tg"] for run in runs}
    return found


def _output(program: Path, model: Path, *arguments: object) -> str:
    command = [str(each) for each in (program, "-m", model, *_ON_THE_GPU, *arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{program.name} failed with status {result.returncode}:\n{result.stderr[-2000:]}")
    return result.stdout
