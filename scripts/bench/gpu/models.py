"""Benchmark the CUDA kernels on seeded weights in real shapes, beside torch in a CUDA graph.

    python -m scripts.bench.gpu.models build FOLDER [--target cuda-sm_90] [NAME...]   # needs no GPU
    python -m scripts.bench.gpu.models run FOLDER [--llama-bench PATH] [NAME...]     # needs one, and torch

A NAME is a key of MODELS, or "gemv". `run` keeps its weights in the temporary folder: 75 GB for all,
and 68 more with --llama-bench.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm_exporter.bundling.stock import backend as stock
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.devices.cuda import driver
from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler
from kilnlm_toolchain.backends.cuda import backend as custom
from kilnlm_toolchain.backends.interface import Backend
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.benchmark.ceilings import gpu_bandwidth_meter
from kilnlm_toolchain.ir.schedule import FEW_ROWS, Rule
from kilnlm_toolchain.ir.step import Experts, Step, label
from scripts.bench.gpu import gemv as gpu_gemv
from scripts.bench.gpu import llama_cpp_peer as gpu_llama_cpp
from scripts.bench.gpu import torch_peer as gpu_torch
from tests.support.bare_modules import compile_step, load_seeded, on_few_blocks
from tests.support.presets import preset, write_preset

MODELS = {
    "135m-bf16": ("smollm2-135m", "bf16"),
    "135m-bf16-per-op": ("smollm2-135m", "bf16"),
    "135m-bf16-stock": ("smollm2-135m", "bf16"),
    "1b-bf16": ("llama-3.2-1b", "bf16"),
    "8b-bf16": ("llama-3-8b", "bf16"),
    "8b-q8_0": ("llama-3-8b", "q8_0"),
    "8b-q4_k_m": ("llama-3-8b", "q4_k_m"),
    "9b-q4_k_m": ("qwen3.5-9b", "q4_k_m"),
    "9b-head-q4_k_m": ("qwen3.5-9b,head=1", "q4_k_m"),
    "35b-q4_k_m": ("qwen4-35b-a3b,ngrams=1000000", "q4_k_m"),
    "30b-q4_k_m": ("qwen3-30b-a3b", "q4_k_m"),
    "20b-mxfp4": ("gpt-oss-20b", "mxfp4_moe"),
}
CONTEXT, PROMPT, NEW_TOKENS, PREFILL, LONG = 8192, 16, 128, 512, 3584
BATCHES = (8, 64)
SPARSE_LONG = 32768  # for a model with sparse attention
SMALL_GPU = 28  # an RTX 3060's multiprocessors
DRAFTS, DRAFT_VOCABULARY = 3, 32768


def backend(name: str) -> Backend:
    return stock if name.endswith("stock") else custom


def build(folder: Path, name: str, target: str) -> None:
    from kilnlm_exporter.bundling.trace import trace_step

    if name in MODELS:
        config, source = preset(*MODELS[name])
        step = trace_step(config, source.tensors, CONTEXT + SPARSE_LONG * name.startswith("35b"), "f16")
    else:
        step = gpu_gemv.step()
    schedule = {"cuda": (Rule(use={"launch": "per_op"}),) * name.endswith("per-op")}
    compile_step(folder, name, step, target, schedule, backend(name))


def median_seconds(call: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def check(step: Step, engine: Engine, tokens: list[int]) -> None:
    """The kernels for one row, a few and many are separate code, and must agree at these sizes too."""
    rows = sequence_rows(tokens)
    earlier, last = rows[:-FEW_ROWS], rows[-FEW_ROWS:]
    engine.prefill(earlier)
    few = engine.logits(last)
    engine.prefill(earlier)
    if (np.concatenate([engine.logits([row]) for row in last]) != few).any():
        raise RuntimeError(f"The kernels for 1 and for {FEW_ROWS} rows disagree")
    if mixtures := [at for at, op in enumerate(step.ops) if isinstance(op, Experts)]:
        # Random routers have near-ties, and in a deep model those send most rows elsewhere. So stop early.
        with engine.using(abi.Arithmetic.AS_ANSWER):
            wanted = engine.residual(rows, mixtures[3] + 1)
        errors = np.linalg.norm(engine.residual(rows, mixtures[3] + 1) - wanted, axis=1)
        error, limit = np.median((errors / np.linalg.norm(wanted, axis=1))[-PREFILL:]), 2e-2
    else:
        # Inputs in int8 give 0.9e-3 to 1.0e-3, and in f16 3e-5.
        error, limit = compare_logits(engine.logits(rows, last=FEW_ROWS), few).kl, 2e-3
    if not error < limit:
        raise RuntimeError(f"The kernels for {FEW_ROWS} and for {len(rows)} rows differ by {error:.2g}")


def fill(engine: Engine, slot: int, tokens: Sequence[int]) -> None:
    """Prefill a slot, so that calls can go on from there again and again."""
    engine.prefill(sequence_rows(tokens, slot))
    engine.slots.mark(slot)


def rates(step: Step, engine: Engine) -> dict[str, float]:
    """Tokens/s. Each is timed from Python, calls included."""
    tokens = np.random.default_rng(0).integers(0, engine.vocab, LONG).tolist()
    for length in (PROMPT, LONG):
        check(step, engine, tokens[:length])
    engine.reserve(max(BATCHES))
    for slot in range(max(BATCHES)):
        fill(engine, slot, tokens[slot : slot + PROMPT])
    batch = [Row(tokens[slot], slot, PROMPT) for slot in range(max(BATCHES))]
    record = Sampler(Options(temperature=1.0, seed=0), ()).record(NEW_TOKENS)
    mask, prompt = (
        np.full(abi.mask_words(engine.vocab), 0x55555555, np.int32),
        sequence_rows(tokens[:PREFILL]),
    )

    def decoding(rows: list[Row], **options: Any) -> float:
        return (
            len(rows)
            * NEW_TOKENS
            / median_seconds(lambda: engine.choose(rows, len(rows), NEW_TOKENS, **options), 3)
        )

    def masked() -> None:
        for position in range(PROMPT, PROMPT + NEW_TOKENS):
            engine.choose([Row(1, 0, position)], 1, masks=[mask])

    found = {
        "decode": decoding(batch[:1]),
        **{f"{count} sequences": decoding(batch[:count]) for count in BATCHES},
        "sampled": decoding(batch[:1], records=[record]),
        "logprobs": decoding(batch[:1], alternatives=5),
        "a mask for each token": NEW_TOKENS / median_seconds(masked),
        "prefill": PREFILL / median_seconds(lambda: engine.prefill(prompt)),
    }
    with on_few_blocks(step, engine, SMALL_GPU):
        found[f"prefill on {SMALL_GPU} blocks"] = PREFILL / median_seconds(lambda: engine.prefill(prompt), 3)
        found[f"decode on {SMALL_GPU} blocks"] = decoding([Row(1, 1, PROMPT)])
    with engine.using(abi.Arithmetic.AS_PROMPT):
        found["seeded prefill"] = PREFILL / median_seconds(lambda: engine.prefill(prompt))
    with engine.using(abi.Arithmetic.AS_ANSWER):
        fill(engine, 0, tokens[:PROMPT])
        found |= {f"{count} seeded": decoding(batch[:count]) for count in (1, *BATCHES)}
    if step.draft:
        fill(engine, 0, tokens[:PROMPT])
        found[f"rounds of {DRAFTS} drafts"] = rounds_a_second(engine, batch[0])
    for length in [LONG, *[SPARSE_LONG] * (step.context > SPARSE_LONG)]:
        started = time.perf_counter()
        fill(engine, 0, np.resize(tokens, length).tolist())
        found[f"prefill of {length}"] = length / (time.perf_counter() - started)
        found[f"decode after {length}"] = decoding([Row(1, 0, length)])
    return found


def rounds_a_second(engine: Engine, row: Row) -> float:
    """Random weights guess wrong, so each round gives one token. Right guesses take the same time."""
    speculate = partial(engine.speculate, row, DRAFTS, NEW_TOKENS, DRAFT_VOCABULARY)
    return speculate()[1] / median_seconds(speculate, 3)


def print_profiles(step: Step, engine: Engine) -> None:
    for slot in range(max(BATCHES)):
        fill(engine, slot, range(slot, slot + 80))
    batches = ([Row(slot, slot, 80) for slot in range(count)] for count in (1, *BATCHES))
    for rows in (*batches, sequence_rows(range(PREFILL))):
        ticks, by_label = np.median([engine.profile(rows) for _ in range(5)], 0), defaultdict(list)
        for op, nanoseconds in zip(step.ops, ticks, strict=True):
            by_label[label(op).removeprefix("project ")].append(nanoseconds / 1000)
        print(
            f"  us an op, {len(rows)} rows: "
            + "; ".join(f"{k} {np.mean(v):.1f}" for k, v in by_label.items())
        )


def print_rates(name: str, found: dict[str, float]) -> None:
    print(
        f"{name}, tokens/s: " + "; ".join(f"{what} {rate:,.0f}" for what, rate in found.items()), flush=True
    )


def is_baseline(name: str) -> bool:
    return name.endswith(("stock", "per-op"))


def measure_model(name: str, step: Step, engine: Engine) -> None:
    if is_baseline(name):
        engine.prefill(sequence_rows(range(PROMPT)))
        seconds = median_seconds(lambda: engine.decode([Row(1, 0, PROMPT)], NEW_TOKENS), 1)
        return print_rates(name, {"decode": NEW_TOKENS / seconds})
    print_rates(name, rates(step, engine))
    print_profiles(step, engine)
    if MODELS[name][1] == "bf16":
        decode = gpu_torch.graphed_decoder(preset(*MODELS[name])[0], PROMPT, NEW_TOKENS)
        print_rates("  torch", {"decode": NEW_TOKENS / median_seconds(decode, 3)})


def run(folder: Path, name: str, llama_bench: Path | None, loaded: Any, turn: Any) -> None:
    """All modules load at once, which takes the longest, and then are timed one by one."""
    with tempfile.TemporaryDirectory() as temporary:
        model = Path(temporary) / "model.gguf"
        try:
            try:
                step, engine = load_seeded(folder, name, backend(name))
                if llama_bench and name in MODELS and not is_baseline(name):
                    write_preset(*MODELS[name], model)
            finally:
                loaded.wait()
            with turn:
                if name in MODELS:
                    measure_model(name, step, engine)
                else:
                    gpu_gemv.measure(step, engine)
                if llama_bench and model.exists():
                    sizes = PREFILL, PROMPT, NEW_TOKENS, BATCHES
                    print_rates("  llama.cpp", gpu_llama_cpp.rates(llama_bench, model, *sizes))
                print(flush=True)
        finally:
            loaded.wait()  # leaving would disturb the next one's timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS, "gemv"])
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--llama-bench", type=Path, help="a CUDA build of it, to time in the same run")
    options = parser.parse_intermixed_args()
    if options.action == "build":
        for name in options.names:
            build(options.folder, name, options.target)
        return
    print(driver.first_gpu().name, flush=True)
    spawn = multiprocessing.get_context("spawn")
    shared = options.llama_bench, spawn.Barrier(len(options.names)), spawn.Lock()
    workers = [spawn.Process(target=run, args=(options.folder, name, *shared)) for name in options.names]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if copy_rate := gpu_bandwidth_meter():
        print(f"A copy reads and writes {max(copy_rate() for _ in range(5)) / 1e12:.2f} TB/s")
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
