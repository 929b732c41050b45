"""Benchmark the Vulkan shaders on seeded weights in real shapes, beside llama.cpp's Vulkan backend.

python -m scripts.bench.vulkan build FOLDER [NAME...]                      # needs no GPU
python -m scripts.bench.vulkan run FOLDER [--peer PATH] [NAME...]          # needs no compiler

`run` keeps its weights in the temporary folder: 30 GB for all, and as much again with --peer.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.devices.vulkan.gpus import chosen_gpu
from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler
from kilnlm_toolchain.backends.interface import Parameter
from kilnlm_toolchain.backends.vulkan import backend
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.weights.archive import write_archive
from tests.support.bare_modules import compile_step
from tests.support.presets import preset, write_preset
from tests.support.seeded import SeededSource

MODELS = {
    "1b-q4_0": ("llama-3.2-1b", "q4_0"),
    "8b-q4_0": ("llama-3-8b", "q4_0"),
    "8b-q4_k_m": ("llama-3-8b", "q4_k_m"),
    "30b-q4_k_m": ("qwen3-30b-a3b", "q4_k_m"),
}
CONTEXT, PROMPT, NEW_TOKENS, PREFILL, LONG, SEQUENCES = 8192, 16, 48, 512, 3584, 8


def build(folder: Path, name: str) -> None:
    from kilnlm_exporter.bundling.trace import trace_step

    config, source = preset(*MODELS[name])
    compile_step(folder, name, trace_step(config, source.tensors, CONTEXT, "f16"), "vulkan", backend=backend)


def described(folder: Path, name: str) -> tuple[Step, Plan]:
    return msgspec.json.decode((folder / f"{name}.json").read_bytes(), type=tuple[Step, Plan])


def parameters(step: Step) -> list[Parameter]:
    stop = np.array(abi.stop_list([]), np.int32)
    own = backend.parameters(step, SeededSource(step.tensors))
    return [*own, Parameter(abi.END_TOKENS_PARAMETER, stop.nbytes, [stop])]


def write_parameter(step: Step, index: int, path: Path) -> Path:
    write_archive(path, [parameters(step)[index]])
    return path


def start_archives(workers: Executor, step: Step, prefix: Path) -> list[Future]:
    """One for each parameter, so that all are packed at once."""
    indices = range(len(parameters(step)))
    return [workers.submit(write_parameter, step, at, Path(f"{prefix}.{at}.irpa")) for at in indices]


def load(folder: Path, name: str, archives: list[Future]) -> Engine:
    step, plan = described(folder, name)
    module = LoadedModule(folder / f"{name}.vmfb", *(each.result() for each in archives), device="vulkan")
    return Engine(module, plan, step.vocab, step.context, 1)


def median_seconds(call: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def divergence(engine: Engine) -> float:
    """The shaders for prompts and for answers are separate code, and must agree at these sizes too."""
    rows = sequence_rows(np.random.default_rng(1).integers(0, engine.vocab, 300).tolist())
    many = engine.logits(rows, last=SEQUENCES)
    few, one = engine.logits(rows[-SEQUENCES:]), engine.logits(rows[-1:])
    if not np.array_equal(few[-1:], one):
        raise RuntimeError("A row's logits differ between calls of one row and of several.")
    return compare_logits(many, few).kl


def rates(engine: Engine) -> dict[str, float]:
    """Tokens/s. Each is timed from Python, calls included."""
    tokens = np.random.default_rng(0).integers(0, engine.vocab, LONG).tolist()
    engine.reserve(SEQUENCES)
    engine.prefill([row for slot in range(SEQUENCES) for row in sequence_rows(tokens[slot:][:PROMPT], slot)])
    batch, prompt = [Row(tokens[slot], slot, PROMPT) for slot in range(SEQUENCES)], sequence_rows(tokens)
    record = Sampler(Options(temperature=0.8, top_k=40, top_p=0.95, seed=0), ()).record(NEW_TOKENS)

    def decoding(rows: list[Row], steps: int = NEW_TOKENS, records: tuple = ()) -> float:
        return len(rows) * steps / median_seconds(lambda: engine.choose(rows, len(rows), steps, (), records))

    found = {"decode": decoding(batch[:1]), f"{SEQUENCES} sequences": decoding(batch)}
    found |= {"sampled": decoding(batch[:1], records=(record,)), "a call for each": decoding(batch[:1], 1)}
    found["prefill"] = PREFILL / median_seconds(lambda: engine.prefill(prompt[:PREFILL]))
    found[f"prefill of {LONG}"] = LONG / median_seconds(lambda: engine.prefill(prompt), 1)
    return found | {f"decode after {LONG}": decoding([Row(1, 0, LONG)])}


def peer_rates(program: Path, model: Path, coopmat2: bool) -> dict[str, float]:
    """From llama-batched-bench. Each size runs twice, and the better counts."""
    sizes = "-c", 2 * SEQUENCES * PREFILL, "-npp", f"{PROMPT},{PREFILL}", "-ntg", NEW_TOKENS
    options = "-ngl", 99, "-fa", "on", "-npl", f"1,1,{SEQUENCES},{SEQUENCES}", "--output-format", "jsonl"
    environment = os.environ | ({} if coopmat2 else {"GGML_VK_DISABLE_COOPMAT2": "1"})
    command = [str(each) for each in (program, "-m", model, *sizes, *options)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        raise RuntimeError(f"{program.name} failed with status {result.returncode}:\n{result.stderr[-2000:]}")
    runs = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]

    def best(field: str, prompt: int, sequences: int) -> float:
        return max(run[field] for run in runs if (run["pp"], run["pl"]) == (prompt, sequences))

    found = {"decode": best("speed_tg", PROMPT, 1), "prefill": best("speed_pp", PREFILL, 1)}
    return found | {f"{SEQUENCES} sequences": best("speed_tg", PROMPT, SEQUENCES)}


def compare(engine: Engine, model: Path, peer: Path | None, rounds: int) -> None:
    """The programs take turns. A rate is the median of the rounds', and so is a ratio."""
    meters = {"kilnlm": partial(rates, engine)}
    if peer:
        meters["llama.cpp"] = partial(peer_rates, peer, model, True)
        meters["llama.cpp without coopmat2"] = partial(peer_rates, peer, model, False)
    found = [{name: meter() for name, meter in meters.items()} for _ in range(rounds)]
    for name in meters:
        print(f"  {name}")
        for work in found[0][name]:
            rate = statistics.median(each[name][work] for each in found)
            ratio = statistics.median(each["kilnlm"][work] / each[name][work] for each in found)
            print(
                f"    {work:20}{rate:9,.0f}" + f"   kilnlm has {ratio:.2f}x" * (name != "kilnlm"), flush=True
            )


def run(folder: Path, names: list[str], peer: Path | None, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        places = {name: Path(temporary, name) for name in names}
        with ProcessPoolExecutor() as workers:
            files = [workers.submit(write_preset, *MODELS[name], places[name]) for name in names if peer]
            archives = {
                name: start_archives(workers, described(folder, name)[0], places[name]) for name in names
            }
        for file in files:
            file.result()
        for name in names:
            engine = load(folder, name, archives[name])
            print(f"{name} on the {chosen_gpu().name}, tokens/s")
            print(f"  KL between prompt and answer: {divergence(engine):.1e}")
            compare(engine, places[name], peer, rounds)
            engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS])
    parser.add_argument("--peer", type=Path, help="a Vulkan build of llama-batched-bench")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_intermixed_args()
    if options.action == "run":
        return run(options.folder, options.names, options.peer, options.rounds)
    for name in options.names:
        build(options.folder, name)


if __name__ == "__main__":
    main()
