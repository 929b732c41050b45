"""Benchmark a model that is larger than the GPU's free memory, on seeded weights in real shapes.

    python -m scripts.bench.gpu.split build FOLDER 35b [--target cuda-sm_90]     # needs no GPU
    python -m scripts.bench.gpu.split run FOLDER 35b [--llama-bench PATH]        # llama-batched-bench

A plain allocation holds back the rest of the GPU's memory, from kilnlm and llama.cpp alike.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.split import SHARE_UNITS
from kilnlm_runtime.devices.cuda import driver
from kilnlm_runtime.devices.cuda.device import Cuda
from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler
from scripts.bench.gpu import llama_cpp_peer
from scripts.bench.gpu.models import CONTEXT, SMALL_GPU, fill
from tests.support.bare_modules import HOST_THREADS, compile_step, leave_free, load_seeded, on_few_blocks
from tests.support.presets import preset, write_preset


class Model(NamedTuple):
    preset: str
    free_gib: float
    new_tokens: int
    prefills: tuple[int, ...]
    peer_settings: tuple[str, ...] = ()  # its buffer of logits takes 1 GiB for each 1,024 of -ub


_CACHED = "-cmoe --moe-cache-mib 4500 --moe-cache-cpu-share 0.5 -ub 512"
MODELS = {
    "35b": Model("qwen3.5-35b-a3b", 8, 64, (512, 4096), (_CACHED, "-ncmoe 30 -ub 512", "-ncmoe 34")),
    "27b": Model("qwen3.5-27b", 12, 12, (512,), ("-ncffn 30 -ub 128",)),
    "8b": Model("llama-3-8b", 6.3, 64, (512,)),
}
QUANT, ROUNDS = "q4_k_m", 3


def rates(engine: Engine, model: Model) -> dict[str, float]:
    """Tokens are drawn almost at random, as llama.cpp's are. Greedy ones would repeat, with their routes."""
    rng, found = np.random.default_rng(), {}

    def decode(rows: list[Row]) -> float:
        options = (Options(temperature=2.0, seed=int(rng.integers(1 << 30))) for _ in rows)
        records, started = (
            [Sampler(each, ()).record(model.new_tokens) for each in options],
            time.perf_counter(),
        )
        engine.choose(rows, len(rows), model.new_tokens, records=records)
        return len(rows) * model.new_tokens / (time.perf_counter() - started)

    for length in model.prefills:
        rows, started = sequence_rows(rng.integers(0, engine.vocab, length).tolist()), time.perf_counter()
        engine.prefill(rows)
        found[f"prefill of {length}"] = length / (time.perf_counter() - started)
    fill(engine, 0, rng.integers(0, engine.vocab, 16).tolist())
    assert engine.module.placed
    before = (traffic := engine.module.placed.traffic).copy()
    found["decode"] = decode([Row(1, 0, 16)])
    hits, chosen = (int(traffic[name][0] - before[name][0]) for name in ("hits", "chosen"))
    found |= {
        "% hits": 100 * hits / max(chosen, 1),
        "% by the host": 100 * traffic["host_shares"][0, 0] / SHARE_UNITS,
    }
    with engine.using(abi.Arithmetic.AS_ANSWER):
        found["seeded decode"] = decode([Row(1, 0, 16)])
    return found


def print_medians(name: str, rounds: list[dict[str, float]]) -> None:
    samples = defaultdict(list)
    for what, value in (item for each in rounds for item in each.items()):
        samples[what].append(value)
    print(f"{name}: " + "; ".join(f"{k} {statistics.median(v):,.1f}" for k, v in samples.items()), flush=True)


def measure(folder: Path, name: str) -> None:
    model, (step, engine) = MODELS[name], load_seeded(folder, f"{name}-split")
    assert engine.module.placed
    print(engine.module.placed.placement, flush=True)
    # The first two rounds find the host's share.
    print_medians(name, [rates(engine, model) for _ in range(2 + ROUNDS)][2:])
    with on_few_blocks(step, engine, SMALL_GPU):
        print_medians(f"  on {SMALL_GPU} blocks", [rates(engine, model)])
    token = engine.prefill(sequence_rows(range(step.context - 256)))
    engine.decode([Row(token, 0, step.context - 256)], model.new_tokens)
    print(
        f"After {step.context - 256 + model.new_tokens} tokens, {Cuda.spare_memory() >> 20} MiB are free.",
        flush=True,
    )


def run(folder: Path, name: str, llama_bench: Path | None) -> None:
    model = MODELS[name]
    free = leave_free(model.free_gib)
    print(f"{driver.first_gpu().name}, with {free:.2f} GiB free", flush=True)
    # In a process of its own, so that the driver's memory for it counts too.
    (ours := multiprocessing.get_context("spawn").Process(target=measure, args=(folder, name))).start()
    ours.join()
    if llama_bench and model.peer_settings:
        with tempfile.TemporaryDirectory() as temporary:
            write_preset(model.preset, QUANT, path := Path(temporary) / "model.gguf")
            for each in model.peer_settings:
                options = f"-t {HOST_THREADS} -ub 2048 -b 2048 -lm none {each}".split()
                rounds = llama_cpp_peer.split_rates(
                    llama_bench, path, options, model.prefills, model.new_tokens, ROUNDS
                )
                print_medians(f"  llama.cpp {each}", rounds)
    raise SystemExit(ours.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--llama-bench", type=Path, help="a CUDA build of llama-batched-bench")
    options = parser.parse_args()
    if options.action == "run":
        return run(options.folder, options.name, options.llama_bench)
    from kilnlm_exporter.bundling.trace import trace_step

    config, source = preset(MODELS[options.name].preset, QUANT)
    step = trace_step(config, source.tensors, CONTEXT, "f16")
    compile_step(options.folder, f"{options.name}-split", step, options.target, split=True)


if __name__ == "__main__":
    main()
