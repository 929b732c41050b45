"""Run a long text with little of the GPU's memory free, and show how the cache grows and shrinks.

    python -m scripts.bench.gpu.memory FOLDER 8b-q4_k_m 7 6000      # GiB free, and tokens

FOLDER is from `scripts.bench.gpu.models build`.
"""

import argparse
import ctypes
import multiprocessing
import time
from pathlib import Path

import numpy as np

from kilnlm_runtime.devices.cuda import driver
from kilnlm_runtime.engine.engine import Row, sequence_rows
from tests.support.bare_modules import load_seeded

GIB = 1 << 30


def free_bytes() -> int:
    driver.bind_thread()
    return driver.ask("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()), type=ctypes.c_size_t)


def run(folder: Path, name: str, tokens: int) -> None:
    """Half of the tokens are a prompt. The others take a call each, so that any pause shows."""
    _, engine = load_seeded(folder, name)
    engine.reserve(1)
    pool, loaded = engine.slots.pool, free_bytes()
    token = engine.prefill(sequence_rows(range(tokens // 2)))
    times: dict[bool, list[float]] = {False: [], True: []}
    for position in range(tokens // 2, tokens):
        backed, started = pool.backed_bytes, time.perf_counter()
        token = int(engine.decode([Row(token, 0, position)])[0, 0])
        times[pool.backed_bytes > backed].append(1000 * (time.perf_counter() - started))
    full = free_bytes()
    engine.slots.keep(0, 0)
    pool.give_back()
    print(f"{tokens} tokens, {'a lean' if engine.slots.lean else 'a whole'} state.")
    print(
        f"MiB free: {loaded >> 20} after loading, {full >> 20} at the end, {free_bytes() >> 20} afterwards."
    )
    for growing, own in times.items():
        verb = "grow" if growing else "keep"
        print(f"Calls that {verb} the pool: {np.median(own):.1f} ms, at most {max(own):.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, type in {"folder": Path, "name": str, "gib": float, "tokens": int}.items():
        parser.add_argument(name, type=type)
    options = parser.parse_args()
    driver.first_gpu()
    driver.ask("cuMemAlloc_v2", ctypes.c_size_t(free_bytes() - int(options.gib * GIB)), type=ctypes.c_uint64)
    print(f"{free_bytes() / GIB:.2f} GiB are free.", flush=True)
    # In a process of its own, so that the driver's memory for it counts too.
    model = multiprocessing.get_context("spawn").Process(
        target=run, args=(options.folder, options.name, options.tokens)
    )
    model.start()
    model.join()
    raise SystemExit(model.exitcode)


if __name__ == "__main__":
    main()
