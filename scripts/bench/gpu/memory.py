"""Run a long text with little of the GPU's memory free, and show how the cache grows and shrinks.

    python -m scripts.bench.gpu.memory FOLDER 8b-q4_k_m 7 6000      # GiB free, and tokens

FOLDER is from `scripts.bench.gpu.models build`.
"""

import argparse
import multiprocessing
import time
from pathlib import Path

import numpy as np

from kilnlm_runtime.devices.cuda.device import Cuda
from kilnlm_runtime.engine.engine import Row, sequence_rows
from tests.support.bare_modules import leave_free, load_seeded


def run(folder: Path, name: str, tokens: int) -> None:
    """Half of the tokens are a prompt. The others take a call each, so that any pause shows."""
    _, engine = load_seeded(folder, name)
    engine.reserve(1)
    pool, loaded = engine.slots.pool, Cuda.spare_memory()
    token = engine.prefill(sequence_rows(range(tokens // 2)))
    times: dict[bool, list[float]] = {False: [], True: []}
    for position in range(tokens // 2, tokens):
        backed, started = pool.backed_bytes, time.perf_counter()
        token = int(engine.decode([Row(token, 0, position)])[0, 0])
        times[pool.backed_bytes > backed].append(1000 * (time.perf_counter() - started))
    full = Cuda.spare_memory()
    engine.slots.keep(0, 0)
    pool.give_back()
    emptied = Cuda.spare_memory()
    print(f"{tokens} tokens, {'a lean' if engine.slots.lean else 'a whole'} state.")
    print(f"MiB free: {loaded >> 20} after loading, {full >> 20} at the end, {emptied >> 20} afterwards.")
    for growing, own in times.items():
        verb = "grow" if growing else "keep"
        print(f"Calls that {verb} the pool: {np.median(own):.1f} ms, at most {max(own):.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, type in {"folder": Path, "name": str, "gib": float, "tokens": int}.items():
        parser.add_argument(name, type=type)
    options = parser.parse_args()
    free = leave_free(options.gib)
    print(f"{free:.2f} GiB are free.", flush=True)
    # In a process of its own, so that the driver's memory for it counts too.
    model = multiprocessing.get_context("spawn").Process(
        target=run, args=(options.folder, options.name, options.tokens)
    )
    model.start()
    model.join()
    raise SystemExit(model.exitcode)


if __name__ == "__main__":
    main()
