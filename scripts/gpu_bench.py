"""Benchmark the CUDA kernels on seeded weights in real shapes, beside torch in a CUDA graph.

    python -m scripts.gpu_bench build FOLDER [--target cuda-sm_90] [NAME...]   needs the compiler, but no GPU
    python -m scripts.gpu_bench run FOLDER [NAME...]    needs a GPU, IREE's runtime and torch for CUDA

A NAME is a key of MODELS, or "gemv". `run` packs its weights in the temporary folder: 36 GB for all.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from kilnlm_exporter.build.stock import backend as stock
from kilnlm_runtime import abi, cuda
from kilnlm_runtime.device import LoadedModule
from kilnlm_runtime.engine import Engine, Row, sequence_rows
from kilnlm_runtime.manifest import Plan
from kilnlm_runtime.options import Options
from kilnlm_runtime.sampling import Sampler
from kilnlm_toolchain.agreement import compare_logits
from kilnlm_toolchain.archive import write_archive
from kilnlm_toolchain.backend import Backend, ModuleSpec, Parameter
from kilnlm_toolchain.benchmark.ceilings import gpu_bandwidth_meter
from kilnlm_toolchain.compiler import compile_module
from kilnlm_toolchain.cuda import backend as custom
from kilnlm_toolchain.schedule import FORMAT_VERSION, Rule, Schedule
from kilnlm_toolchain.step import Step, label
from kilnlm_toolchain.targets import resolve_target
from scripts import gpu_gemv, gpu_torch
from scripts.presets import preset
from scripts.seeded import SeededSource

MODELS = {
    "135m-bf16": ("smollm2-135m", "bf16"),
    "135m-bf16-per-op": ("smollm2-135m", "bf16"),
    "135m-bf16-stock": ("smollm2-135m", "bf16"),
    "1b-bf16": ("llama-3.2-1b", "bf16"),
    "8b-bf16": ("llama-3-8b", "bf16"),
    "8b-q8_0": ("llama-3-8b", "q8_0"),
    "8b-q4_k_m": ("llama-3-8b", "q4_k_m"),
}
CONTEXT, SEQ, PROMPT, NEW_TOKENS, PREFILL, LONG = 4096, 64, 16, 128, 512, 3584


def backend(name: str) -> Backend:
    return stock if name.endswith("stock") else custom


def build(folder: Path, name: str, target: str) -> None:
    from kilnlm_exporter.build.trace import trace_step

    if name in MODELS:
        config, source = preset(*MODELS[name])
        step = trace_step(config, source.tensors, CONTEXT, "f16")
    else:
        step = gpu_gemv.step()
    schedule = Schedule(FORMAT_VERSION, cuda=(Rule(use={"launch": "per_op"}),) * name.endswith("per-op"))
    emitted = backend(name).emit(ModuleSpec(step, resolve_target(target), ("kv",), SEQ, schedule))
    compile_module(emitted.mlir, emitted.flags, folder / f"{name}.vmfb")
    (folder / f"{name}.json").write_bytes(msgspec.json.encode((step, emitted.plan)))


def load(folder: Path, name: str) -> tuple[Step, Engine]:
    step, plan = msgspec.json.decode((folder / f"{name}.json").read_bytes(), type=tuple[Step, Plan])
    stop = np.array(abi.stop_list([]), np.int32)
    parameters = backend(name).parameters(step, SeededSource(step.tensors))
    with tempfile.TemporaryDirectory() as temporary:
        archive = Path(temporary) / "weights.irpa"
        write_archive(archive, [*parameters, Parameter(abi.END_TOKENS_PARAMETER, stop.nbytes, [stop])])
        module = LoadedModule(folder / f"{name}.vmfb", archive, "cuda")
    engine = Engine(module, plan, step.vocab, step.context, SEQ)
    return step, engine


def median_seconds(call: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def check(engine: Engine, tokens: list[int]) -> None:
    """The kernels for one row, a few and many are separate code, and must agree at these sizes too."""
    rows = sequence_rows(tokens)
    many = engine.logits(rows)
    for count in (1, abi.MAX_BATCH):
        found = compare_logits(many[-count:], engine.logits(rows[-count:]))
        if not found.kl < 1e-3:
            raise RuntimeError(f"The kernels for {count} and for {len(rows)} rows disagree: {found}")


def measure_model(name: str, step: Step, engine: Engine) -> None:
    tokens = np.random.default_rng(0).integers(0, step.vocab, LONG).tolist()
    if not name.endswith("stock"):
        check(engine, tokens[:PROMPT])
    if name.endswith(("stock", "per-op")):  # the baselines
        engine.prefill(sequence_rows(tokens[:PROMPT]))
        seconds = median_seconds(lambda: engine.decode([Row(1, 0, PROMPT)], NEW_TOKENS), 1)
        print(f"{name}, tokens/s: decode {NEW_TOKENS / seconds:,.0f}")
        return
    engine.reserve(abi.MAX_BATCH)
    for slot in range(abi.MAX_BATCH):
        engine.prefill(sequence_rows(tokens[slot : slot + PROMPT], slot))
    batch = [Row(tokens[slot], slot, PROMPT) for slot in range(abi.MAX_BATCH)]
    records = [Sampler(Options(temperature=1.0, seed=0), ()).record(NEW_TOKENS)]
    rates = {
        "decode": NEW_TOKENS / median_seconds(lambda: engine.decode(batch[:1], NEW_TOKENS)),
        "batch of 8": len(batch) * NEW_TOKENS / median_seconds(lambda: engine.decode(batch, NEW_TOKENS), 3),
        "sampled": NEW_TOKENS / median_seconds(lambda: engine.decode(batch[:1], NEW_TOKENS, (), records), 3),
        "logits, one call a token": 1 / median_seconds(lambda: engine.logits(batch[:1]), 20),
        "prefill": PREFILL / median_seconds(lambda: engine.prefill(sequence_rows(tokens[:PREFILL]))),
    }
    engine.prefill(sequence_rows(tokens))
    rates[f"decode after {LONG}"] = NEW_TOKENS / median_seconds(
        lambda: engine.decode([Row(1, 0, LONG)], NEW_TOKENS), 3
    )
    if MODELS[name][1] == "bf16":
        decode = gpu_torch.graphed_decoder(preset(*MODELS[name])[0], PROMPT, NEW_TOKENS)
        rates["torch's decode"] = NEW_TOKENS / median_seconds(decode, 3)
    print(f"{name}, tokens/s: " + "; ".join(f"{what} {rate:,.0f}" for what, rate in rates.items()))
    for rows in ([Row(1, 0, 80)], [Row(1, slot, 80) for slot in range(8)], sequence_rows(tokens[:PREFILL])):
        ticks = np.median([engine.profile(rows) for _ in range(5)], 0)
        by_label = defaultdict(list)
        for op, nanoseconds in zip(step.ops, ticks, strict=True):
            by_label[label(op).removeprefix("project ")].append(nanoseconds / 1000)
        print(
            f"  us an op, {len(rows)} rows: "
            + "; ".join(f"{k} {np.mean(v):.1f}" for k, v in by_label.items())
        )


def run(folder: Path, name: str, loaded: Any, turn: Any) -> None:
    """All modules load at once, which takes the longest, and then are timed one by one."""
    try:
        try:
            step, engine = load(folder, name)
        finally:
            loaded.wait()
        with turn:
            if name in MODELS:
                measure_model(name, step, engine)
            else:
                gpu_gemv.measure(step, engine)
            print(flush=True)
    finally:
        loaded.wait()  # leaving would disturb the next one's timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS, "gemv"])
    parser.add_argument("--target", default="cuda")
    options = parser.parse_intermixed_args()
    if options.action == "build":
        options.folder.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            build(options.folder, name, options.target)
        return
    print(cuda.first_device().name, flush=True)
    spawn = multiprocessing.get_context("spawn")
    shared = spawn.Barrier(len(options.names)), spawn.Lock()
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
